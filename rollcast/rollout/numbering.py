"""Gives episodes their numbers. Nothing else does, and it has no I/O.

Numbers run through the whole run. A group with a set count of episodes holds spans of them. The one group of a run with
no cases or checkpoints, called the *plain* group, has no count: it holds all the numbers after the last span.
"""

import bisect
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from rollcast.core.jobs import Jobs, Span
from rollcast.options.settings import MOST_EPISODES

PLAIN_GROUP = 0


class EpisodeNumbers:
    """Assigns episode numbers to groups. `next_number` is always the one after the ledger's highest episode."""

    def __init__(self, stored: list[Span], has_plain_group: bool) -> None:
        self._has_plain_group = has_plain_group
        self._by_group: dict[int, list[Span]] = defaultdict(list)  # each in order
        self._stop = 0  # the number after the last span
        for span in sorted(stored, key=lambda span: span.episode):
            self._add(span)
        self._groups: set[int] = set()  # those that this process has been asked to play
        self._recorded_before = 0  # every episode of the whole run with a lower number is in the ledger

    def _add(self, span: Span) -> Span:
        self._by_group[span.group].append(span)
        self._stop = span.stop
        return span

    def _count(self, group: int) -> int:
        """The episodes in the group's spans."""
        spans = self._by_group[group]
        return spans[-1].index + spans[-1].count if spans else 0

    def _tail(self) -> Span:
        """The plain group's episodes after all the spans."""
        index = self._count(PLAIN_GROUP)
        return Span(PLAIN_GROUP, self._stop, index, MOST_EPISODES - index)

    def allot(self, counts: Mapping[int, int], next_number: int) -> list[Span]:
        """Brings each group up to its count of episodes. Gives the new spans, for the ledger to store."""
        new, tail = [], self._tail()
        if next_number > tail.episode:  # the plain group has played these, so others must be numbered after them
            new.append(self._add(tail.part(tail.episode, next_number)))
        for group, count in counts.items():
            if count > (held := self._count(group)):
                new.append(self._add(Span(group, self._stop, held, count - held)))
        if not self._has_plain_group:
            self._groups.update(counts)
            self._recorded_before = 0  # a checkpoint that comes back has episodes from before
        return new

    def of_groups(self, groups: set[int]) -> list[Span]:
        return sorted((span for group in groups for span in self._by_group[group]), key=lambda span: span.episode)

    def of_whole_run(self) -> list[Span]:
        """The episodes that `run` and `Rollout.episodes` play. A generation's are not among them."""
        return [*self._by_group[PLAIN_GROUP], self._tail()] if self._has_plain_group else self.of_groups(self._groups)

    def possibly_missing(self, spans: list[Span]) -> list[Span]:
        """The parts of the whole run's spans that are not known to be recorded. Only these need to be searched."""
        spans = spans[bisect.bisect_right(spans, self._recorded_before, key=lambda span: span.stop) :]
        return [span.part(max(span.episode, self._recorded_before), span.stop) for span in spans]

    def note_missing(self, missing: list[Span]) -> None:
        """Takes the result of that search."""
        if missing:
            self._recorded_before = missing[0].episode

    def series(self, slots: int, batch_width: int, next_number: int) -> Jobs:
        """An endless series of the plain group's unplayed episodes for each slot, for fragments and `make_vec`."""
        tail = self._tail()
        unplayed = tail.part(max(tail.episode, next_number), tail.stop)
        first = -(-unplayed.index // batch_width) * batch_width  # so that an episode's slot is its index modulo that
        indices = first + np.arange(slots)
        return Jobs(PLAIN_GROUP, indices + tail.episode - tail.index, indices, stride=slots)
