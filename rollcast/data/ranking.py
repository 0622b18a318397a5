"""Which episodes deserve a video."""

import bisect
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

import numpy as np

from rollcast.data.milestones import furthest
from rollcast.data.records import Array
from rollcast.options.settings import VideoSelection

Kind = Literal["best", "worst", "failed"]


class Ranking:
    """The top episodes of one kind. Failures rank lowest score first; ties go to the lower episode number.

    Failures take turns by their stage, which is the last milestone that they passed. All others have the stage 0.
    """

    def __init__(self, kind: Kind, size: int | Literal["all"], every: int = 1) -> None:
        self.kind, self._every = kind, every
        self.size = sys.maxsize if size == "all" else size
        self._by_stage: dict[int, list[tuple[float, int]]] = defaultdict(list)

    @property
    def episodes(self) -> list[int]:
        turns = itertools.zip_longest(*(self._by_stage[stage] for stage in sorted(self._by_stage)))
        return [entry[1] for turn in turns for entry in turn if entry][: self.size]

    def candidates(self, table: Array) -> Iterator[tuple[int, Array, Array]]:
        """For each stage, the sort keys and numbers of the rows that this kind ranks at all."""
        eligible = np.isfinite(table["score"]) & (table["episode"] % self._every == 0)
        keys = -table["score"] if self.kind == "best" else table["score"]
        if self.kind != "failed":
            yield 0, keys[eligible], table["episode"][eligible]
            return
        stages = np.where(eligible & (table["success"] == 0), furthest(table["milestones"]), -1)
        for stage in np.unique(stages[stages >= 0]).tolist():
            yield stage, keys[stages == stage], table["episode"][stages == stage]

    def offer(self, table: Array) -> bool:
        """Take in rows that were not offered before. False if the ranking is surely as it was."""
        changed = False
        for stage, keys, episodes in self.candidates(table):
            entries = self._by_stage[stage]
            if entries and len(entries) == self.size:
                close = keys <= entries[-1][0]
                keys, episodes = keys[close], episodes[close]
            order = np.lexsort((episodes, keys))[: self.size]
            for entry in zip(keys[order].tolist(), episodes[order].tolist(), strict=True):
                if len(entries) < self.size or entry < entries[-1]:
                    bisect.insort(entries, entry)
                    del entries[self.size :]
                    changed = True
        return changed


class RankingFilter:
    """Tells one actor which of its episodes can still make a ranking.

    Only lower-numbered episodes count against one, since a run by steps may drop the higher ones.
    """

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._passed: dict[int, list[tuple[float, int]]] = defaultdict(list)  # by stage

    def select(self, table: Array) -> set[int]:
        passed = set[int]()
        for stage, keys, episodes in self._ranking.candidates(table):
            if self._ranking.size == sys.maxsize:
                passed.update(episodes.tolist())
                continue
            for episode, key in sorted(zip(episodes.tolist(), keys.tolist(), strict=True)):
                if sum(other < episode and score <= key for score, other in self._passed[stage]) < self._ranking.size:
                    self._passed[stage].append((key, episode))
                    passed.add(episode)
        return passed


def rankings(videos: VideoSelection) -> list[Ranking]:
    kinds: tuple[Kind, ...] = ("best", "worst", "failed")
    return [Ranking(kind, getattr(videos, kind), videos.rank_every) for kind in kinds if getattr(videos, kind)]
