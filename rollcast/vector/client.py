"""Environments that live on actors, and step with the caller's actions. Their episodes are recorded as any run's."""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode

from rollcast.actors.messages import SampleReport
from rollcast.actors.playback import Difference
from rollcast.data.layout import Layout
from rollcast.data.records import Array, Jobs, ReplayJob
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError, RollcastError, RunError
from rollcast.plan.preflight import Preflight
from rollcast.rollout.node_check import other_task_message
from rollcast.rollout.pool import GIVING_UP, needs_of
from rollcast.rollout.registry import PLAIN_GROUP
from rollcast.rollout.session import Session
from rollcast.runtime.backend import Channel, LostError
from rollcast.runtime.supervisor import ActorDiedError, SupervisedActor
from rollcast.usercode import Portable
from rollcast.vector.actor import PackedInfos, ResetArguments, StepResult, VectorActor, unpack_infos

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("rollcast")
FLUSH_SECONDS = 0.5


class VectorShard:
    """One actor, and the slots that it holds."""

    channel: Channel
    series: Jobs  # from where a new actor would go on

    def __init__(self, actor: SupervisedActor[VectorActor], slots: range) -> None:
        self.actor, self.slots = actor, slots
        self.has_unread_answer = False

    def send(self, method: Callable[Concatenate[VectorActor, P], object], /, *args: P.args, **_: P.kwargs) -> None:
        self.has_unread_answer = True  # first, since Ctrl-C can come at any time
        self.channel.send(method.__name__, *args)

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
        size = self[-1].slots.stop
        self.session.status_file.workers = [shard.actor for shard in self]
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
        """There are some if Ctrl-C caught an earlier call. It may have cut a message, so the channel is opened anew."""
        for shard in self:
            if shard.has_unread_answer:
                self.can_step = False
                shard.channel.close()
                with contextlib.suppress(LostError):  # the next call finds that too
                    shard.channel = self.session.thread.block(shard.actor.handle.open_channel())
                shard.has_unread_answer = False

    def receive_or_errors(self, replace_dead: bool = True) -> list[Any]:
        """Each actor's answer or error. All are read, so that none is mistaken for the answer to a later call."""
        answers: list[Any] = []
        for shard in self:
            try:
                answers.append(shard.channel.receive())
            except LostError:
                lost = RunError("A worker died, and the episodes that it had not yet reported were lost.")
                answers.append(self._replace(shard) if replace_dead else lost)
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


class VectorStep(NamedTuple):
    """The result of a step or a reset, with one row for each slot."""

    observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    packed_infos: list[tuple[PackedInfos, int]]  # each shard's, with its number of slots
    finals: dict[int, tuple[Any, dict[str, Any]]]  # the last observation and info of each that was reset in this step

    def infos(self) -> list[dict[str, Any]]:
        return [info for packed, count in self.packed_infos for info in unpack_infos(packed, count)]


