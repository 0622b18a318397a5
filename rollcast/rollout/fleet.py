"""Environments that live on actors, and step with the caller's actions. Their episodes are recorded as any run's."""

import asyncio
import contextlib
import itertools
import logging
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from rollcast.actors.messages import Report
from rollcast.actors.stepper import Answer, Start, Stepper
from rollcast.core.errors import InputError, RollcastError, RunError
from rollcast.core.records import Array, Clip, Video
from rollcast.rollout.lineup import CALLER
from rollcast.rollout.pool import DiedError, Worker, needs_of
from rollcast.rollout.session import Session
from rollcast.rollout.tasks import LoopThread, cancel
from rollcast.runtime.backend import Handle, Line, LostError
from rollcast.usercode import Portable

log = logging.getLogger("rollcast")
FLUSH_SECONDS = 0.5


class Outcome(NamedTuple):
    """One row for each environment."""

    observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    infos: list[dict[str, Any]]
    finals: dict[int, tuple[Any, dict[str, Any]]]  # the last observation and info of each that was reset in this step


class _Post:
    """One actor, and the slots that it holds."""

    line: Line

    def __init__(self, worker: Worker, slots: range, episodes: list[int]) -> None:
        self.worker, self.slots, self.episodes = worker, slots, episodes
        self.owes = False  # an answer


