"""The dispatch loop: it keeps every worker busy with samples and video replays, until a piece of work is done."""

import asyncio
import contextlib
import functools
import itertools
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from rollcast.actors.actor import Actor
from rollcast.actors.messages import SampleReport, SampleRequest
from rollcast.learner.feed import EpisodeFeed
from rollcast.rollout.audit import Auditor
from rollcast.rollout.ingest import Ingest
from rollcast.rollout.node_check import NodeCheck
from rollcast.rollout.pool import RESIZE_SECONDS, ActorPool, WeightStore, Worker
from rollcast.rollout.videos import VideoScheduler
from rollcast.runtime.supervisor import ActorDiedError, ActorLeakedError, Pending
from rollcast.runtime.tasks import Signal

_WORK_NUMBERS = itertools.count()


class Work(ABC):
    """A request for episodes or for fragments. It decides what each worker samples, and what becomes of the result."""

    calls_in_flight = 1  # for each worker
    allows_replays = True  # whether a worker may render a video between two samples

    def __init__(self, pool: ActorPool, ingest: Ingest, weights: WeightStore, feed: EpisodeFeed | None) -> None:
        self.number = next(_WORK_NUMBERS)
        self.pool, self.ingest, self.weights, self.feed = pool, ingest, weights, feed
        self.changed = feed.changed if feed else Signal()  # notified when an idle worker may have something to do

    @property
    @abstractmethod
    def is_done(self) -> bool: ...

    @property
    def is_ending(self) -> bool:
        """Whether a worker that is idle now will get no more episodes."""
        return False

    async def prepare(self, worker: Worker, request: SampleRequest) -> None:  # noqa: B027
        """Called just before the request is sent."""

    @abstractmethod
    def next_request(self, worker: int, is_busy: bool) -> SampleRequest | None:
        """None if the worker has nothing more to do for now."""

    @abstractmethod
    async def on_report(self, worker: int, request: SampleRequest, report: SampleReport, arrays: object) -> None:
        """`arrays` are for the feed, or a reference to them."""

    @abstractmethod
    async def on_actor_death(self, worker: Worker, death: ActorDiedError, request: SampleRequest | None) -> None:
        """The worker has a new actor, which has no jobs. `request` is None if the old one died in a replay."""


async def dispatch(work: Work, videos: VideoScheduler, auditor: Auditor, nodes: NodeCheck) -> None:
    def claim_replay(worker: Worker) -> Callable[[], Awaitable[None]] | None:
        if not work.allows_replays:
            return None
        if job := None if work.is_ending else auditor.claim(worker.number):
            return functools.partial(auditor.audit, worker, job, work.number)
        video = videos.claim()
        return functools.partial(videos.replay_claimed, worker, video, work.number) if video else None

    async def serve(worker: Worker) -> bool:
        calls: deque[tuple[SampleRequest, Pending[SampleReport], Pending[Any]]] = deque()
        replay: Callable[[], Awaitable[None]] | None = None  # it waits until the worker's samples are in
        try:
            while not work.is_done:
                replay = replay or claim_replay(worker)
                while not replay and len(calls) < work.calls_in_flight:
                    if not (request := work.next_request(worker.number, is_busy=bool(calls))):
                        break
                    work.pool.assign(worker, request.group)
                    work.weights.deliver(worker)
                    work.ingest.curriculum.deliver(worker)
                    await work.prepare(worker, request)
                    calls.append((request, *worker.submit_pair(Actor.sample, request)))
                if calls:
                    await _receive(work, nodes, worker, *calls[0])
                    calls.popleft()
                elif replay:
                    await replay()
                    replay = None
                elif work.is_ending and auditor.owes_a_late_one(worker.number):  # while the others still play
                    await auditor.audit_late(worker)
                else:
                    await _wait_for_change(work)
            await auditor.audit_late(worker)
        except ActorDiedError as death:
            await work.on_actor_death(worker, death, calls[0][0] if calls else None)
        return work.is_done

    if not work.is_done:
        await work.pool.run_on_all(serve)


async def _receive(
    work: Work,
    nodes: NodeCheck,
    worker: Worker,
    request: SampleRequest,
    pending: Pending[SampleReport],
    pending_arrays: Pending[Any],
) -> None:
    report, arrays = await worker.get(pending), pending_arrays.ref
    if work.feed and not work.feed.by_reference:  # before they are recorded, or they could be lost with their node
        arrays = await worker.get(pending_arrays)
    if work.allows_replays:
        await nodes.admit(worker, request, report)
    await work.ingest.note_progress({worker.number: report})
    await work.on_report(worker.number, request, report, arrays)
    if report.leaked_bytes and not work.is_done:
        await worker.renew()
        raise ActorLeakedError(report.leaked_bytes)


async def _wait_for_change(work: Work) -> None:
    began = time.monotonic()
    waits_for_consumer = work.feed and (work.feed.full or work.feed.limits_lag)
    with contextlib.suppress(TimeoutError):  # the pool's size may have changed
        async with asyncio.timeout(RESIZE_SECONDS):
            await work.changed.wait()
    if waits_for_consumer:
        work.ingest.stats.seconds["consumer"] += time.monotonic() - began
