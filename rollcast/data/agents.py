"""Several agents in one episode: how they are named, and how each one's arrays are read from the joint ones.

A joint observation is a dict. Under "observations" it has each agent's. The other keys have one number for each agent:
whether it acts next, and the reward and the ends that came with this observation. So all that stores, sends and checks
observations does the same for those.
"""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium import Space, spaces

from rollcast.errors import InputError, first_few

JOINT_KEYS = frozenset(("observations", "active", "rewards", "terminated", "truncated"))
RETURNS = "returns"  # in `info`: each agent's return so far
KEPT_INFOS = "rollcast_kept_infos"  # in a joint `info`: the agents whose entry is from an earlier step
OTHER_AGENTS = "*"  # stands for the agents that --policy-for does not name
AGENTS_NAMED = 10


def each_array(function: Any, tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: each_array(function, part) for key, part in tree.items()}
    return tuple(each_array(function, part) for part in tree) if isinstance(tree, tuple) else function(tree)


def agents_in(space: Space[Any]) -> tuple[str, ...]:
    """The agents of a joint observation space, and none for any other."""
    if isinstance(space, spaces.Dict) and space.spaces.keys() == JOINT_KEYS:
        return tuple(getattr(space["observations"], "spaces", ()))
    return ()


def matches(agent: str, pattern: str) -> bool:
    return agent == pattern or fnmatch.fnmatchcase(agent, pattern)


def agents_matching(patterns: Iterable[str], agents: Sequence[str], flag: str) -> list[str]:
    """Raises InputError for a pattern that names no agent."""
    for pattern in patterns:
        if not any(matches(agent, pattern) for agent in agents):
            raise InputError(f"{flag} {pattern} names no agent. The agents are {first_few(agents, AGENTS_NAMED)}.")
    return [agent for agent in agents if any(matches(agent, pattern) for pattern in patterns)]


def returns_in(recorded: Mapping[str, object], agents: Sequence[str]) -> dict[str, Any]:
    """Each agent's return, from an episode's recorded values."""
    return {agent: recorded.get(f"{RETURNS}/{agent}") for agent in agents}


@dataclass(frozen=True)
class AgentSteps:
    """One agent's share of an episode, as (T, ...), or of a fragment, as (length, batch, ...)."""

    mask: Any  # whether the agent acted in this step. Where it did not, its observation and action are padding
    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminated: Any
    truncated: Any
    extras: dict[str, Any]


def steps_by_agent(
    before: Any, actions: Any, after: Any, extras: Mapping[str, Any], is_real: Any, cut_off: Any
) -> dict[str, AgentSteps]:
    """`before` and `after` are joint observations. `is_real` is false for padding, and `cut_off` at a truncation."""
    return {
        agent: AgentSteps(
            mask=before["active"][..., place] & is_real,
            observations=before["observations"][agent],
            actions=actions[agent],
            rewards=after["rewards"][..., place] * is_real,
            next_observations=after["observations"][agent],
            terminated=after["terminated"][..., place] & is_real,
            truncated=(after["truncated"][..., place] | (after["active"][..., place] & cut_off)) & is_real,
            extras={
                name.removeprefix(f"{agent}/"): values
                for name, values in extras.items()
                if name.startswith(f"{agent}/")
            },
        )
        for place, agent in enumerate(before["observations"])
    }


def is_joint(observations: object) -> bool:
    return isinstance(observations, Mapping) and observations.keys() == JOINT_KEYS
