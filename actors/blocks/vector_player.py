"""Plays a vector environment with a batched policy, a block at a time."""

from collections.abc import Iterable

import numpy as np

from rollcast.actors.batches.vector_env import VectorEnvBatch
from rollcast.actors.blocks.slot_jobs import SlotJobs
from rollcast.actors.blocks.stepwise_player import JobTuple, Outcomes, StepwisePlayer
from rollcast.actors.watchdog import watchdog
from rollcast.core.records import Array


class VectorPlayer(StepwisePlayer):
    """The BlockPlayer for a vector environment.

    The environment starts its slots' episodes by itself. One that starts while its slot has no job is not recorded.
    """

    _batch: VectorEnvBatch

    def _start_block(self, jobs: SlotJobs) -> None:
        super()._start_block(jobs)
        self._finals, self._idle_action = [self._batch.observations[:0]], self._blank_actions[0]
        self._rewards = np.empty((self._most_steps, self._width))
        self._flags = np.zeros((2, self._most_steps, self._width), bool)  # `terminated` and `truncated`

    def _begin_episodes(self, deadline: float) -> None:
        batch = self._batch
        try:
            if starts := batch.load_first_observations():
                self._begin(starts)
            if len(self._idle) == self._width and (jobs := self._begin(range(self._width))):
                batch.reset_all(seed=min(jobs.values())[2])
                batch.load_first_observations()
        except Exception as error:
            batch.discard(0)
            for slot in self._playing():
                self._fail(slot, error)

    def _begin(self, slots: Iterable[int]) -> dict[int, JobTuple]:
        jobs = {}
        for slot in slots:
            if slot in self._idle and (waiting := self._waiting[slot] or self._fetch(slot)):
                jobs[slot] = waiting.pop()
                self._idle.remove(slot)
        self._runner.begin(jobs)
        return jobs

    def _step(self, row: int, actions: Array) -> None:
        batch, idle, actions = self._batch, self._idle, actions.copy()
        for slot in idle:
            actions[slot] = self._idle_action
        try:
            rewards, terminated, truncated, ended = batch.step_all(actions)
            self._rewards[row] = rewards
        except Exception as error:
            batch.discard(0)
            self._fail_in_step(self._playing(), error)
            return
        watchdog.beats += 1
        if batch.has_infos:
            self._scorer.after_step(self._playing())
        if not idle.isdisjoint(ended):
            ended = [slot for slot in ended if slot not in idle]
        if not ended:
            return
        self._flags[0, row], self._flags[1, row] = terminated, truncated
        self._finals.append(batch.observations.take(ended, 0))
        runner, scorer = self._runner, self._scorer
        if runner.plays_chunks:
            self._requests |= runner.requests(ended)
        if batch.has_infos or scorer.success_flags or scorer.reads_every_episode:
            for slot in ended:
                scorer.end(slot, runner.episodes[slot], batch.infos[slot])
        runner.end(ended)
        idle.update(ended)

    def _outcomes(self, active: Array) -> Outcomes:
        terminated, truncated = self._flags[:, : len(active)] & active
        return Outcomes(self._rewards[: len(active)], terminated, truncated, np.concatenate(self._finals))