class Fleet:
    """One exchange with the actors runs at a time. Between two, a thread of its own takes their reports.

    Stepping waits while those are recorded, so nothing piles up.
    """

    def __init__(self, env: Any, size: int, options: Mapping[str, Any]) -> None:
        self.session = Session(env, CALLER, {**options, "envs_per_worker": size})
        self.size, self._thread, self._posts = size, LoopThread(), list[_Post]()
        self._turn, self._closing = threading.Lock(), threading.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._failure: Exception | None = None  # of the recording
        self._broken = True  # until all are reset
        self._stepping = False
        self._recording = threading.Thread(target=self._keep_recording, name="rollcast-fleet", daemon=True)
        try:
            self._thread.block(self._open())
        except BaseException:
            self._end("failed")
            raise
        self._recording.start()

    async def _open(self) -> None:
        await self.session.open()
        crew, settings = self.session.crew, self.session.settings
        backend, needs = crew.pool.backend, needs_of(settings)
        room = await backend.capacity(needs) - bool(needs.gpus or needs.resources)  # one is kept for replays
        count = min(self.size, max(1, room if settings.workers is None else settings.workers))
        if count > room and backend.elastic:
            log.warning(f"Waiting for resources: the cluster has room for {max(0, room)} of {count} workers.")

        def spawn(number: int) -> Handle:
            return backend.spawn(Stepper, (replace(self.session.terms, worker=number),), needs)

        first = -(-await crew.recorder.ask("read", "next_number") // self.size) * self.size
        for number, (start, stop) in enumerate(itertools.pairwise(n * self.size // count for n in range(count + 1))):
            slots = range(start, stop)
            self._posts.append(_Post(Worker(number, spawn), slots, [first + slot for slot in slots]))
        self.session.workers = [post.worker for post in self._posts]
        self.metadata: dict[str, Any] = (await asyncio.gather(*map(self._man, self._posts)))[0]
        self._tasks.append(asyncio.create_task(self._keep_filming()))

    async def _man(self, post: _Post) -> Any:
        await post.worker.ready()
        try:
            metadata = await post.worker.ask("open", self.session.crew.pool.assignment(0), post.slots[0], post.episodes)
        except DiedError as death:
            raise RunError(f"The environments could not be built. {death}") from None
        post.line, post.owes = await post.worker.handle.line(), False
        return metadata

    async def _keep_filming(self) -> None:
        crew = self.session.crew
        while True:
            await asyncio.sleep(1)
            with contextlib.suppress(DiedError, RollcastError):  # tried again at the close
                while wish := crew.filming.claim():
                    await crew.pool.workers[0].ready()
                    await crew.filming.film_claimed(crew.pool.workers[0], wish)

    def _send(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> None:
        for post, args in zip(self._posts, arguments, strict=True):
            if post.owes:  # Ctrl-C caught an earlier exchange
                self._broken = True
                with contextlib.suppress(RollcastError, LostError):
                    post.line.receive()
            post.line.send(method, *args)
            post.owes = True

    def _receive(self) -> list[Any]:
        """Every actor's answer is taken, even after an error, so that none is mistaken for a later one."""
        answers, errors = [], list[RollcastError]()
        for post in self._posts:
            try:
                answers.append(post.line.receive())
            except LostError:
                errors.append(self._replace(post))
            except RollcastError as error:
                errors.append(error)
            post.owes = False
        if errors:
            raise errors[0]
        return answers

    def _replace(self, post: _Post) -> RunError:
        self._broken = True
        post.line.close()
        death = self._thread.block(post.worker.replace())
        self._thread.block(self._man(post))
        lost = f"Environments {post.slots[0]} to {post.slots[-1]} were lost, and have been built anew"
        return RunError(f"{lost}: call reset() to go on. {death}")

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

    def _by_post(self, values: Mapping[int, Any]) -> Iterator[dict[int, Any]]:
        for post in self._posts:
            yield {slot - post.slots[0]: value for slot, value in values.items() if slot in post.slots}

    def _in_order(self, slots: Iterable[int], answers: Iterable[list[Any]]) -> dict[int, Any]:
        asked = [slot for post in self._posts for slot in slots if slot in post.slots]
        return dict(zip(asked, itertools.chain.from_iterable(answers), strict=True))

    def reset(self, starts: Mapping[int, Start]) -> Outcome:
        if self._broken and len(starts) < self.size:
            raise InputError("Call reset() for all the environments first.")
        with self._alone():
            self._send("reset", zip(self._by_post(starts)))
            self._broken = True
            outcome, self._broken = self._joined(self._receive()), False
        return outcome

    def send_step(self, actions: Array, mode: AutoresetMode) -> None:
        self._begin_turn()
        try:
            if self._broken or any(post.owes for post in self._posts):
                raise InputError("Call reset() before step().")
            self._send("step", ((actions[post.slots.start : post.slots.stop], mode) for post in self._posts))
            self._stepping = True
        except BaseException:
            self._turn.release()
            raise

    def wait_step(self) -> Outcome:
        if not self._stepping:
            raise InputError("No step is under way. Call step_async() first.")
        try:
            self._broken = True
            outcome, self._broken = self._joined(self._receive()), False
            return outcome
        finally:
            self._stepping = False
            self._turn.release()

    def _joined(self, answers: list[Answer]) -> Outcome:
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
            self._send("apply", [(Portable(function), Portable(part)) for part in self._by_post(arguments)])
            answers = list(map(pickle.loads, self._receive()))
        for answer in answers:
            if isinstance(answer, AttributeError):
                raise answer
        return self._in_order(arguments, answers)

    def render(self, slots: Iterable[int], args: dict[str, Any]) -> dict[int, Array | str]:
        wanted = dict.fromkeys(slots, args)
        with self._alone():
            self._send("render", zip(self._by_post(wanted)))
            return self._in_order(wanted, self._receive())

    def _keep_recording(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            with self._turn:
                try:
                    self._flush(last=False)
                except Exception as error:
                    self._failure = self._failure or error

    def _flush(self, last: bool) -> None:
        self._send("report", [(last,)] * len(self._posts))
        reports = {}
        try:
            for post in self._posts:
                try:
                    reports[post.worker.number], post.episodes = post.line.receive()
                except LostError:
                    self._failure = None if last else self._replace(post)
                post.owes = False
        finally:
            self._thread.block(self._record(reports))

    async def _record(self, reports: dict[int, Report]) -> None:
        crew, clips = self.session.crew, dict[int, dict[int, Video]]()
        for worker, report in reports.items():
            crew.tally.hear(worker, report)
            await crew.record_for_good(worker, report, 0)
            for clip in report.clips:
                clips.setdefault(clip.step, {}).update(clip.videos)
        for step, videos in clips.items():
            await crew.filming.keep_clip(Clip(step, videos))

    def close(self) -> None:
        """Record what has finished, render the videos, and end the actors."""
        if self._closing.is_set():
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
        posts, self._posts = self._posts, []
        for post in posts:
            if hasattr(post, "line"):
                post.line.close()
        await asyncio.gather(*(post.worker.handle.close() for post in posts))

    def _end(self, status: str) -> None:
        try:
            self._thread.block(self._dismiss())
            self._thread.block(self.session.close(status))
        finally:
            self._thread.stop()
