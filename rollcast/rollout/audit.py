"""Chooses the episodes that the audit plays again, and stops the run if one of them differs."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from rollcast.actors.actor import Actor
from rollcast.actors.audit import REPEATING_SECONDS
from rollcast.actors.camera import replay_lacks_policy_draws
from rollcast.data.entries import Audited
from rollcast.data.groups import Group
from rollcast.data.records import Array, ReplayJob, Rows
from rollcast.options.settings import Settings
from rollcast.recording.formats import Description
from rollcast.recording.ledger import Ledger
from rollcast.recording.recorder import Recorder
from rollcast.rollout.pool import ActorPool, WeightStore, Worker
from rollcast.rollout.progress import RunStats
from rollcast.rollout.recorder_client import Findings, RecorderClient
from rollcast.rollout.registry import GroupRegistry
from rollcast.runtime.supervisor import ActorDiedError

SHARE = 0.015  # of the workers' time. The rest of the promised 3% is for the others' wait at the end
CALL_SECONDS = 0.01
ONE_SLOT_FACTOR = 2  # an episode alone has no others to share a step's overhead with
MOST_LISTED, MOST_BEST = 100, 32
OVERRULED = "The run went on with --no-audit, although the audit had found a difference. {difference}"
POLICY_NOISE = "This run does not repeat: the policy gave different actions in two plain replays of episode {episode}."


class _Candidate(NamedTuple):
    """The latest episode of a worker's most used copy, in one group."""

    uses: int
    job: ReplayJob


class _Best(NamedTuple):
    """One of a worker's best episodes in a group."""

    outcome: tuple[int, float]  # its success and its return
    rows: Rows
    place: int


def why_no_audit(group: Group, settings: Settings) -> str:
    """Empty for a group whose episodes can be audited."""
    if settings.scoring.no_audit:
        return "--no-audit was given"
    return why_no_plain_replay(group)


def why_no_plain_replay(group: Group) -> str:
    if group.in_order:
        return "they are played in order, as in a plain loop"
    if not group.seeded:
        return "they have no seeds of their own"
    if group.traits.replay_problem or group.traits.caveat == "unrepeatable" or replay_lacks_policy_draws(group.traits):
        return "they cannot be replayed from their actions"
    return ""


