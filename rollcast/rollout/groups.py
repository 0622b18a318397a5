"""Gives groups their numbers and their episodes, in agreement with what the ledger already holds."""

from dataclasses import replace

from rollcast.actors.group_spec import GroupSpec
from rollcast.core.errors import InputError
from rollcast.core.jobs import Group, Span
from rollcast.core.settings import MOST_EPISODES, Settings
from rollcast.recording.formats import group_to_json
from rollcast.rollout.pool import ActorPool
from rollcast.rollout.recorder_client import RecorderClient
from rollcast.rollout.spec import Entry


class GroupRegistry:
    def __init__(self, pool: ActorPool, recorder: RecorderClient, settings: Settings) -> None:
        self._pool, self._recorder, self._settings = pool, recorder, settings
        self.groups: dict[int, Group] = {}  # those that this process can play
        self._specs: dict[int, GroupSpec] = {}
        self._captured_live: set[str] = set()  # the kinds of environment whose replays have diverged
        self._spans: list[Span] = []
        self._tail: Span | None = None  # the plain group's episodes beyond all stored spans

    def spans(self) -> list[Span]:
        """The episodes that `episodes()` and a whole run play."""
        return [span for span in self._spans if span.group == 0] + [self._tail] if self._tail else list(self._spans)

    def assign(self, spec: GroupSpec) -> None:
        self.groups[spec.group.number], self._specs[spec.group.number] = spec.group, spec
        self._pool.assign(spec)

    async def mark_unrepeatable(self, kind: str, capture_live: bool) -> None:
        """For all groups of a kind of environment, once a replay has diverged."""
        affected = [each for each in self._specs.values() if each.group.kind == kind]
        for each in affected:
            capture = "live" if capture_live else each.group.capture
            self.assign(each.with_group(capture=capture, caveat="unrepeatable"))
        if capture_live:
            self._captured_live.add(kind)
        await self._recorder.ask("plan", [group_to_json(self.groups[each.group.number]) for each in affected], [])

    async def unplayed_tail(self) -> Span:
        assert self._tail
        return self._tail.part(
            max(self._tail.episode, await self._recorder.ask("read", "next_number")), self._tail.stop
        )

    async def register(self, entries: list[Entry]) -> list[Span]:
        """A group that the ledger knows by name keeps its number and episodes, and may gain more."""
        known: dict[str, Group] = {group.name: group for group in (await self._recorder.ask("read", "groups")).values()}
        stored: list[Span] = await self._recorder.ask("read", "spans")
        # Episodes beyond the stored spans are the plain group's. They get a span before others are numbered after them.
        free, floor = stored[-1].stop if stored else 0, await self._recorder.ask("read", "next_number")
        plain = sum(span.count for span in stored if span.group == 0)
        spans = [Span(0, free, plain, floor - free)] * (floor > free)
        pinned, free, groups = len(spans), max(free, floor), []
        stored, plain = stored + spans, plain + sum(span.count for span in spans)
        by_group: dict[int, list[Span]] = {}
        for span in stored:
            by_group.setdefault(span.group, []).append(span)
        for spec, count in entries:
            group = spec.group
            group = (
                self._as_before(group, known[group.name]) if group.name in known else replace(group, number=len(known))
            )
            if group.kind in self._captured_live and group.name not in known:
                group = replace(group, capture="live", caveat="unrepeatable")
            known[group.name] = group
            self.assign(replace(spec, group=group))
            groups.append(group_to_json(group))
            own = by_group.get(group.number, [])
            if (allotted := sum(span.count for span in own)) < count:
                own.append(Span(group.number, free, allotted, count - allotted))
                free = own[-1].stop
            spans += own
        await self._recorder.ask("plan", groups, spans)
        self._spans = sorted({*self._spans, *spans}, key=lambda span: span.episode)
        if self._tail or any(count == 0 for _, count in entries):
            self._tail = Span(0, free, plain, MOST_EPISODES - plain)
        return spans[pinned:]

    def _as_before(self, group: Group, stored: Group) -> Group:
        """A resumed group keeps what its episodes depend on."""
        asked = self._settings.actors.envs_per_worker
        if asked is not None and stored.width not in (asked, group.width):
            raise InputError(
                f"This is not the run to resume: --envs-per-worker was {stored.width}, and is now {asked}. "
                "A network's actions depend on it, so leave it out."
            )
        if group.policy_checksum != stored.policy_checksum:
            raise InputError(f"This is not the run to resume: {group.policy_label} has changed. Choose another --out.")
        width = 1 if group.one_slot else stored.width
        group = replace(group, number=stored.number, width=width, capture=stored.capture, subfolders=stored.subfolders)
        caveat = stored.caveat or group.caveat
        if stored.capture != "reuse" and not stored.caveat and not _is_reseeded(stored) and _is_reseeded(group):
            caveat = "earlier copies"  # the release that began the run did not reseed the environment
        if stored.caveat == "one copy":  # a new copy starts the same series again
            caveat = "copies"
        return replace(group, caveat=caveat, fresh=group.fresh or stored.fresh)


def _is_reseeded(group: Group) -> bool:
    return bool(group.calls_seed or group.reseeded_generators or group.seed_argument)
