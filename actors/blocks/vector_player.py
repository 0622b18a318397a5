"""Plays a vector environment with a batched policy, a block at a time."""

from collections.abc import Iterable
from time import perf_counter
from typing import Any

import numpy as np

from rollcast.actors.batches.vector_env import VectorEnvBatch
from rollcast.actors.blocks.interface import Failure, StepBlock
from rollcast.actors.blocks.slot_jobs import SlotJobs
from rollcast.actors.collectors.columns import Columns
from rollcast.actors.collectors.interface import PolicyOutput
from rollcast.actors.collectors.reports import EXTRA
from rollcast.actors.faults import blame_for
from rollcast.actors.policy_runner import PolicyRunner
from rollcast.actors.watchdog import watchdog
from rollcast.policies.weights import Weights

JOBS_AT_ONCE = 16


class VectorPlayer:
    """The BlockPlayer for a vector environment.

    The environment starts its slots' episodes by itself. One that starts while its slot has no job is not recorded.
    """

    def __init__(self, batch: VectorEnvBatch, runner: PolicyRunner, keeps_observations: bool) -> None:
        self._batch, self._runner, self._keeps_observations = batch, runner, keeps_observations
        self._columns = Columns(batch.group.width)
        self._idle = set(range(batch.group.width))  # the slots with no episode
        self._idle_action = batch.action_layout.blank(1)[0]

    def set_weights(self, weights: Weights) -> None:
        self._runner.set_weights(weights)

    def play(self, jobs: SlotJobs, most_steps: int, deadline: float) -> StepBlock:
        columns, runner, failure = self._columns, self._runner, None
        columns.clear()
        self._jobs, self._fetched = jobs, jobs.in_play.astype(int).tolist()
        self._waiting: list[list[tuple[int, int, int]]] = [[] for _ in self._fetched]
        self._finals, self._infos = [self._batch.observations[:0]], list[dict[str, Any]]()
        self._ends: list[Any] = []  # of each episode: its last row, its slot, `terminated` and `truncated`
        began, policy_seconds = perf_counter(), 0.0
        while True:
            is_acting = False
            try:
                if not self._begin_episodes():
                    break
                is_acting, asked = True, perf_counter()
                output = runner.act()
                is_acting, answered = False, perf_counter()
                self._step(output)
            except Exception as error:
                failure = self._fail(error, is_acting)
                break
            policy_seconds += answered - asked
            if columns.row in (columns.rows, most_steps) or answered >= deadline:
                break
        seconds = {"policy": policy_seconds, "environment": perf_counter() - began - policy_seconds}
        return self._block(failure, seconds)

    def _begin_episodes(self) -> bool:
        """Says whether any slot has an episode."""
        batch, width = self._batch, len(self._waiting)
        if starts := batch.load_first_observations():
            self._begin(starts)
        if len(self._idle) == width and (jobs := self._begin(range(width))):
            batch.reset_all(seed=min(jobs.values())[2])
            batch.load_first_observations()
        return len(self._idle) < width

    def _begin(self, slots: Iterable[int]) -> dict[int, tuple[int, int, int]]:
        jobs = {}
        for slot in slots:
            if waiting := self._waiting[slot] or self._fetch(slot):
                jobs[slot] = waiting.pop()
                self._idle.remove(slot)
        if jobs:
            self._runner.begin(jobs)
        return jobs

    def _fetch(self, slot: int) -> list[tuple[int, int, int]]:
        """The slot's next few jobs as tuples, the last first."""
        self._waiting[slot] = self._jobs.of_slot(slot, self._fetched[slot], JOBS_AT_ONCE)[::-1].tolist()
        self._fetched[slot] += len(self._waiting[slot])
        return self._waiting[slot]

    def _step(self, output: PolicyOutput) -> None:
        batch, columns, idle, actions = self._batch, self._columns, self._idle, output.actions.copy()
        for slot in idle:
            actions[slot] = self._idle_action
        columns.write("actions", actions)
        columns.write("active", self._runner.active)
        if self._keeps_observations:
            columns.write("observations", batch.observation_layout.boxed(batch.observations))
            for name, values in output.extras.items():
                columns.write(EXTRA + name, values)
        rewards, terminated, truncated, ended = batch.step_all(actions)
        watchdog.beats += 1
        columns.write("rewards", rewards)
        if not idle.isdisjoint(ended):
            ended = [slot for slot in ended if slot not in idle]
        if ended:
            infos = [batch.infos[slot] for slot in ended]
            self._finals.append(batch.observations.take(ended, 0))
            self._infos += infos
            idle.update(ended)
            for slot in ended:
                self._ends += columns.row, slot, terminated[slot], truncated[slot]
                self._runner.pad(slot)
        columns.row += 1  # only now, so that a step which fails leaves nothing in the block

    def _fail(self, error: Exception, in_policy: bool) -> Failure:
        playing = np.flatnonzero(self._runner.active).tolist()
        if in_policy:
            return Failure(*blame_for(error, playing))
        self._batch.discard(0)
        return Failure(error, playing)

    def _block(self, failure: Failure | None, seconds: dict[str, float]) -> StepBlock:
        written, in_play = self._columns.written(), self._runner.active.copy()
        active = written.pop("active", np.zeros((0, len(in_play)), bool))
        terminated, truncated = np.zeros((2, *active.shape), bool)
        rows, slots, *flags = np.array(self._ends, np.int64).reshape(-1, 4).T
        terminated[rows, slots], truncated[rows, slots] = flags
        for slot in np.flatnonzero(in_play).tolist() if failure else ():
            self._idle.add(slot)
            self._runner.pad(slot)
        return StepBlock(
            written,
            active,
            terminated,
            truncated,
            np.concatenate(self._finals),
            self._infos if any(self._infos) else (),
            in_play,
            failure=failure,
            seconds=seconds,
        )
