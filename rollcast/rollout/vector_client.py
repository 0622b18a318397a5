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
from rollcast.actors.vector_actor import Start, StepResult
from rollcast.core.errors import InputError, RollcastError
from rollcast.core.records import Array, Clip, Video
from rollcast.rollout.pool import ActorDiedError
from rollcast.rollout.session import Session
from rollcast.rollout.spec import CALLER
from rollcast.rollout.tasks import LoopThread, cancel
from rollcast.rollout.vector_shards import VectorShards
from rollcast.usercode import Portable

FLUSH_SECONDS = 0.5


class Outcome(NamedTuple):
    """One row for each environment."""

    observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    infos: list[dict[str, Any]]
    finals: dict[int, tuple[Any, dict[str, Any]]]  # the last observation and info of each that was reset in this step


class VectorClient:
    """One exchange with the actors runs at a time. Between two, a thread of its own takes their reports.

    Stepping waits while those are recorded, so nothing piles up.
    """

    def __init__(self, env: Any, size: int, options: Mapping[str, Any]) -> None:
        self.session = Session(env, CALLER, {**options, "envs_per_worker": size})
        self.size, self._thread = size, LoopThread()
        self._posts = VectorShards(self.session, self._thread)
        self._turn, self._closing = threading.Lock(), threading.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._failure: Exception | None = None  # of the recording
        self._stepping, self._owner = False, os.getpid()
        self._recording = threading.Thread(target=self._keep_recording, name="rollcast-fleet", daemon=True)
        try:
            self._thread.block(self._open())
        except BaseException:
            self._end("failed")
            raise
        self._recording.start()

    async def _open(self) -> None:
        await self.session.open()
        self.metadata = await self._posts.open(self.size)
        self._tasks.append(asyncio.create_task(self._keep_filming()))

    async def _keep_filming(self) -> None:
        crew = self.session.crew
        while True:
            await asyncio.sleep(1)
            with contextlib.suppress(ActorDiedError, RollcastError):  # tried again at the close
                while video_request := crew.filming.claim():
                    await crew.pool.workers[0].ready()
                    await crew.filming.film_claimed(crew.pool.workers[0], video_request)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        self._begin_turn()
        try:
            yield
        finally:
            self._turn.release()

    def _begin_turn(self) -> None:
        if self._closing.is_set():
            raise InputError("The vector environment is closed. Make a new one.")
        if self._stepping:
            raise InputError("A step is under way. Call step_wait() first.")
        self._turn.acquire()
        if failure := self._failure:
            self._failure = None
            self._turn.release()
            raise failure

    def reset(self, starts: Mapping[int, Start]) -> Outcome:
        if not self._posts.in_step and len(starts) < self.size:
            raise InputError("Call reset() for all the environments first.")
        with self._alone():
            self._posts.send("reset", zip(self._posts.share_out(starts)))
            return self._outcome()

    def send_step(self, actions: Array, mode: AutoresetMode) -> None:
        self._begin_turn()
        try:
            if not self._posts.in_step or any(post.owes for post in self._posts):
                raise InputError("Call reset() before step().")
            self._posts.send("step", ((actions[post.slots.start : post.slots.stop], mode) for post in self._posts))
            self._stepping, self._posts.steps = True, self._posts.steps + 1
        except BaseException:
            self._turn.release()
            raise

    def wait_step(self) -> Outcome:
        if not self._stepping:
            raise InputError("No step is under way. Call step_async() first.")
        try:
            return self._outcome()
        finally:
            self._stepping = False
            self._turn.release()

    def _outcome(self) -> Outcome:
        self._posts.in_step = False  # in case of an error
        answers: list[StepResult] = self._posts.receive()
        self._posts.in_step = True
        observations = np.concatenate([answer.observations for answer in answers])
        rewards = np.array([reward for answer in answers for reward in answer.rewards])
        outcome = Outcome(observations, rewards, np.zeros(self.size, bool), np.zeros(self.size, bool), [], {})
        for post, answer in zip(self._posts, answers, strict=True):
            first, (infos, last_infos) = post.slots.start, pickle.loads(answer.infos)
            outcome.infos.extend(infos)
            outcome.finals.update((first + row, (final, last_infos[row])) for row, final in answer.finals.items())
            for end in answer.ends:
                outcome.terminated[first + end.row], outcome.truncated[first + end.row] = end.terminated, end.truncated
        return outcome

    def apply(self, function: Callable[[Any, Any], Any], arguments: Mapping[int, Any]) -> dict[int, Any]:
        """What `function(env, argument)` gives in some slots."""
        with self._alone():
            self._posts.send(
                "apply", [(Portable(function), Portable(part)) for part in self._posts.share_out(arguments)]
            )
            answers = list(map(pickle.loads, self._posts.receive()))
        for answer in answers:
            if isinstance(answer, AttributeError):
                raise answer
        return self._posts.by_slot(arguments, answers)

    def render(self, slots: Iterable[int], args: dict[str, Any]) -> dict[int, Array | str]:
        if not self._posts.in_step:
            raise InputError("Call reset() before render().")
        wanted = dict.fromkeys(slots, args)
        with self._alone():
            self._posts.send("render", zip(self._posts.share_out(wanted)))
            return self._posts.by_slot(wanted, self._posts.receive())

    def _keep_recording(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            with self._turn:
                try:
                    self._flush(last=False)
                except Exception as error:
                    self._failure = self._failure or error

    def _flush(self, last: bool) -> None:
        self._posts.send("report", [(last,)] * len(self._posts))
        reports = {}
        for post, answer in zip(self._posts, self._posts.outcomes(replacing=not last), strict=True):
            if isinstance(answer, RollcastError):
                self._failure = answer
            else:
                reports[post.worker.number], post.episodes = answer
        self._thread.block(self._record(reports))

    async def _record(self, reports: dict[int, SampleReport]) -> None:
        crew, clips = self.session.crew, dict[int, dict[int, Video]]()
        for worker, report in reports.items():
            crew.stats.update(worker, report)
            await crew.record_for_good(worker, report, 0)
            for clip in report.clips:
                clips.setdefault(clip.step, {}).update(clip.videos)
        for step, videos in clips.items():
            await crew.filming.keep_clip(Clip(step, videos))

    def close(self) -> None:
        """Record what has finished, render the videos, and end the actors."""
        if self._closing.is_set() or os.getpid() != self._owner:  # a forked child has none of the threads
            return
        self._closing.set()
        status = "interrupted"
        try:
            if self._stepping:
                with contextlib.suppress(RollcastError):
                    self.wait_step()
            self._recording.join()
            self._flush(last=True)
            self._thread.block(self._dismiss())
            self._thread.block(self.session.render())
            status = "finished"
        except Exception:
            status = "failed"
            raise
        finally:
            self._end(status)

    async def _dismiss(self) -> None:
        await cancel(self._tasks)
        await self._posts.close()

    def _end(self, status: str) -> None:
        try:
            self._thread.block(self._dismiss())
            self._thread.block(self.session.close(status))
        finally:
            self._thread.stop()
