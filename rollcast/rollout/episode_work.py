"""Work that plays whole episodes. An episode that is lost or fails is handed out again."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rollcast.actors.actor import Actor
from rollcast.actors.messages import Budget, SampleReport, SampleRequest
from rollcast.data.groups import Group
from rollcast.data.records import UNLIMITED, Earlier, ErrorRow, Fault, Jobs, Rows, Span
from rollcast.errors import InputError, RunError
from rollcast.learner.feed import EpisodeFeed, FeedItem
from rollcast.rollout.dispatch import Work
from rollcast.rollout.ingest import Ingest
from rollcast.rollout.pool import ActorPool, WeightStore, Worker
from rollcast.rollout.scheduler import BLAME_WITH_TRACEBACK, BLAME_WITHOUT_TRACEBACK, Scheduler
from rollcast.runtime.supervisor import ActorDiedError

MOST_AHEAD = 2**17  # episodes played beyond the first unfinished one
FIRST_EPISODES = 10
log = logging.getLogger("rollcast")
MOST_LOSSES = 3  # of a copy, with no episode recorded between them
# Seconds of sampling for each call. Records must reach the disk within a second; a consumer wants them sooner.
INTERVAL, FEEDING_INTERVAL = 0.7, 0.25
REPORTS_PER_SECOND = 100  # that one recorder is asked to take, however many actors there are
ROUND_DEPTHS = (2, 121)  # jobs for each slot. The first round is short, so that results show soon
ENDLESS_STEPS, ENDLESS_SECONDS = 1000, 3


class Goal:
    """The goal of playing every episode of the spans."""

    met = False  # before the scheduler runs out of episodes
    has_horizon = False
    first_undecided = UNLIMITED  # episodes numbered below this belong to the run

    def finish(self, episodes: Iterable[int], lengths: Iterable[int]) -> None:
        pass

    def horizon(self, workers: int, width: int, has_free_slots: bool = False) -> int:
        return UNLIMITED

    def unfinished_before(self, horizon: int) -> int:
        return UNLIMITED


class StepGoal(Goal):
    """The shortest prefix of episodes that reaches a number of steps.

    Whether an episode belongs to it depends on all those before, so one that finishes early waits.
    """

    has_horizon = True

    def __init__(self, spans: list[Span], steps: int, step_limit: int | None, floor: int) -> None:
        """`floor` is the number after the highest that is recorded: gaps below it are filled in any case."""
        self._order = itertools.chain.from_iterable(range(span.episode, span.stop) for span in spans)
        self._next = next(self._order)  # the first unfinished episode
        self._steps, self._left, self._limit, self._floor = steps, steps, step_limit, floor
        self._counted = self._squares = 0  # the episodes before the first unfinished one, and their squared lengths
        self._ahead: dict[int, int] = {}
        self.finish((), ())

    def finish(self, episodes: Iterable[int], lengths: Iterable[int]) -> None:
        ahead, left, number, squares = self._ahead, self._left, self._next, self._squares
        ahead.update(zip(episodes, lengths, strict=True))
        self._counted += len(ahead)
        while (left > 0 or number < self._floor) and number in ahead:
            left -= (length := ahead.pop(number))
            squares += length * length
            number = next(self._order)
        self._left, self._next, self._counted = left, number, self._counted - len(ahead)
        self._squares = squares
        self.met = self._left <= 0 and self._next >= self._floor
        # Even if those before them run to the step limit, this many more are needed.
        needed = 0 if self._left <= 0 else -(-self._left // self._limit) if self._limit else 1
        self.first_undecided = max(self._next + needed, self._floor)

    def horizon(self, workers: int, width: int, has_free_slots: bool = False) -> int:
        """Episodes from this number on are not worth starting yet. An engine steps a slot whether it plays or not."""
        left = max(0, self._left)
        played = self._steps - self._left
        slots = workers * width
        if has_free_slots:
            wanted = max(1, left * self._counted // max(1, played)) + slots
        elif not played:
            wanted = max(self.first_undecided - self._next, len(self._ahead) + (workers if self._limit else slots))
        else:
            expected = left * self._counted / played
            spread = math.sqrt(max(0, self._squares * self._counted / played**2 - 1))  # as a share of the mean length
            wanted = math.ceil(expected + min(slots, spread * math.sqrt(expected)))
        return max(self._floor, self._next + min(wanted, MOST_AHEAD + slots))

    def unfinished_before(self, horizon: int) -> int:
        return max(1, horizon - self._next - len(self._ahead))


class EarlyFailureCheck:
    """Tells when nothing works, so that the run stops instead of recording errors for ever."""

    def __init__(self, spans: list[Span], any_finished: bool) -> None:
        firsts: dict[int, list[int]] = {}
        for span in spans:
            chosen = firsts.setdefault(span.group, [])
            chosen += range(span.episode, span.stop)[: FIRST_EPISODES - len(chosen)]
        self._not_failed = set().union(*firsts.values())
        self._any_finished = any_finished
        self._has_one_group = len(firsts) == 1
        self._errors_in_a_row = 0

    def add_success(self) -> None:
        self._any_finished, self._errors_in_a_row = True, 0

    def all_fail_with(self, episode: int, slots: int) -> bool:
        """True if the first episodes of every group have now failed, or if a lone group has only failed for long."""
        self._not_failed.discard(episode)
        self._errors_in_a_row += 1
        # Errors can come sooner than episodes end, so the bound grows with the slots.
        has_broken = self._has_one_group and self._errors_in_a_row > max(100, 4 * slots)
        return has_broken or not (self._not_failed or self._any_finished)


class InOrderCopies:
    """Makes sure that a worker's copy has played exactly the episodes before those that it is about to get."""

    def __init__(self, pool: ActorPool, ingest: Ingest) -> None:
        self._pool, self._ingest = pool, ingest
        self._ready: dict[int, tuple[int, int]] = {}  # by worker: its group, and the index that it began with
        self._losses = Counter[tuple[int, int]]()

    async def prepare(self, worker: Worker, jobs: Jobs) -> None:
        group = self._pool.specs[jobs.group].group
        index = int(jobs.indices.min())
        if not group.in_order or self._ready.get(worker.number, (None,))[0] == group.number:
            return
        self._ready[worker.number] = group.number, index
        if await worker.call(Actor.episodes_played) == index:
            return
        earlier = await self._ingest.earlier_episodes(group.number, index)
        if index and not (problem := _why_no_catching_up(group, earlier, index)):
            log.info(f"Replaying the first {index:,} episodes of {group.name or group.env}, to go on in order.")
        if (index and problem) or (problem := await worker.call(Actor.catch_up, earlier)):
            raise InputError(
                f"{group.name or group.env} is played in order, and its one copy cannot be brought back to where it "
                f"was after {index:,} episodes: {problem}. What was recorded is kept. For more, start a new run."
            )

    def lose(self, worker: int, cause: str) -> None:
        """The worker's copy is gone, or has played on beyond an episode that must start again."""
        if place := self._ready.pop(worker, None):
            self._losses[place] += 1
            if self._losses[place] >= MOST_LOSSES:
                raise RunError(f"The run was stopped, because playing in order keeps failing at one place. {cause}")


