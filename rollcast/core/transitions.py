"""Whole episodes as columns: what an actor sends when a consumer wants the arrays."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast.core.layout import Layout
from rollcast.core.normaliser import Moments, Normaliser
from rollcast.core.records import UNKNOWN, Array, Episode


@dataclass(frozen=True)
class Transitions:
    """Episodes laid end to end. One of T steps has T + 1 observations, and T places in every other column."""

    group: str
    individual: int | None
    table: Array  # (n,) of ROW
    info: dict[int, dict[str, Any]]
    observation_layout: Layout
    action_layout: Layout
    observations: Array  # boxed by their layout
    actions: Array
    rewards: Array
    versions: Array
    extras: dict[str, Array]

    def measure(self, normaliser: Normaliser) -> dict[str, Moments]:
        """Statistics of the observations that were acted on, and of the discounted return at each step."""
        lengths = self.table["length"]
        ends = np.cumsum(lengths)
        returns = self.rewards.copy()
        for step in range(1, lengths.max()):
            places = (ends - lengths + step)[lengths > step]
            returns[places] += normaliser.gamma * returns[places - 1]
        acted_on = np.delete(self.observations, ends + np.arange(len(ends)), axis=0)
        return normaliser.measure(self.observation_layout, self.observation_layout.unboxed(acted_on), returns)

    def episodes(self, only: Container[int] | None = None) -> Iterator[Episode]:
        """Each episode owns its arrays, so keeping it pins neither its neighbours nor Ray's store."""
        names = ("episode", "seed", "length", "terminated", "truncated", "return", "success")
        observed, acted = self.observation_layout.tree, self.action_layout.tree
        unboxed, stop = self.observation_layout.unboxed, 0
        for place, number, seed, length, terminated, truncated, total, success in zip(
            range(len(self.table)), *(self.table[name].tolist() for name in names), strict=True
        ):
            start, stop = stop, stop + length
            if only is None or number in only:
                steps = slice(start, stop)
                yield Episode(
                    number,
                    None if seed == UNKNOWN else seed,
                    observed(unboxed(self.observations[start + place : stop + place + 1])),
                    acted(self.actions[steps].copy()),
                    self.rewards[steps].copy(),
                    terminated == 1,
                    truncated == 1,
                    {name: column[steps].copy() for name, column in self.extras.items()} if self.extras else {},
                    self.versions[steps].copy(),
                    total,
                    None if success == UNKNOWN else success == 1,
                    self.info.get(number) or {},
                    self.group,
                    self.individual,
                )
