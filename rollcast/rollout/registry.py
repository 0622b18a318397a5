"""Enters groups in the ledger, and makes them known to the actors."""

from dataclasses import replace

from rollcast.actors.group_spec import GroupSpec
from rollcast.core.groups import Group
from rollcast.core.jobs import Jobs, Span, first_episodes
from rollcast.recording.formats import group_to_json
from rollcast.recording.ledger import Ledger
from rollcast.recording.recorder import Recorder
from rollcast.recording.trust import Trust
from rollcast.rollout.numbering import EpisodeNumbers
from rollcast.rollout.pool import ActorPool
from rollcast.rollout.recorder_client import RecorderClient


class GroupRegistry:
    """Keeps the ledger's groups, the pool's specs and the episodes' numbers in agreement."""

    def __init__(
        self, pool: ActorPool, recorder: RecorderClient, numbers: EpisodeNumbers, stored: dict[int, Group], trust: Trust
    ) -> None:
        self._pool, self._recorder, self.numbers, self._trust = pool, recorder, numbers, trust
        self._group_numbers = {group.name: number for number, group in stored.items()}
        self.generations = sum(group.individual == 0 for group in stored.values())  # how many have begun
        self._captured_live: set[str] = set()  # the families of environments whose replays have diverged

    def has_group(self, name: str) -> bool:
        return name in self._group_numbers

    async def register(self, specs: list[GroupSpec]) -> list[Span]:
        """Gives the groups' episodes. A group that the ledger knows by name keeps its own, and may gain more."""
        next_number = await self._recorder.read(Ledger.next_number)
        numbers, counts = self._group_numbers, {}
        for spec in specs:
            if spec.group.name not in numbers and spec.env_family in self._captured_live:
                spec = spec.with_group(capture="live").with_traits(caveat="unrepeatable")
            if spec.group.name not in numbers and spec.group.individual == 0:
                self.generations += 1
            number = numbers.setdefault(spec.group.name, len(numbers))
            self._pool.put_spec(spec.with_group(number=number))
            counts[number] = spec.episodes
        await self._store(list(counts), self.numbers.allot(counts, next_number))
        return self.numbers.of_groups(set(counts))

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