def _why_no_catching_up(group: Group, earlier: Earlier, index: int) -> str:
    if group.traits.policy_carries_state:
        return "the policy's state is lost too"
    if len(earlier) < index or not group.seeded:
        return "not all of their actions are stored"
    if isinstance(earlier[-1], ErrorRow):
        return f"episode {earlier[-1].episode} is an error, whose actions are not stored"
    return ""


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
        self._goal = goal
        self._scheduler = Scheduler(spans, widths, self._in_order)
        self._stats = ingest.stats
        self._copies = InOrderCopies(pool, ingest)
        self._first_weights = weights.latest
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
        self._has_free_slots = any(each.traits.is_vector_env or each.traits.is_jax_env for each in groups.values())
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
        horizon = self._goal.horizon(workers, self._widest, self._has_free_slots)
        jobs = scheduler.lease(worker, workers, horizon, most, self._goal.unfinished_before(horizon))
        if not scheduler.holds(worker):
            return None
        budget = call_budget(workers, feeding=feed is not None)
        return SampleRequest(self.number, scheduler.group_of(worker), jobs, budget, "episodes" if feed else "nothing")

    async def on_report(self, worker: int, request: SampleRequest, report: SampleReport, arrays: object) -> None:
        await self.ingest.refuse_misfits(worker, request.group, report.faults)
        if report.leaked_bytes:  # they may have lacked memory, and are handed out again with its other episodes
            report = replace(report, faults=[])
        lost = [fault for fault in report.faults if fault.transient or fault.lost_its_copy]
        if lost := lost if request.group in self._in_order else []:
            report = _before(report, lost[0].index)
        if report.rows:
            time_share = report.elapsed / request.budget.seconds
            rows = report.rows.select(self._scheduler.complete(worker, report.rows.table["episode"], time_share))
            self._goal.finish(rows.table["episode"].tolist(), rows.table["length"].tolist())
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
        blame = BLAME_WITH_TRACEBACK if death.has_traceback else BLAME_WITHOUT_TRACEBACK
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
