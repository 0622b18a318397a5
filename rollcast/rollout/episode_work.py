"""Carries out one request for episodes: orders go to the actors, and their reports to the recorder."""

import itertools
import logging
import time
from collections import deque
from typing import Any

from rollcast.actors.messages import SampleReport, SampleRequest
from rollcast.core.errors import InputError, RunError
from rollcast.core.jobs import Span
from rollcast.core.records import ErrorRow, Fault, Rows
from rollcast.learner.feed_item import FeedItem
from rollcast.recording.recorder import VideoRequest
from rollcast.rollout.crew import Crew
from rollcast.rollout.feed import EpisodeFeed
from rollcast.rollout.goals import EarlyFailureCheck, Goal, StepGoal
from rollcast.rollout.pool import ActorDiedError, Worker
from rollcast.rollout.scheduler import SUSPECT, UNLIMITED, Scheduler
from rollcast.rollout.tasks import Signal
from rollcast.runtime.backend import LostError, Ref

log = logging.getLogger("rollcast")
# Seconds of play for each call. Records must reach the disk within a second; a consumer wants them sooner.
INTERVAL, FEEDING_INTERVAL = 0.7, 0.25
REPORTS_PER_SECOND = 100  # that one recorder is asked to take, however many actors there are
TRACEBACKS_SHOWN = 3
ENDLESS_STEPS, ENDLESS_SECONDS = 1000, 3
REQUEST_NUMBERS = itertools.count()


def flush_interval(workers: int, feeding: bool) -> float:
    """An actor reports sooner when it runs out of jobs, or holds many bytes."""
    return max(FEEDING_INTERVAL if feeding else INTERVAL, workers / REPORTS_PER_SECOND)


