"""Episodes as numbered jobs.

An episode has a *number*, which is unique in its run, and an *index* in its group, which decides its seed.
"""

from dataclasses import dataclass, replace

from rollcast.core.records import Array

UNLIMITED = 2**62


Job = tuple[int, int, int]  # an episode's number, its index and its seed


@dataclass(frozen=True)
class Jobs:
    """Episodes of one group, as they are sent to an actor.

    With a `stride`, there is one episode for each slot, and it begins an endless series: after it the slot plays the
    episode that is `stride` further on, and so on.
    """

    group: int
    episodes: Array
    indices: Array
    stride: int = 0

    def of_slots(self, slots: range) -> "Jobs":
        """The series of some slots."""
        return replace(self, episodes=self.episodes[slots], indices=self.indices[slots])

    def starting_at(self, indices: Array) -> "Jobs":
        """The same series, from a later index in each."""
        return replace(self, episodes=self.episodes + indices - self.indices, indices=indices)


@dataclass(frozen=True)
class Span:
    """Episodes with consecutive numbers, and consecutive indices in one group."""

    group: int
    episode: int
    index: int
    count: int

    @property
    def stop(self) -> int:
        return self.episode + self.count

    def part(self, start: int, stop: int) -> "Span":
        """The episodes numbered from `start` up to `stop`."""
        return Span(self.group, start, self.index + start - self.episode, stop - start)


def first_episodes(spans: list[Span], count: int) -> list[Span]:
    taken = []
    for span in spans:
        if count > 0:
            taken.append(span.part(span.episode, span.episode + min(count, span.count)))
            count -= span.count
    return taken
