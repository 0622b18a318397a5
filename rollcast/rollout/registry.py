"""Gives episodes their numbers, enters their groups in the ledger, and makes those known to the actors.

Numbers run through the whole run. A group with a set count of episodes holds spans of them. The one group of a run with
no cases or checkpoints, called the *plain* group, has no count: it holds all the numbers after the last span.
"""

import bisect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rollcast.analysis.counting import policy_of
from rollcast.data.groups import Group
from rollcast.data.records import Jobs, Span, first_episodes
from rollcast.envs.group_spec import GroupSpec
from rollcast.options.settings import MOST_EPISODES
from rollcast.recording.formats import group_to_json
from rollcast.recording.ledger import Ledger
from rollcast.recording.recorder import Recorder
from rollcast.recording.trust import Trust
from rollcast.rollout.pool import ActorPool
from rollcast.rollout.recorder_client import RecorderClient

PLAIN_GROUP = 0


class EpisodeNumbers:
    """Assigns episode numbers to groups. `next_number` is always the one after the ledger's highest episode."""

    def __init__(self, stored: list[Span], has_plain_group: bool) -> None:
        self._has_plain_group = has_plain_group
        self._by_group: dict[int, list[Span]] = defaultdict(list)  # each in order
        self._stop = 0  # the number after the last span
        for span in sorted(stored, key=lambda span: span.episode):
            self._add(span)
        self.series_stop = 0  # an earlier series began the episodes below this, whether or not they ended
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
        unplayed = tail.part(max(tail.episode, next_number, self.series_stop), tail.stop)
        first = -(-unplayed.index // batch_width) * batch_width  # so that an episode's slot is its index modulo that
        indices = first + np.arange(slots)
        return Jobs(PLAIN_GROUP, indices + tail.episode - tail.index, indices, stride=slots)


class GroupRegistry:
    """Keeps the ledger's groups, the pool's specs and the episodes' numbers in agreement."""

    def __init__(
        self, pool: ActorPool, recorder: RecorderClient, numbers: EpisodeNumbers, stored: dict[int, Group], trust: Trust
    ) -> None:
        self._pool, self._recorder, self.numbers, self._trust = pool, recorder, numbers, trust
        self._group_numbers = {group.name: number for number, group in stored.items()}
        self.generations = sum(group.individual == 0 for group in stored.values())  # how many have begun
        self.stages = {policy_of(group) for group in stored.values() if group.kind == "stage"}  # their names
        self._captured_live: set[str] = set()  # the families of environments whose replays have diverged

    def has_group(self, name: str) -> bool:
        return name in self._group_numbers

    async def register(self, specs: list[GroupSpec]) -> list[Span]:
        """Gives the groups' episodes. A group that the ledger knows by name keeps its own, and may gain more."""
        next_number = await self._recorder.read(Ledger.next_number)
        counts = dict(zip(self._number(specs), (spec.episodes for spec in specs), strict=True))
        await self._store(list(counts), self.numbers.allot(counts, next_number))
        return self.numbers.of_groups(set(counts))

    async def add(self, specs: list[GroupSpec]) -> list[int]:
        """For groups that get no episodes of their own, since those are drawn in a stream. Gives their numbers."""
        await self._store(numbers := self._number(specs), [])
        return numbers

    def _number(self, specs: list[GroupSpec]) -> list[int]:
        numbers = self._group_numbers
        for spec in specs:
            if spec.group.name not in numbers and spec.env_family in self._captured_live:
                spec = spec.with_group(capture="live").with_traits(caveat="unrepeatable")
            if spec.group.name not in numbers and spec.group.individual == 0:
                self.generations += 1
            if spec.group.kind == "stage":
                self.stages.add(policy_of(spec.group))
            number = numbers.setdefault(spec.group.name, len(numbers))
            self._pool.put_spec(spec.with_group(number=number))
        return [numbers[spec.group.name] for spec in specs]

    async def extend(self, groups: list[int], count: int) -> list[Span]:
        """Brings each group up to `count` episodes, and gives the first `count` of each."""
        next_number = await self._recorder.read(Ledger.next_number)
        await self._store([], self.numbers.allot(dict.fromkeys(groups, count), next_number))
        return [span for group in groups for span in first_episodes(self.numbers.of_groups({group}), count)]

    async def series(self, slots: int, batch_width: int) -> Jobs:
        return self.numbers.series(slots, batch_width, await self._recorder.read(Ledger.next_number))

    async def replace_group(self, group: Group) -> None:
        self._pool.put_spec(replace(self._pool.specs[group.number], group=group))
        await self._store([group.number], [])

    async def mark_unrepeatable(self, env_family: str, capture_live: bool) -> None:
        """A replay has diverged. That holds for all groups of its family of environments."""
        affected = [spec for spec in self._pool.specs.values() if spec.env_family == env_family]
        for spec in affected:
            capture = "live" if capture_live else spec.group.capture
            self._pool.put_spec(spec.with_group(capture=capture).with_traits(caveat="unrepeatable"))
        if capture_live:
            self._captured_live.add(env_family)
        await self._store([spec.group.number for spec in affected], [])

    async def _store(self, groups: list[int], spans: list[Span]) -> None:
        own = [self._pool.specs[number].group for number in groups]
        self._trust.add_groups(own)
        await self._recorder.call(Recorder.plan, list(map(group_to_json, own)), spans)
