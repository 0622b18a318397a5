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
    warnings: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)  # of the packages that supply the environment

    def with_traits(self, **traits: Any) -> "ProbeResult":
        return replace(self, traits=replace(self.traits, **traits))

    def with_warning(self, warning: str) -> "ProbeResult":
        return replace(self, warnings=(*self.warnings, warning))

    def without_replay(self, problem: str) -> "ProbeResult":
        return replace(self.with_traits(replay_problem=problem), reason=problem)


@dataclass(frozen=True)
class PolicyProbeResult:
    """What a few steps of a policy showed."""

    one_slot: bool = False  # its slots affect each other
    global_generators: tuple[str, ...] = ()  # those that the policy draws on
    repeats: bool = True
    server_metadata: dict[str, Any] | None = None
    note: str = ""  # for the user, on whether the policy is compiled with a JAX environment
    warnings: tuple[str, ...] = ()