def report_bytes(workers: int) -> int:
    """Large reports cost less for each picture, but all the actors' must fit in the caller's object store."""
    return max(2**22, min(2**26, 2**27 // workers))


class EpisodeWork:
    def __init__(self, crew: Crew, spans: list[Span], goal: Goal, feed: EpisodeFeed | None) -> None:
        self._crew, self._goal, self._feed = crew, goal, feed
        self._number = next(REQUEST_NUMBERS)
        widths = {span.group: crew.groups[span.group].width for span in spans}
        self._widest = max(widths.values(), default=1)
        self._scheduler, self._canaries = Scheduler(spans, widths), EarlyFailureCheck(spans)
        self._canaries.any_finished = crew.stats.episodes > 0
        self._changed = feed.changed if feed else Signal()
        # Finished, but not yet known to belong to a run by steps. The goal's horizon bounds both.
        self._early: list[tuple[Rows, Any]] = []
        self._early_errors: list[ErrorRow] = []
        self._recording = self._finished = self._errors_in_a_row = 0
        self._one_group = len(widths) == 1
        # A second call keeps an actor busy while its last report is recorded. In one process it would only compete.
        self._in_flight = 1 if crew.settings.actors.workers == 0 else 2
        self._has_no_step_limit = not all(crew.groups[group].step_limit for group in widths)
        self._warned = False

    @property
    def _done(self) -> bool:
        return (self._goal.met or not self._scheduler.unfinished) and not self._recording

    async def carry_out(self) -> None:
        if not self._done:
            await self._crew.pool.run_on_all(self._serve)
        self._crew.stats.seems_endless = False

    async def _serve(self, worker: Worker) -> bool:
        """Keep one actor busy until the request is done (True) or the actor dies (False)."""
        try:
            await self._drive(worker)
        except LostError:
            await self.on_actor_death(worker, await worker.replace())
        except ActorDiedError as death:  # while it replayed for a video, which no episode in play is to blame for
            await self.on_actor_death(worker, death, innocent=True)
        return self._done

    async def _drive(self, worker: Worker) -> None:
        calls: deque[list[Ref]] = deque()
        video_request: VideoRequest | None = None
        while not self._done:
            video_request = video_request or self._crew.filming.claim()
            while (
                not video_request and len(calls) < self._in_flight and (order := self._next_order(worker, bool(calls)))
            ):
                calls.append(worker.handle.call("play", order, returns=2))
            if calls:
                await self._collect(worker, *calls.popleft())
            elif video_request:
                await self._crew.filming.film_claimed(worker, video_request, self._number)
                video_request = None
            else:
                began, stalled = time.monotonic(), self._feed and self._feed.full
                await self._changed.wait()
                if stalled:
                    self._crew.stats.seconds["consumer"] += time.monotonic() - began

    def _next_order(self, worker: Worker, busy: bool) -> SampleRequest | None:
        pool, scheduler = self._crew.pool, self._scheduler
        if self._goal.met or (self._feed and self._feed.full) or (busy and scheduler.is_alone(worker.number)):
            return None
        room = self._feed.allowance - self._finished - scheduler.held if self._feed else UNLIMITED
        jobs = scheduler.lease(worker.number, pool.size, self._goal.horizon(pool.size * self._widest), room)
        if jobs:
            pool.brief(worker, jobs.group)
        elif not scheduler.holds(worker.number):
            return None
        self._crew.publisher.deliver(worker)
        feeding = self._feed is not None
        return SampleRequest(self._number, jobs, flush_interval(pool.size, feeding), report_bytes(pool.size), feeding)

    async def _collect(self, worker: Worker, report_ref: Ref, arrays_ref: Ref) -> None:
        report: SampleReport = await worker.handle.get(report_ref)
        arrays = await self._feed.secure(worker.handle, arrays_ref) if self._feed and report.rows else None
        await self._crew.update(worker.number, report)
        self._stop_if_policy_misfits(report.faults)
        if report.rows:
            rows = report.rows.select(self._scheduler.complete(worker.number, report.rows.table["episode"]))
            if isinstance(self._goal, StepGoal):
                self._goal.finish(rows.table["episode"].tolist(), rows.table["length"].tolist())
            self._early.append((rows, arrays))
            self._finished += len(rows)
            self._crew.publisher.gather(report.moments)
            self._canaries.any_finished, self._errors_in_a_row = True, 0
        failed = [fault for fault in report.faults if self._scheduler.fail(worker.number, fault)]
        if report.faults or isinstance(self._goal, StepGoal):
            self._changed.notify()
        await self._record(worker, failed)
        self._warn_if_endless(report)

    async def on_actor_death(self, worker: Worker, death: ActorDiedError, innocent: bool = False) -> None:
        blame = 0 if innocent or death.crash_log is None else SUSPECT if death.crash_log else 1
        if not self._scheduler.is_alone(worker.number):
            log.warning(f"Worker {worker.number} died. It is replaced, and its episodes are handed out again.")
        failed = self._scheduler.lose(worker.number, blame)
        self._changed.notify()
        await self._record(worker, [Fault(episode, str(death)) for episode in failed])

    async def _record(self, worker: Worker, failed: list[Fault]) -> None:
        """Record all that is known to belong to the run, and only then give it to the consumer."""
        crew = self._crew
        new_errors = [self._error_row(worker, fault) for fault in failed]
        self._goal.finish([error.episode for error in new_errors], [0] * len(new_errors))
        certain, errors = self._goal.certain, self._early_errors + new_errors
        self._early_errors = [error for error in errors if error.episode >= certain]
        errors = [error for error in errors if error.episode < certain]
        ready, early, self._early = [], self._early, []
        for rows, arrays in early:
            belongs = rows.table["episode"] < certain
            ready += [(rows.select(belongs), arrays)] if belongs.any() else []
            self._early += [] if belongs.all() else [(rows.select(~belongs), arrays)]
        self._recording += 1
        for rows, arrays in ready:
            await crew.record(rows)
            if self._feed:
                self._feed.put(FeedItem([arrays], set(rows.table["episode"].tolist()), crew.publisher.for_consumer()))
        if errors:
            await crew.recorder.ask("record_errors", errors)
            self._tell_errors(errors)
        self._recording -= 1

    def _error_row(self, worker: Worker, fault: Fault) -> ErrorRow:
        job = self._scheduler.job(fault.episode)
        return self._crew.error_row(worker.number, fault, job.group, int(job.indices[0]))

    def _tell_errors(self, errors: list[ErrorRow]) -> None:
        stats = self._crew.stats
        for error in errors:
            stats.errors += 1
            self._errors_in_a_row += 1
            # Errors can come sooner than episodes end, so the bound grows with the slots. A broken case stops none.
            broken = self._one_group and self._errors_in_a_row > max(100, 4 * self._crew.pool.size * self._widest)
            if self._canaries.all_fail_with(error.episode) or broken:
                raise RunError(f"The run was stopped, because every episode fails. {error.error}")
            if (self._canaries.any_finished and stats.errors <= TRACEBACKS_SHOWN) or stats.errors == 1:
                log.warning(error.error)

    def _warn_if_endless(self, report: SampleReport) -> None:
        stats = self._crew.stats
        is_long = report.longest > max(ENDLESS_STEPS, 10 * stats.longest) and stats.elapsed > ENDLESS_SECONDS
        if self._has_no_step_limit and is_long and not self._warned:
            self._warned = stats.seems_endless = True
            log.warning(
                f"An episode has run for {report.longest:,} steps, and the environment has no step limit that "
                "Rollcast can see. If it may never end, stop the run, and set --max-steps."
            )

    def _stop_if_policy_misfits(self, faults: list[Fault]) -> None:
        for fault in faults:
            if fault.fatal and not self._crew.stats.new_episodes:
                raise InputError(fault.text)
            if fault.fatal:
                raise RunError(f"The run was stopped in episode {fault.episode}. {fault.text}")
