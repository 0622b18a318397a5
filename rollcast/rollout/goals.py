"""When a request for episodes is met, and which finished episodes count towards it. No I/O."""

import itertools
from collections.abc import Iterable

from rollcast.core.jobs import UNLIMITED, Span

MOST_AHEAD = 2**17  # episodes played beyond the first unfinished one


class Goal:
    """The goal of playing every episode of the spans."""

    met = False  # before the scheduler runs out of episodes
    has_horizon = False
    first_undecided = UNLIMITED  # episodes numbered below this belong to the run

    def finish(self, episodes: Iterable[int], lengths: Iterable[int]) -> None:
        pass

    def horizon(self, slots: int) -> int:
        return UNLIMITED


class StepGoal(Goal):
    """The shortest prefix of episodes that reaches a number of steps.

    Whether an episode belongs to it depends on all those before, so one that finishes early waits.
    """

    has_horizon = True

    def __init__(self, spans: list[Span], steps: int, step_limit: int | None, floor: int) -> None:
        """`floor` is the number after the highest that is recorded: gaps below it are filled in any case."""
        self._order = itertools.chain.from_iterable(range(span.episode, span.stop) for span in spans)
        self._next = next(self._order)  # the first unfinished episode
        self._steps, self._left, self._limit, self._floor = steps, steps, step_limit, floor
        self._counted = 0
        self._ahead: dict[int, int] = {}
        self.finish((), ())

    def finish(self, episodes: Iterable[int], lengths: Iterable[int]) -> None:
        self._ahead.update(zip(map(int, episodes), map(int, lengths), strict=True))
        while (self._left > 0 or self._next < self._floor) and self._next in self._ahead:
            self._left -= self._ahead.pop(self._next)
            self._counted += 1
            self._next = next(self._order)
        self.met = self._left <= 0 and self._next >= self._floor
        # Even if those before them run to the step limit, this many more are needed.
        needed = 0 if self._left <= 0 else -(-self._left // self._limit) if self._limit else 1
        self.first_undecided = max(self._next + needed, self._floor)

    def horizon(self, slots: int) -> int:
        """Episodes from this number on are not worth starting yet."""
        expected = max(0, self._left) * self._counted // max(1, self._steps - self._left)
        return max(self._floor, self._next + min(max(expected, 1), MOST_AHEAD) + slots)
