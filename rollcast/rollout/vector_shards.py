"""The actors behind a vector environment, and the blocking calls to them."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from rollcast.actors.vector_actor import VectorActor
from rollcast.core.errors import RollcastError, RunError
from rollcast.core.jobs import Jobs
from rollcast.rollout.pool import GIVING_UP, needs_of
from rollcast.rollout.session import Session
from rollcast.runtime.backend import Channel, LostError
from rollcast.runtime.supervisor import ActorDiedError, SupervisedActor

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("rollcast")


class VectorShard:
    """One actor, and the slots that it holds."""

    channel: Channel

    def __init__(self, actor: SupervisedActor[VectorActor], slots: range, series: Jobs) -> None:
        self.actor, self.slots, self.series = actor, slots, series
        self.has_unread_answer = False

    def send(self, method: Callable[Concatenate[VectorActor, P], object], /, *args: P.args, **_: P.kwargs) -> None:
        self.channel.send(method.__name__, *args)
        self.has_unread_answer = True

    def own_part(self, by_slot: Mapping[int, T]) -> dict[int, T]:
        """The values for this shard's slots, which its actor counts from 0."""
        return {slot - self.slots.start: value for slot, value in by_slot.items() if slot in self.slots}


class VectorShards(list[VectorShard]):
    """The methods that are no coroutines block, and are for one thread at a time."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.steps = 0  # of the whole batch, so that a new actor's clips begin when the others' do
        self.can_step = False  # all slots have been reset, and no answer has been lost since

    async def open(self, size: int) -> dict[str, Any]:
        """Starts the actors, and gives the environment's metadata."""
        session, config = self._session, self._session.settings.actors
        backend, needs = session.pool.backend, needs_of(config)
        room = await backend.capacity(needs) - bool(needs.gpus or needs.resources)  # one is kept for replays
        count = min(size, max(1, room if config.workers is None else config.workers))
        if count > room and backend.elastic:
            log.warning(f"Waiting for resources: the cluster has room for {max(0, room)} of {count} workers.")
        series = await session.registry.series(size, size)
        for number in range(count):
            slots = range(number * size // count, (number + 1) * size // count)
            args = (replace(session.preflight.actor_config, worker=number),)
            actor = SupervisedActor(backend, VectorActor, args, needs, GIVING_UP, number)
            self.append(VectorShard(actor, slots, series.of_slots(slots)))
        session.status_file.workers = [shard.actor for shard in self]
        return (await asyncio.gather(*map(self._build_envs, self)))[0]

    async def _build_envs(self, shard: VectorShard) -> dict[str, Any]:
        spec = self._session.pool.backend.put(self._session.pool.specs[shard.series.group])
        try:
            metadata = await shard.actor.call(VectorActor.open, spec, shard.slots.start, shard.series, self.steps)
        except ActorDiedError as death:
            raise RunError(f"The environments could not be built. {death}") from None
        shard.channel = await shard.actor.handle.open_channel()
        return metadata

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
                answers.append(self._replace(shard) if replace_dead else RunError("The actor died."))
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
        death = self._session.thread.block(shard.actor.replace(shard.actor.handle))
        self._session.thread.block(self._build_envs(shard))
        lost = f"Environments {shard.slots[0]} to {shard.slots[-1]} were lost, and have been built anew"
        return RunError(f"{lost}: call reset() to go on. {death}")

    async def close(self) -> None:
        shards, self[:] = list(self), []
        for shard in shards:
            if hasattr(shard, "channel"):
                shard.channel.close()
        await asyncio.gather(*(shard.actor.close() for shard in shards))
