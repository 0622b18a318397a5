"""Which episodes deserve a video."""

import bisect
import sys
from typing import Literal

import numpy as np

from rollcast.data.records import Array
from rollcast.options.settings import VideoSelection

Kind = Literal["best", "worst", "failed"]


class Ranking:
    """The top episodes of one kind. Failures rank lowest score first; ties go to the lower episode number."""

    def __init__(self, kind: Kind, size: int | Literal["all"], every: int = 1) -> None:
        self.kind, self._every = kind, every
        self.size = sys.maxsize if size == "all" else size
        self._entries: list[tuple[float, int]] = []

    @property
    def episodes(self) -> list[int]:
        return [episode for _, episode in self._entries]

    def candidates(self, table: Array) -> tuple[Array, Array]:
        """The sort keys and numbers of the rows that this kind ranks at all."""
        eligible = np.isfinite(table["score"]) & (table["episode"] % self._every == 0)
        if self.kind == "failed":
            eligible &= table["success"] == 0
        scores = table["score"][eligible]
        return -scores if self.kind == "best" else scores, table["episode"][eligible]

    def offer(self, table: Array) -> bool:
        """Take in rows that were not offered before. True if the ranking changed."""
        keys, episodes = self.candidates(table)
        if self._entries and len(self._entries) == self.size:
            close = keys <= self._entries[-1][0]
            keys, episodes = keys[close], episodes[close]
        order = np.lexsort((episodes, keys))[: self.size]
        changed = False
        for entry in zip(keys[order].tolist(), episodes[order].tolist(), strict=True):
            if len(self._entries) < self.size or entry < self._entries[-1]:
                bisect.insort(self._entries, entry)
                del self._entries[self.size :]
                changed = True
        return changed


class RankingFilter:
    """Tells one actor which of its episodes can still make a ranking.

    Only lower-numbered episodes count against one, since a run by steps may drop the higher ones.
    """

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._passed: list[tuple[float, int]] = []

    def select(self, table: Array) -> set[int]:
        keys, episodes = self._ranking.candidates(table)
        if self._ranking.size == sys.maxsize:
            return set(episodes.tolist())
        passed = set()
        for episode, key in sorted(zip(episodes.tolist(), keys.tolist(), strict=True)):
            if sum(other < episode and score <= key for score, other in self._passed) < self._ranking.size:
                self._passed.append((key, episode))
                passed.add(episode)
        return passed


def rankings(videos: VideoSelection) -> list[Ranking]:
    kinds: tuple[Kind, ...] = ("best", "worst", "failed")
    return [Ranking(kind, getattr(videos, kind), videos.rank_every) for kind in kinds if getattr(videos, kind)]