class Auditor:
    """Audits one late episode always, and others whenever a group's episodes have doubled and there is time.

    An episode is audited by the worker that played it, and one at a time.
    """

    def __init__(
        self,
        pool: ActorPool,
        recorder: RecorderClient,
        registry: GroupRegistry,
        weights: WeightStore,
        findings: Findings,
        stats: RunStats,
        settings: Settings,
        description: Description,
    ) -> None:
        self._pool, self._recorder, self._registry, self._weights = pool, recorder, registry, weights
        self._findings, self._stats, self._settings = findings, stats, settings
        self._report = description.get("audit") or Audited(episodes=[], policy=False, difference=None, checked="")
        self._is_training, self._changed = False, description.get("changed", 0)
        self._uses: dict[tuple[int, int], Array] = {}  # by worker and group: the episodes of each slot
        self._candidates: dict[int, dict[int, _Candidate]] = {}  # by worker, then by group
        self._best: dict[tuple[int, int], list[_Best]] = defaultdict(list)  # by worker and group, the best first
        self._suspects: dict[int, list[ReplayJob]] = defaultdict(list)  # by worker
        self._played, self._played_when_audited = Counter[int](), Counter[int]()  # by group
        self._played_when_ended, self._first_workers = 0, dict[int, int]()  # the latter by group
        self._turn, self._seconds_spent, self._skipped = asyncio.Lock(), 0.0, ""
        self._last_cost: tuple[float, int] | None = None  # the seconds and the steps

    def note_training(self) -> None:
        """The run's own policy is a learner's from now on."""
        self._is_training = True

    def _why_not(self, number: int) -> str:
        spec = self._pool.specs[number]
        if spec.group.individual is None and (self._is_training or self._weights.have_changed):
            return "they are for training"
        if spec.group.individual is not None and spec.weights is None:
            return "their weights are no longer held"
        return why_no_audit(spec.group, self._settings)

    def note(self, rows: Rows) -> None:
        """These episodes have been recorded."""
        if not (rows.traces and len(rows)) or self._why_not(rows.group):
            return
        group = self._pool.specs[rows.group].group
        # Of a JAX environment, only the worker that probed it has compiled a replay, and that one reports first.
        if group.traits.is_jax_env and self._first_workers.setdefault(rows.group, rows.worker) != rows.worker:
            return
        table, width = rows.table, group.width
        uses = self._uses.setdefault((rows.worker, rows.group), np.zeros(width, int))
        uses += np.bincount(table["slot"], minlength=width)
        self._played[rows.group] += len(table)
        if group.traits.has_own_numbers:
            self._keep_best(rows)
        latest = np.zeros(width, np.int64)
        np.maximum.at(latest, table["slot"], table["episode"])
        table = table[table["episode"] == latest[table["slot"]]]
        row = table[np.lexsort((table["episode"], uses[table["slot"]]))[-1]]
        own = self._candidates.setdefault(rows.worker, {})
        if rows.group not in own or uses[row["slot"]] >= own[rows.group].uses:
            own[rows.group] = _Candidate(int(uses[row["slot"]]), rows.replay_job(row))

    def _keep_best(self, rows: Rows) -> None:
        best = self._best[rows.worker, rows.group]
        outcomes = rows.table[["success", "return"]]
        order = np.lexsort((outcomes["return"], outcomes["success"]))[-MOST_BEST:]
        if len(best) < MOST_BEST or outcomes[order[-1]].item() > best[-1].outcome:
            kept = rows.select(np.isin(np.arange(len(rows)), order))
            best += [_Best(each, kept, n) for n, each in enumerate(kept.table[["success", "return"]].tolist())]
            best[:] = sorted(best, key=lambda each: each.outcome, reverse=True)[:MOST_BEST]

    async def is_from_before_a_change(self, episode: int) -> bool:
        """Whether other code played it, so that a replay is expected to differ."""
        row = await self._recorder.read(Ledger.row, episode) if self._changed else None
        return bool(row and row["time"] < self._changed)

    async def suspect(self, episode: int, group: int) -> None:
        """The replay for a video has differed from this episode. It is audited whatever that costs."""
        if not self._why_not(group) and (job := await self._recorder.read(Ledger.replay_job, episode)):
            row = await self._recorder.read(Ledger.row, episode)
            worker = row["worker"] if row else 0
            is_up = worker < len(self._pool.workers) and self._pool.workers[worker].is_up
            self._suspects[worker if is_up else 0].append(job)

    def claim(self, worker: int) -> ReplayJob | None:
        """An episode that this worker can afford to audit now."""
        if self._turn.locked():
            return None
        if suspects := self._suspects[worker]:
            return suspects[0]  # it stays one until it has been audited
        own = self._candidates.get(worker, {})
        for group in sorted(own, key=self._played_when_audited.__getitem__):
            if self._played[group] >= 2 * self._played_when_audited[group] and not self._why_not(group):
                return self._take(worker, group) if self._can_afford(own[group].job) else None
        return None

    def _take(self, worker: int, group: int) -> ReplayJob:
        self._played_when_audited[group] = self._played[group]
        return self._candidates[worker].pop(group).job

    def _can_afford(self, job: ReplayJob) -> bool:
        """For the first audit, it counts the time that the run is expected to take, so that one can come early."""
        stats, group = self._stats, self._pool.specs[job.group].group
        seconds = sum(stats.seconds.values())
        steps = max(1, stats.worker_steps.total())
        if self._last_cost is None:  # a batched policy may take as long for one row as for all
            cost = (seconds + stats.seconds["policy"] * (group.width - 1)) / steps * len(job.trace.rewards)
            cost += stats.build_seconds / max(1, stats.builds) + CALL_SECONDS
            cost = cost * ONE_SLOT_FACTOR + (REPEATING_SECONDS if group.traits.has_own_numbers else 0)
        else:  # a shorter episode saves little where the build takes most of the time
            cost = self._last_cost[0] * max(1, len(job.trace.rewards) / self._last_cost[1])
        done = stats.episodes / stats.wanted_episodes if stats.wanted_episodes and not self._last_cost else 1
        reserved = 0 if self._played_when_ended else cost
        return self._seconds_spent + cost + reserved <= SHARE * seconds / max(done, 1e-3)

    def owes_a_late_one(self, worker: int) -> bool:
        return self._played.total() >= 2 * self._played_when_ended and bool(self._auditable(worker))

    def _auditable(self, worker: int) -> dict[int, _Candidate]:
        return {group: each for group, each in self._candidates.get(worker, {}).items() if not self._why_not(group)}

    async def audit_late(self, worker: Worker) -> None:
        """For a worker that has run out of episodes. It also waits for an audit that another has under way."""
        async with self._turn:
            if self.owes_a_late_one(worker.number):
                own = self._auditable(worker.number)
                self._played_when_ended = self._played.total()
                await self._audit(worker, self._take(worker.number, max(own, key=lambda group: own[group].uses)), None)
        while job := self.claim(worker.number):
            await self.audit(worker, job, None)

    async def audit(self, worker: Worker, job: ReplayJob, work: int | None) -> None:
        """`work` is the number of the work that the worker is sampling for."""
        async with self._turn:
            await self._audit(worker, job, work)

    async def _audit(self, worker: Worker, job: ReplayJob, work: int | None) -> None:
        spec, began = self._pool.specs[job.group], time.monotonic()
        self._suspects[worker.number] = [each for each in self._suspects[worker.number] if each is not job]
        self._pool.assign(worker, job.group)
        self._weights.deliver(worker)
        planned = max(spec.episodes or self._stats.wanted_episodes or 0, self._played[job.group])
        self._skipped = "the worker died in the replay"
        best = [each.rows.replay_job(each.rows.table[each.place]) for each in self._best[worker.number, job.group]]
        result = await worker.call(Actor.audit, job, best, planned, work)
        seconds, self._skipped = time.monotonic() - began, result.skipped
        self._seconds_spent, self._last_cost = self._seconds_spent + seconds, (seconds, len(job.trace.rewards))
        if result.skipped:
            return
        episodes = list(dict.fromkeys([*self._report["episodes"], job.episode]))[:MOST_LISTED]
        asked_policy = self._report["policy"] or result.asked_policy
        self._report = Audited(episodes=episodes, policy=asked_policy, difference=result.difference or None, checked="")
        if result.difference or work is not None:  # `finish` stores the late one
            await self._store()
        if result.difference:
            await self._findings.refuse(result.difference)
        if result.noise_in == "environment":
            await self._registry.mark_unrepeatable(spec.env_family, capture_live=False)  # the best may still replay
        elif result.noise_in == "policy":
            await self._findings.warn(POLICY_NOISE.format(episode=job.episode))

    async def finish(self) -> None:
        """Audits what is still owed: the suspects, and one episode if none has been audited."""
        is_owed = not (self._report["episodes"] or self._skipped)
        # A resumed run may have had nothing left to play.
        if is_owed and not self._stats.new_episodes and not await self._recorder.read(Ledger.latest_version):
            groups = [number for number in self._pool.specs if not self._why_not(number)]
            last = await self._recorder.read(Ledger.last_with_actions, groups)
            if last and not await self.is_from_before_a_change(last[0]):
                await self.suspect(*last)
        for worker in self._pool.workers:
            if self._suspects[worker.number] or (is_owed and self.owes_a_late_one(worker.number)):
                with contextlib.suppress(ActorDiedError):
                    await self.audit_late(worker)
        if self._report["difference"] and self._settings.scoring.no_audit:
            await self._findings.warn(OVERRULED.format(difference=self._report["difference"].partition("\n")[0]))
        await self._store()

    async def _store(self) -> None:
        await self._recorder.call(Recorder.note, {"audit": self._report | {"checked": self._sentence()}})

    def _sentence(self) -> str:
        if not (episodes := self._report["episodes"]):
            reasons = (self._skipped, *map(self._why_not, self._pool.specs), "none has been played")
            return f"No episode was audited: {next(filter(None, reasons))}."
        which = f"Episode {episodes[0]} was" if len(episodes) == 1 else f"{len(episodes)} episodes were"
        how = "with a new copy of the policy" if self._report["policy"] else "without the policy"
        outcome = "A difference was found" if self._report["difference"] else "No fault was found"
        return f"{which} played again in a new environment, {how}. {outcome}."
