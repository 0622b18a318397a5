"""Plays a batch of single environments, a block at a time."""

from time import perf_counter

import numpy as np

from rollcast.actors.batches.interface import LARGEST_REWARD, with_bad_rewards_failed
from rollcast.actors.blocks.slot_jobs import SlotJobs
from rollcast.actors.blocks.stepwise_player import Outcomes, StepwisePlayer, joined_rows
from rollcast.actors.faults import is_own_fault
from rollcast.core.records import Array


class SingleEnvPlayer(StepwisePlayer):
    """The BlockPlayer for single environments with small observations. It keeps the observation after each step."""

    def _start_block(self, jobs: SlotJobs) -> None:
        super()._start_block(jobs)
        self._rewards, self._next_observations = list[float](), list[bytes]()
        self._ends: list[int] = []  # of each episode: its last row, its slot, `terminated` and `truncated`
        self._due = sorted(self._idle)  # the idle slots that may have a job
        self._all_slots = range(self._width)

    def _begin_episodes(self, deadline: float) -> None:
        due, self._due = self._due, []
        batch, idle, begun = self._batch, self._idle, {}
        for slot in due:
            waiting = self._waiting[slot] or self._fetch(slot)
            # A slow build waits for the next call, so that progress can be shown.
            build_waits = perf_counter() > deadline and not batch.is_built(slot) and len(idle) < self._width
            if build_waits or not waiting:
                self._runner.pad(slot)
                continue
            _, index, seed = job = waiting.pop()
            try:
                batch.reset(slot, seed, index)
            except Exception as error:
                self._fail(slot, error)
            else:
                begun[slot] = job
                idle.remove(slot)
        if begun:
            self._runner.begin(begun)

    def _step(self, row: int, actions: Array) -> None:
        batch, scorer, slots = self._batch, self._scorer, self._playing() if self._idle else self._all_slots
        rewards, ends = batch.step(slots, actions)
        if not abs(sum(rewards)) < LARGEST_REWARD:
            ends = with_bad_rewards_failed(rewards, ends)
        self._rewards += rewards
        self._next_observations.append(batch.observations.tobytes())
        if batch.has_infos:
            scorer.after_step(slots)
        if ends and self._runner.plays_chunks:
            self._requests |= self._runner.requests(end.slot for end in ends)
        for slot, terminated, truncated, error in ends:
            if error:
                self._fail_in_step([slot], error, is_own_fault(error, len(ends)))
                continue
            self._ends += row, slot, terminated, truncated
            self._idle.add(slot)
            self._due.append(slot)  # it begins before the policy's next call, or is padded then
            if batch.infos[slot] or scorer.success_flags or batch.reward_sums or scorer.reads_every_episode:
                scorer.end(slot, self._runner.episodes[slot], batch.infos[slot])

    def _outcomes(self, active: Array) -> Outcomes:
        rows, slots, *flags = np.fromiter(self._ends, np.int64, len(self._ends)).reshape(-1, 4).T
        terminated, truncated = np.zeros((2, *active.shape), bool)
        terminated[rows, slots], truncated[rows, slots] = flags
        rewards = np.fromiter(self._rewards, np.float64, active.size).reshape(active.shape)
        following = joined_rows(self._next_observations, self._batch.observations)
        return Outcomes(rewards, terminated, truncated, following[terminated | truncated], following)
