"""Fixed-length stretches of play, for on-policy learners and tasks that never end."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast.core.agents import AgentSteps, is_joint, steps_by_agent
from rollcast.core.layout import Layout
from rollcast.core.records import Array


@dataclass(eq=False)
class Fragment:
    """Steps as arrays of the shape (length, batch, ...). A column is one slot, and goes on in the next fragment.

    Attributes:
        observations: What the policy saw.
        actions: What it chose.
        rewards: What followed.
        next_observations: At an episode's end, its true final observation. Bootstrap from these wherever
            `terminated` is false.
        terminated: The episode reached a terminal state.
        truncated: The episode was cut off.
        first: An episode begins with this step.
        active: False for a step that raised, or for a vector environment's reset step. Leave those out.
        episodes: The number of each step's episode.
        versions: The version of the weights that chose each action.
        extras: The policy's further outputs, by name.
    """

    observations: Any
    actions: Any
    rewards: Array
    next_observations: Any
    terminated: Array
    truncated: Array
    first: Array
    active: Array
    episodes: Array
    versions: Array
    extras: dict[str, Array]

    @property
    def agents(self) -> dict[str, AgentSteps]:
        """Each agent's arrays, where there are several."""
        if not is_joint(self.observations):
            return {}
        arrays = self.observations, self.actions, self.next_observations
        return steps_by_agent(*arrays, self.extras, self.active, self.truncated)


@dataclass(frozen=True)
class FragmentPart:
    """Some of a fragment's columns, as one actor played them."""

    observation_layout: Layout
    action_layout: Layout
    observations: Array  # (length + 1, width, ...)
    finals: Array  # the final observations of the steps that end an episode, in order
    columns: dict[str, Array]
    extras: dict[str, Array]

    def next_observations(self) -> Array:
        following = self.observations[1:].copy()
        following[self.columns["terminated"] | self.columns["truncated"]] = self.finals
        return following


def join(parts: list[FragmentPart]) -> Fragment:
    first, observed = parts[0], parts[0].observation_layout.tree
    columns = {name: np.concatenate([part.columns[name] for part in parts], 1) for name in first.columns}
    return Fragment(
        observations=observed(np.concatenate([part.observations[:-1] for part in parts], 1)),
        next_observations=observed(np.concatenate([part.next_observations() for part in parts], 1)),
        actions=first.action_layout.tree(columns.pop("actions")),
        extras={name: np.concatenate([part.extras[name] for part in parts], 1) for name in first.extras},
        **columns,
    )
