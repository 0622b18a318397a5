"""What the probes tell the caller."""

from dataclasses import dataclass, field, replace
from typing import Any

from rollcast.core.groups import EnvTraits
from rollcast.core.layout import Spaces


@dataclass(frozen=True)
class ProbeResult:
    """What the probe learnt about a group's environment."""

    traits: EnvTraits
    spaces: Spaces
    seeded: bool  # whether each episode will start from its own seed
    build_seconds: float  # for one copy
    reason: str = ""  # why episodes can or cannot be replayed
    notes: tuple[str, ...] = ()  # for the log alone: they concern speed, or the summary has its own words for them
    versions: dict[str, str] = field(default_factory=dict)  # of the packages that supply the environment

    def with_traits(self, **traits: Any) -> "ProbeResult":
        return replace(self, traits=replace(self.traits, **traits))

    def with_warning(self, warning: str) -> "ProbeResult":
        return self.with_traits(env_warnings=(*self.traits.env_warnings, warning))

    def with_note(self, note: str) -> "ProbeResult":
        return replace(self, notes=(*self.notes, note))

    def without_replay(self, problem: str) -> "ProbeResult":
        return replace(self.with_traits(replay_problem=problem), reason=problem)


@dataclass(frozen=True)
class PolicyProbeResult:
    """What a few steps of a policy showed."""

    one_slot: bool = False  # its slots affect each other
    global_generators: tuple[str, ...] = ()  # those that the policy draws on
    repeats: bool = True
    is_pure: bool = False  # it is a JAX function
    carries_state: bool = False  # in a plain loop, an episode's actions would depend on the episodes before it
    built_weights: str = ""
    server_metadata: dict[str, Any] | None = None
    note: str = ""  # for the user, on whether the policy is compiled with a JAX environment
    warnings: tuple[str, ...] = ()
