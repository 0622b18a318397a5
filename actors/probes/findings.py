"""What the probes have found, and the group that follows from it."""

from dataclasses import dataclass, field, replace
from typing import Any

from rollcast.data.groups import EnvTraits, Group
from rollcast.data.layout import Spaces
from rollcast.errors import InputError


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
    needs_cast: bool = False
    tuple_actions: bool = False
    is_row_wise: bool = False  # it is asked for each row alone, so its actions do not depend on the batch's width
    step_seconds: float = 0.0  # of the environment, in the trial
    built_weights: str = ""
    server_metadata: dict[str, Any] | None = None
    note: str = ""  # for the user, on whether the policy is compiled with a JAX environment
    warnings: tuple[str, ...] = ()


def with_findings(group: Group, found: ProbeResult, policy: PolicyProbeResult) -> Group:
    """The group as it must be played to match a plain loop."""
    traits = replace(
        found.traits,
        policy_generators=policy.global_generators,
        policy_warnings=policy.warnings,
        policy_repeats=policy.repeats,
        policy_is_pure=policy.is_pure,
        policy_needs_cast=policy.needs_cast,
        built_weights=policy.built_weights,
        tuple_actions=policy.tuple_actions,
    )
    if policy.carries_state:
        traits = replace(traits, policy_carries_state=True, order="policy")
    draw_on_the_same = not set(traits.global_generators).isdisjoint(policy.global_generators)
    if traits.seeds_global_generators and policy.repeats and draw_on_the_same:
        both = (*traits.global_generators, *policy.global_generators)
        traits = replace(traits, policy_shares_stream=True, global_generators=both)
    if (policy.one_slot or policy.carries_state) and traits.is_vector_env:
        raise InputError(f"{policy.warnings[-1]} A vector environment cannot do that. Give a single one.")
    if policy.one_slot:
        traits = replace(traits, width=1, one_slot=True)
    return replace(group, traits=traits, seeded=found.seeded, in_order=bool(traits.order))
