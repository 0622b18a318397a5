"""Gives episodes their numbers. Nothing else does, and it has no I/O.

Numbers run through the whole run. A group with a set count of episodes holds spans of them. The one group of a run with
no cases or checkpoints, called the *plain* group, has no count: it holds all the numbers after the last span.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from rollcast.core.jobs import Jobs, Span
from rollcast.core.settings import MOST_EPISODES

PLAIN_GROUP = 0


class EpisodeNumbers:
    """Every `next_number` below is the one after the highest episode in the ledger."""

    def __init__(self, stored: list[Span], has_plain_group: bool) -> None:
        self.spans = sorted(stored, key=lambda span: span.episode)
        self._has_plain_group = has_plain_group
        self._groups: set[int] = set()  # those that this process has been asked to play

    def _tail(self) -> Span:
        """The plain group's episodes after all the spans."""
        index = sum(span.count for span in self.spans if span.group == PLAIN_GROUP)
        return Span(PLAIN_GROUP, self.spans[-1].stop if self.spans else 0, index, MOST_EPISODES - index)

    def allot(self, counts: Mapping[int, int], next_number: int) -> list[Span]:
        """Brings each group up to its count of episodes. Gives the new spans, for the ledger to store."""
        known, tail = len(self.spans), self._tail()
        if next_number > tail.episode:  # the plain group has played these, so others must be numbered after them
            self.spans.append(tail.part(tail.episode, next_number))
        held: dict[int, int] = defaultdict(int)
        for span in self.spans:
            held[span.group] += span.count
        for group, count in counts.items():
            if count > held[group]:
                first = self.spans[-1].stop if self.spans else 0
                self.spans.append(Span(group, first, held[group], count - held[group]))
        self._groups.update(counts)
        return self.spans[known:]

    def of_groups(self, groups: set[int]) -> list[Span]:
        return [span for span in self.spans if span.group in groups]

    def of_whole_run(self) -> list[Span]:
        """The episodes that `run` and `Rollout.episodes` play. A generation's are not among them."""
        return [*self.of_groups({PLAIN_GROUP}), self._tail()] if self._has_plain_group else self.of_groups(self._groups)

    def series(self, slots: int, batch_width: int, next_number: int) -> Jobs:
        """An endless series of the plain group's unplayed episodes for each slot, for fragments and `make_vec`."""
        tail = self._tail()
        unplayed = tail.part(max(tail.episode, next_number), tail.stop)
        first = -(-unplayed.index // batch_width) * batch_width  # so that an episode's slot is its index modulo that
        indices = first + np.arange(slots)
        return Jobs(PLAIN_GROUP, indices + tail.episode - tail.index, indices, stride=slots)
