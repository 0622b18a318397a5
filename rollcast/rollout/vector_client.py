"""Environments that live on actors, and step with the caller's actions. Their episodes are recorded as any run's."""

import asyncio
import contextlib
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from rollcast.actors.messages import SampleReport
from rollcast.actors.packed_infos import PackedInfos, unpack_infos
from rollcast.actors.vector_actor import ResetArguments, StepResult, VectorActor
from rollcast.core.errors import InputError, RollcastError
from rollcast.core.layout import Layout
from rollcast.core.records import Array
from rollcast.rollout.numbering import PLAIN_GROUP
from rollcast.rollout.preflight import Preflight
from rollcast.rollout.vector_shards import VectorShards
from rollcast.runtime.supervisor import ActorDiedError
from rollcast.usercode import Portable

FLUSH_SECONDS = 0.5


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

    def __init__(self, env: Any, size: int, options: Mapping[str, Any]) -> None:
        self._shards = VectorShards(Preflight(env, None, {**options, "envs_per_worker": size}, caller_acts=True))
        self.size, self.session = size, self._shards.session
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._recording_failure: Exception | None = None  # the caller's next call raises it
        self._is_stepping, self._process = False, os.getpid()
        with contextlib.ExitStack() as stack:
            thread = stack.enter_context(self.session).thread
            stack.callback(lambda: thread.block(self._stop_actors()))
            thread.block(self._start_actors())
            self.metadata, self._exit_stack = self._shards.metadata, stack.pop_all()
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
                shard.send(VectorActor.reset, shard.own_part(starts))
            return self._receive_step()

    def send_step(self, actions: Array, mode: AutoresetMode) -> None:
        """The lock is held until `wait_step`."""
        self._acquire()
        try:
            if not self._shards.can_step or any(shard.has_unread_answer for shard in self._shards):
                raise InputError("Call reset() before step().")
            flags = actions.dtype == np.float64, mode is AutoresetMode.SAME_STEP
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

    def apply(self, function: Callable[[Any, Any], Any], arguments: Mapping[int, Any]) -> dict[int, Any]:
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
                shard.send(VectorActor.render, shard.own_part(args_by_slot))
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
