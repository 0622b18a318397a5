"""Work that plays whole episodes. An episode that is lost or fails is handed out again."""

import itertools
import logging
from dataclasses import replace
from typing import Any

from rollcast.actors.messages import Budget, SampleReport, SampleRequest
from rollcast.core.errors import RunError
from rollcast.core.jobs import UNLIMITED, Span
from rollcast.core.records import ErrorRow, Fault, Rows
from rollcast.learner.feed import EpisodeFeed
from rollcast.learner.feed_item import FeedItem
from rollcast.rollout.dispatch import Work
from rollcast.rollout.early_failures import EarlyFailureCheck
from rollcast.rollout.goals import Goal
from rollcast.rollout.in_order import InOrderCopies
from rollcast.rollout.ingest import Ingest
from rollcast.rollout.pool import ActorPool, Worker
from rollcast.rollout.scheduler import BLAME_WITH_TRACEBACK, BLAME_WITHOUT_TRACEBACK, Scheduler
from rollcast.rollout.weights import WeightStore
from rollcast.runtime.supervisor import ActorDiedError

log = logging.getLogger("rollcast")
# Seconds of sampling for each call. Records must reach the disk within a second; a consumer wants them sooner.
INTERVAL, FEEDING_INTERVAL = 0.7, 0.25
REPORTS_PER_SECOND = 100  # that one recorder is asked to take, however many actors there are
ROUND_DEPTHS = (2, 121)  # jobs for each slot. The first round is short, so that results show soon
ENDLESS_STEPS, ENDLESS_SECONDS = 1000, 3


