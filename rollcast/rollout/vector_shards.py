"""The actors behind a vector environment, and the blocking calls to them."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.playback import Difference
from rollcast.actors.vector_actor import VectorActor
from rollcast.core.errors import InputError, RollcastError, RunError
from rollcast.core.jobs import Jobs
from rollcast.core.records import ReplayJob
from rollcast.rollout.node_check import other_task_message
from rollcast.rollout.pool import GIVING_UP, needs_of
from rollcast.rollout.preflight import Preflight
from rollcast.rollout.session import Session
from rollcast.runtime.backend import Channel, LostError
from rollcast.runtime.supervisor import ActorDiedError, SupervisedActor

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("rollcast")


class VectorShard:
    """One actor, and the slots that it holds."""

    channel: Channel
    series: Jobs  # from where a new actor would go on

    def __init__(self, actor: SupervisedActor[VectorActor], slots: range) -> None:
        self.actor, self.slots = actor, slots
        self.has_unread_answer = False

    def send(self, method: Callable[Concatenate[VectorActor, P], object], /, *args: P.args, **_: P.kwargs) -> None:
        self.channel.send(method.__name__, *args)
        self.has_unread_answer = True

    def own_part(self, by_slot: Mapping[int, T]) -> dict[int, T]:
        """The values for this shard's slots, which its actor counts from 0."""
        return {slot - self.slots.start: value for slot, value in by_slot.items() if slot in self.slots}


class VectorShards(list[VectorShard]):
    """All the shards of a vector environment. Its plain methods block, and are for one thread at a time."""

    def __init__(self, preflight: Preflight) -> None:
        self.session = Session(preflight, last_check=self.build)  # building may show that the environments differ
        self.steps = 0  # of the whole batch, so that a new actor's clips begin when the others' do
        self.can_step = False  # all slots have been reset, and no answer has been lost since

    async def build(self, spec: GroupSpec) -> None:
        """Starts the actors, and has them build their environments."""
        config, backend, size = self.session.settings.actors, self.session.pool.backend, spec.group.width
        needs, self._spec = needs_of(config), backend.put(spec)
        room = await backend.capacity(needs) - bool(needs.gpus or needs.resources)  # one is kept for replays
        count = min(size, max(1, room if config.workers is None else config.workers))
        if count > room and backend.elastic:
            log.warning(f"Waiting for resources: the cluster has room for {max(0, room)} of {count} workers.")
        for number in range(count):
            args = (replace(self.session.preflight.actor_config, worker=number),)
            actor = SupervisedActor(backend, VectorActor, args, needs, GIVING_UP, number)
            self.append(VectorShard(actor, range(number * size // count, (number + 1) * size // count)))
        self.session.close_later(self.close)
        if backend.elastic and not spec.group.traits.caveat:
            await self._check_nodes()
        self.metadata = (await asyncio.gather(*map(self._build_envs, self)))[0]

    async def _check_nodes(self) -> None:
        """The caller gets each step at once, so the nodes are compared before the first."""
        await asyncio.gather(*(shard.actor.ready() for shard in self))
        first, *others = {shard.actor.handle.node: shard.actor for shard in self}.values()

        async def changes(actor: SupervisedActor[VectorActor], job: ReplayJob) -> Difference | None:
            with contextlib.suppress(ActorDiedError, InputError):  # building tells of those
                difference = await actor.call(VectorActor.replay_trial, self._spec, job)
                return difference if difference and difference.cause == "change" else None
            return None

        job = None
        with contextlib.suppress(ActorDiedError, InputError):
            job = await first.call(VectorActor.play_trial, self._spec) if others else None
        if job and not await changes(first, job):
            for actor, difference in zip(
                others, await asyncio.gather(*(changes(each, job) for each in others)), strict=True
            ):
                if difference:
                    nodes = actor.handle.node, first.handle.node
                    raise InputError(await other_task_message(self.session.pool.backend, *nodes, difference))

    async def _build_envs(self, shard: VectorShard) -> dict[str, Any]:
        try:
            return await shard.actor.call(VectorActor.build, self._spec, shard.slots)
        except ActorDiedError as death:
            raise RunError(f"The environments could not be built. {death}") from None

    async def start(self) -> None:
        """Gives the slots their episodes' numbers, once the ledger is open."""
        size, self.session.status_file.workers = self[-1].slots.stop, [shard.actor for shard in self]
        series = await self.session.registry.series(size, size)
        for shard in self:
            shard.series = series.of_slots(shard.slots)
            await self._start(shard)

    async def _start(self, shard: VectorShard) -> None:
        try:
            await shard.actor.call(VectorActor.start, shard.series, self.steps)
        except ActorDiedError:
            await self._build_envs(shard)
            return await self._start(shard)
        shard.channel = await shard.actor.handle.open_channel()
        return None

    def discard_unread_answers(self) -> None:
        """There are some if Ctrl-C caught an earlier call."""
        for shard in self:
            if shard.has_unread_answer:
                self.can_step = False
                with contextlib.suppress(RollcastError, LostError):
                    shard.channel.receive()
                shard.has_unread_answer = False

    def receive_or_errors(self, replace_dead: bool = True) -> list[Any]:
        """Each actor's answer or error. All are read, so that none is mistaken for the answer to a later call."""
        answers: list[Any] = []
        for shard in self:
            try:
                answers.append(shard.channel.receive())
            except LostError:
                answers.append(self._replace(shard) if replace_dead else RunError("A worker died."))
            except RollcastError as error:
                answers.append(error)
            shard.has_unread_answer = False
        return answers

    def receive(self) -> list[Any]:
        answers = self.receive_or_errors()
        for answer in answers:
            if isinstance(answer, RollcastError):
                raise answer
        return answers

    def by_slot(self, slots: Iterable[int], answers: Iterable[list[T]]) -> dict[int, T]:
        """Joins the actors' answers to a call about some slots."""
        in_answer_order = [slot for shard in self for slot in slots if slot in shard.slots]
        return dict(zip(in_answer_order, itertools.chain.from_iterable(answers), strict=True))

    def _replace(self, shard: VectorShard) -> RunError:
        self.can_step = False
        shard.channel.close()
        death = self.session.thread.block(shard.actor.replace(shard.actor.handle))
        self.session.thread.block(self._build_envs(shard))
        self.session.thread.block(self._start(shard))
        lost = f"Environments {shard.slots[0]} to {shard.slots[-1]} were lost, and have been built anew"
        return RunError(f"{lost}: call reset() to go on. {death}")

    async def close(self) -> None:
        shards, self[:] = list(self), []
        for shard in shards:
            if hasattr(shard, "channel"):
                shard.channel.close()
        await asyncio.gather(*(shard.actor.close() for shard in shards))
