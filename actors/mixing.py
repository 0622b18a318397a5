"""Streams over several cases: each episode's case is drawn when it begins."""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rollcast.data.groups import Group
from rollcast.data.records import Array, Job
from rollcast.envs.batch import EnvBatch
from rollcast.envs.group_spec import GroupSpec

WORD = 2**64


class Shares(NamedTuple):
    """How often each of a stream's cases is drawn."""

    bounds: Sequence[float]  # the running sums of their shares, up to 1
    seed: int

    def draw(self, index: int) -> int:
        """The place of an episode's case. It follows from the index alone (by SplitMix64), so any worker agrees."""
        bits = (self.seed * 0xD1342543DE82EF95 + (index + 1) * 0x9E3779B97F4A7C15) % WORD
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % WORD
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % WORD
        return bisect.bisect_right(self.bounds, ((bits ^ bits >> 31) >> 11) / 2**53)


class Mixer:
    """Begins each episode in its case's environment, and remembers which case that was until it is reported."""

    def __init__(self, batch: EnvBatch, specs: Sequence[GroupSpec], shares: Shares) -> None:
        self._batch, self.specs, self.shares = batch, specs, shares
        self._drawn: dict[int, tuple[Group, int]] = {}  # by episode, with its seed

    def reset(self, slot: int, job: Job) -> Job:
        """Gives the job with the seed that it has in its case."""
        episode, index, seed = job
        spec = self.specs[self.shares.draw(index)]
        if spec.group.seeds_key != self._batch.group.seeds_key:
            seed = int(spec.group.seeds(self.shares.seed, np.array([index]))[0])
        self._drawn[episode] = spec.group, seed
        self._batch.reset_for(spec, slot, seed, index)
        return episode, index, seed

    def group_of(self, episode: int) -> Group:
        """An episode that began before there were cases is of the batch's own."""
        return self._drawn[episode][0] if episode in self._drawn else self._batch.group

    def correct_seeds(self, table: Array) -> None:
        for place, episode in enumerate(table["episode"].tolist()):
            if episode in self._drawn:
                table["seed"][place] = self._drawn[episode][1]

    def cases_of(self, episodes: Array) -> Array:
        distinct, places = np.unique(episodes, return_inverse=True)
        names: Array = np.array([self.group_of(each).case for each in distinct.tolist()])[places]
        return names.reshape(episodes.shape)

    def keep_only(self, episodes: Iterable[int]) -> None:
        self._drawn = {episode: self._drawn[episode] for episode in episodes if episode in self._drawn}