def call_budget(workers: int, feeding: bool) -> Budget:
    """Large reports cost less for each image, but those of all the actors must fit in the caller's object store."""
    seconds = max(FEEDING_INTERVAL if feeding else INTERVAL, workers / REPORTS_PER_SECOND)
    return Budget(seconds, most_bytes=max(2**22, min(2**26, 2**27 // workers)))


def _before(report: SampleReport, index: int) -> SampleReport:
    rows = report.rows and report.rows.select(report.rows.table["index"] < index)
    return replace(report, rows=rows or None, faults=[fault for fault in report.faults if fault.index < index])


class EpisodeWork(Work):
    """Plays the spans' episodes until the goal is met. The scheduler says who plays which."""

    def __init__(
        self,
        pool: ActorPool,
        ingest: Ingest,
        weights: WeightStore,
        feed: EpisodeFeed | None,
        spans: list[Span],
        goal: Goal,
    ) -> None:
        super().__init__(pool, ingest, weights, feed)
        groups = {span.group: pool.specs[span.group].group for span in spans}
        widths = {number: group.width for number, group in groups.items()}
        self._in_order = {number for number, group in groups.items() if group.in_order}
        self._goal, self._scheduler, self._stats = goal, Scheduler(spans, widths, self._in_order), ingest.stats
        self._copies, self._first_weights = InOrderCopies(pool, ingest), weights.latest
        self.allows_replays = not self._in_order  # a replay would take the one copy's place
        self._failures = EarlyFailureCheck(spans, any_finished=self._stats.episodes > 0)
        self._widest = max(widths.values(), default=1)
        # Finished, but not yet known to belong to a run by steps. The goal's horizon bounds both lists.
        self._undecided_rows: list[tuple[Rows, Any]] = []
        self._undecided_errors: list[ErrorRow] = []
        self._reports_being_recorded = self._finished_episodes = 0
        self._may_be_endless = not all(group.traits.step_limit for group in groups.values())
        # An engine passes over the episodes that start while their slot has no job. So that timing does not decide
        # which those are, a lone worker gets more jobs only when it has none, and as many as a fast one would.
        self._plays_in_rounds = pool.size == 1 and any(group.traits.is_vector_env for group in groups.values())
        self._depths = itertools.chain(ROUND_DEPTHS, itertools.repeat(UNLIMITED))
        # A second call keeps an actor busy while its last report is recorded. In one process it would only compete.
        self.calls_in_flight = 1 if pool.backend.is_in_process or self._in_order else 2

    @property
    def is_done(self) -> bool:
        return (self._goal.met or not self._scheduler.unfinished) and not self._reports_being_recorded

    @property
    def is_ending(self) -> bool:
        return self._goal.met or not self._scheduler.has_waiting

    async def prepare(self, worker: Worker, request: SampleRequest) -> None:
        if request.jobs and self._in_order:
            await self._copies.prepare(worker, request.jobs)

    def next_request(self, worker: int, is_busy: bool) -> SampleRequest | None:
        workers, scheduler, feed = self.pool.size, self._scheduler, self.feed
        if self._goal.met or (feed and feed.full) or (is_busy and scheduler.is_alone(worker)):
            return None
        most = feed.allowance - self._finished_episodes - scheduler.held if feed else UNLIMITED
        if self._plays_in_rounds and scheduler.holds(worker):
            most = 0
        elif self._plays_in_rounds:
            scheduler.set_depth(worker, next(self._depths))
        jobs = scheduler.lease(worker, workers, self._goal.horizon(workers * self._widest), most)
        if not scheduler.holds(worker):
            return None
        budget = call_budget(workers, feeding=feed is not None)
        return SampleRequest(self.number, scheduler.group_of(worker), jobs, budget, "episodes" if feed else "nothing")

    async def on_report(self, worker: int, request: SampleRequest, report: SampleReport, arrays: Any) -> None:
        await self.ingest.refuse_misfits(worker, request.group, report.faults)
        if report.leaked_bytes:  # they may have lacked memory, and are handed out again with its other episodes
            report = replace(report, faults=[])
        lost = [fault for fault in report.faults if fault.transient or fault.lost_its_copy]
        if lost := lost if request.group in self._in_order else []:
            report = _before(report, lost[0].index)
        if report.rows:
            time_share = report.elapsed / request.budget.seconds
            rows = report.rows.select(self._scheduler.complete(worker, report.rows.table["episode"], time_share))
            self._goal.finish(rows.table["episode"], rows.table["length"])
            self._undecided_rows.append((rows, arrays))
            self._finished_episodes += len(rows)
            self.weights.add_statistics(report.moments)
            self.weights.first_played = self.weights.first_played or self._first_weights
            self._failures.add_success()
        failed = self._scheduler.fail(worker, report.faults)
        if report.faults or self._goal.has_horizon:
            self.changed.notify()
        await self._record(worker, request.group, failed)
        if lost:
            self._copies.lose(worker, lost[0].text)
            self._scheduler.lose(worker, 0)
            self.changed.notify()
        self._warn_if_endless(report)

    async def on_actor_death(self, worker: Worker, death: ActorDiedError, request: SampleRequest | None) -> None:
        scheduler, worker.deaths_in_a_row = self._scheduler, 0  # the scheduler limits how often an episode may kill
        self._copies.lose(worker.number, str(death))
        if not scheduler.is_alone(worker.number):
            log.warning(
                f"Worker {worker.number} {death.in_brief}. It is replaced, and its episodes are handed out again."
            )
        blame = BLAME_WITH_TRACEBACK if death.crash_log else BLAME_WITHOUT_TRACEBACK
        if request is None or death.crash_log is None:  # it died in a replay, or with its node
            blame = 0
        group = scheduler.group_of(worker.number)
        failed = [Fault(each, scheduler.index_of(each), str(death)) for each in scheduler.lose(worker.number, blame)]
        self.changed.notify()
        await self._record(worker.number, group, failed)

    async def _record(self, worker: int, group: int, failed: list[Fault]) -> None:
        """Records all that is known to belong to the run, and only then gives it to the consumer."""
        self._goal.finish([fault.episode for fault in failed], [0] * len(failed))
        first_undecided, decided = self._goal.first_undecided, []
        errors = self._undecided_errors + [self.ingest.error_row(worker, group, fault) for fault in failed]
        self._undecided_errors = [error for error in errors if error.episode >= first_undecided]
        errors = [error for error in errors if error.episode < first_undecided]
        undecided, self._undecided_rows = self._undecided_rows, []
        for rows, arrays in undecided:
            belongs = rows.table["episode"] < first_undecided
            if belongs.any():
                decided.append((rows.select(belongs), arrays))
            if not belongs.all():
                self._undecided_rows.append((rows.select(~belongs), arrays))
        self._reports_being_recorded += 1
        for rows, arrays in decided:
            await self.ingest.record(rows)
            if self.feed:
                episodes = set(rows.table["episode"].tolist())
                self.feed.put(FeedItem([arrays], episodes, self.weights.normaliser_for_consumer()))
        await self.ingest.record_errors(errors)
        for error in errors:
            if self._failures.all_fail_with(error.episode, slots=self.pool.size * self._widest):
                raise RunError(f"The run was stopped, because every episode fails. {error.error}")
        self._reports_being_recorded -= 1

    def _warn_if_endless(self, report: SampleReport) -> None:
        stats = self._stats
        is_long = report.longest > max(ENDLESS_STEPS, 10 * stats.longest) and stats.elapsed > ENDLESS_SECONDS
        if self._may_be_endless and is_long:
            self._may_be_endless, stats.seems_endless = False, True
            log.warning(
                f"An episode has run for {report.longest:,} steps, and the environment has no step limit that "
                "Rollcast can see. If it may never end, stop the run, and set --max-steps."
            )