class VectorClient:
    """Steps environments on the actors, one call at a time. Between calls, a thread records their reports.

    Stepping waits while that is done, so nothing piles up.
    """

    def __init__(self, env: object, size: int, options: Mapping[str, object]) -> None:
        self._shards = VectorShards(Preflight(env, None, {**options, "envs_per_worker": size}, caller_acts=True))
        self.size, self.session = size, self._shards.session
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._recording_failure: Exception | None = None  # the caller's next call raises it
        self._is_stepping, self._process = False, os.getpid()
        with contextlib.ExitStack() as stack:
            thread = stack.enter_context(self.session).thread
            stack.callback(lambda: thread.block(self._stop_actors()))
            thread.block(self._start_actors())
            self.metadata = self._shards.metadata
            self._exit_stack = stack.pop_all()
        self._observation_layout = Layout(self.session.spaces[0])
        self._recording = threading.Thread(target=self._keep_recording, name="rollcast-vector", daemon=True)
        self._recording.start()

    async def _start_actors(self) -> None:
        with self.session.tasks.foreground():
            await self._shards.start()
        self.session.tasks.start_background(self._keep_rendering)

    async def _stop_actors(self) -> None:
        await self.session.tasks.cancel_foreground()
        await self._shards.close()

    async def _keep_rendering(self) -> None:
        videos, worker = self.session.videos, self.session.pool.workers[0]
        with self.session.tasks.foreground():  # so that it ends before the session renders the remaining videos
            while True:
                await asyncio.sleep(1)
                # A replay that fails is tried again by `close`, which reports the error.
                with contextlib.suppress(ActorDiedError, RollcastError):
                    while request := videos.claim():
                        await videos.replay_claimed(worker, request)
                worker.deaths_in_a_row = 0  # a replay's crash costs only its video

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._acquire()
        try:
            self._shards.discard_unread_answers()
            yield
        finally:
            self._lock.release()

    def _acquire(self) -> None:
        if self._closed.is_set():
            raise InputError("The vector environment is closed. Make a new one.")
        if self._is_stepping:
            raise InputError("A step is under way. Call step_wait() first.")
        self._lock.acquire()
        if failure := self._recording_failure:
            self._recording_failure = None
            self._lock.release()
            raise failure

    def reset(self, starts: Mapping[int, ResetArguments]) -> VectorStep:
        if not self._shards.can_step and len(starts) < self.size:
            raise InputError("Call reset() for all the environments first.")
        with self._locked():
            for shard in self._shards:
                shard.send(VectorActor.reset, Portable(shard.own_part(starts)))
            return self._receive_step()

    def send_step(self, actions: Array, are_wide: bool, mode: AutoresetMode) -> None:
        """The lock is held until `wait_step`."""
        self._acquire()
        try:
            if not self._shards.can_step or any(shard.has_unread_answer for shard in self._shards):
                raise InputError("Call reset() before step().")
            flags = are_wide, mode is AutoresetMode.SAME_STEP
            for shard in self._shards:
                shard.send(VectorActor.step, actions[shard.slots.start : shard.slots.stop].tobytes(), *flags)
            self._is_stepping, self._shards.steps = True, self._shards.steps + 1
        except BaseException:
            self._lock.release()
            raise

    def wait_step(self) -> VectorStep:
        if not self._is_stepping:
            raise InputError("No step is under way. Call step_async() first.")
        try:
            return self._receive_step()
        finally:
            self._is_stepping = False
            self._lock.release()

    def _receive_step(self) -> VectorStep:
        self._shards.can_step = False  # in case of an error
        answers: list[StepResult] = self._shards.receive()
        self._shards.can_step = True
        rewards = np.array([reward for answer in answers for reward in answer.rewards])
        observations = self._joined([answer.observations for answer in answers])
        step = VectorStep(observations, rewards, np.zeros(self.size, bool), np.zeros(self.size, bool), [], {})
        for shard, answer in zip(self._shards, answers, strict=True):
            first = shard.slots.start
            step.packed_infos.append((answer.infos, len(shard.slots)))
            for slot, (final, info) in answer.finals.items():
                step.finals[first + slot] = final, pickle.loads(info)
            for end in answer.ends:
                step.terminated[first + end.slot], step.truncated[first + end.slot] = end.terminated, end.truncated
        return step

    def _joined(self, parts: list[Any]) -> Array:
        layout = self._observation_layout
        if layout.dtype.hasobject:
            return np.concatenate(parts)
        return np.frombuffer(bytearray().join(parts), layout.dtype).reshape(self.size, *layout.shape)

    def apply(self, function: Callable[[Any, Any], Any], arguments: Mapping[int, object]) -> dict[int, Any]:
        """What `function(env, argument)` gives in some slots."""
        with self._locked():
            for shard in self._shards:
                shard.send(VectorActor.apply, Portable(function), Portable(shard.own_part(arguments)))
            answers = list(map(pickle.loads, self._shards.receive()))
        for answer in answers:
            if isinstance(answer, AttributeError):
                raise answer
        return self._shards.by_slot(arguments, answers)

    def render(self, slots: Iterable[int], args: dict[str, Any]) -> dict[int, Array | str]:
        if not self._shards.can_step:
            raise InputError("Call reset() before render().")
        args_by_slot = dict.fromkeys(slots, args)
        with self._locked():
            for shard in self._shards:
                shard.send(VectorActor.render, Portable(shard.own_part(args_by_slot)))
            return self._shards.by_slot(args_by_slot, self._shards.receive())

    def _keep_recording(self) -> None:
        while not self._closed.wait(FLUSH_SECONDS):
            with self._lock:
                try:
                    self._record_reports(last=False)
                except Exception as error:
                    self._recording_failure = self._recording_failure or error

    def _record_reports(self, last: bool) -> None:
        self._shards.discard_unread_answers()
        for shard in self._shards:
            shard.send(VectorActor.report, last)
        reports = {}
        for shard, answer in zip(self._shards, self._shards.receive_or_errors(replace_dead=not last), strict=True):
            if isinstance(answer, RollcastError):
                self._recording_failure = answer
            else:
                reports[shard.actor.number], shard.series = answer, shard.series.starting_at(answer.next_indices)
        self.session.thread.block(self._ingest(reports))

    async def _ingest(self, reports: dict[int, SampleReport]) -> None:
        await self.session.ingest.note_progress(reports)
        for worker, report in reports.items():
            await self.session.ingest.record_without_retries(worker, PLAIN_GROUP, report)
        self.session.tasks.raise_failure()

    def close(self) -> None:
        """Records what has finished, renders the videos, and ends the actors."""
        if self._closed.is_set() or os.getpid() != self._process:  # a forked child has none of the threads
            return
        self._closed.set()
        with self._exit_stack:
            if self._is_stepping:
                with contextlib.suppress(RollcastError):
                    self.wait_step()
            self._recording.join()
            self._record_reports(last=True)
            if self._recording_failure:  # no call is left to raise it, and the videos are still to come
                self.session.preflight.warnings.add(str(self._recording_failure))
