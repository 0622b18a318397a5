"""The base of the block players that call the policy and the environments once for each batch step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from time import perf_counter
from typing import NamedTuple

import numpy as np

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.blocks.interface import Failure, StepBlock
from rollcast.actors.blocks.slot_jobs import SlotJobs
from rollcast.actors.collectors.columns import Columns, rows_that_fit
from rollcast.actors.collectors.reports import EXTRA
from rollcast.actors.faults import blame_for
from rollcast.actors.policy_runner import PolicyRunner
from rollcast.actors.scoring import EpisodeScorer
from rollcast.core.layout import LARGE_ROW_BYTES
from rollcast.core.records import Array, Requests
from rollcast.policies.interface import RowError
from rollcast.policies.weights import Weights

JOBS_AT_ONCE = 32
JobTuple = tuple[int, int, int]  # with the fields of a Job


class Outcomes(NamedTuple):
    """What the environments gave in a block, as StepBlock has it."""

    rewards: Array
    terminated: Array
    truncated: Array
    finals: Array
    next_observations: Array | None = None


class StepwisePlayer(ABC):
    """A BlockPlayer that fills a block one batch step at a time. A block ends early when an episode fails."""

    def __init__(self, batch: EnvBatch, runner: PolicyRunner, scorer: EpisodeScorer, keeps_observations: bool) -> None:
        self._batch, self._runner, self._scorer = batch, runner, scorer
        self._keeps_observations, self._width = keeps_observations, batch.group.width
        self._kept = Columns(self._width)  # the observations that were acted on, and the policy's extras
        self._blank_actions = batch.action_layout.blank(self._width)
        step_bytes = self._blank_actions.nbytes + self._width * min(batch.observation_layout.row_bytes, LARGE_ROW_BYTES)
        self._most_steps = rows_that_fit(step_bytes)
        self._idle = set(range(self._width))  # the slots with no episode

    @abstractmethod
    def _begin_episodes(self, deadline: float) -> None:
        """Begins the next job of each slot that can."""

    @abstractmethod
    def _step(self, row: int, actions: Array) -> None:
        """Steps the slots that are not idle, and notes the episodes that ended or failed."""

    @abstractmethod
    def _outcomes(self, active: Array) -> Outcomes:
        """Called at the block's end. `active` says which of its places hold a step of an episode."""

    def set_weights(self, weights: Weights) -> None:
        self._runner.set_weights(weights)

    def drop_all(self) -> None:
        for slot in range(self._width):
            self._free(slot)

    def play(self, jobs: SlotJobs, most_steps: int, deadline: float) -> StepBlock:
        self._start_block(jobs)
        runner, idle, failures, times = self._runner, self._idle, self._failures, self._times
        began = now = perf_counter()
        reset_seconds = policy_seconds = 0.0
        for row in range(min(most_steps, self._most_steps)):
            if idle:
                self._begin_episodes(deadline)
            asked = perf_counter()
            reset_seconds += asked - now
            if failures or len(idle) == self._width:
                break
            try:
                actions = runner.choose_actions()
            except Exception as error:
                self._fail_for_policy(error)
                break
            policy_seconds += perf_counter() - asked
            self._actions.append(actions.tobytes())
            self._active.append(runner.active.tobytes())
            if self._keeps_observations:
                self._keep_observations(row)
            self._step(row, actions)
            times.append(now := perf_counter())
            if failures or now >= deadline or row + 1 == self._kept.rows:
                break
        environment_seconds = perf_counter() - began - reset_seconds - policy_seconds
        return self._block({"reset": reset_seconds, "policy": policy_seconds, "environment": environment_seconds})

    def _keep_observations(self, row: int) -> None:
        self._kept.row = row
        self._kept.write("observations", self._batch.observation_layout.boxed(self._batch.observations))
        for name, values in self._runner.extras.items():
            self._kept.write(EXTRA + name, values)
        self._kept.row = row + 1

    def _start_block(self, jobs: SlotJobs) -> None:
        """Sets up the state that lasts for one block."""
        self._kept.clear()
        # Appending bytes is quicker than writing a row of an array.
        self._actions, self._active = list[bytes](), list[bytes]()
        self._jobs, self._fetched = jobs, jobs.in_play.astype(int).tolist()
        self._waiting: list[list[JobTuple]] = [[] for _ in range(self._width)]  # each slot's next jobs, the last first
        self._times: list[float] = []
        self._failures: list[Failure] = []
        self._requests: dict[int, Requests] = {}

    def _fetch(self, slot: int) -> list[JobTuple]:
        """Refills the slot's waiting jobs, and gives them."""
        self._waiting[slot] = self._jobs.of_slot(slot, self._fetched[slot], JOBS_AT_ONCE)[::-1].tolist()
        self._fetched[slot] += len(self._waiting[slot])
        return self._waiting[slot]

    def _free(self, slot: int) -> None:
        self._idle.add(slot)
        self._scorer.drop(slot)
        self._runner.pad(slot)

    def _fail(self, slot: int, error: BaseException, certain: bool = True) -> None:
        self._failures.append(Failure(slot, error, certain))
        self._free(slot)

    def _fail_in_step(self, slots: Iterable[int], error: BaseException, certain: bool = True) -> None:
        for slot in slots:
            self._fail(slot, error, certain)
        self._active[-1] = self._runner.active.tobytes()  # the step that failed is no part of their episodes

    def _playing(self) -> list[int]:
        return [slot for slot in range(self._width) if slot not in self._idle]

    def _fail_for_policy(self, error: Exception) -> None:
        """The policy's state is in doubt for every slot, unless it names the one to blame."""
        slots = [error.row] if isinstance(error, RowError) else self._playing()
        cause, to_blame = blame_for(error, slots)
        for slot in slots:
            self._fail(slot, cause, certain=slot in to_blame)

    def _block(self, seconds: dict[str, float]) -> StepBlock:
        active = joined_rows(self._active, np.asarray(self._runner.active))
        outcomes = self._outcomes(active)
        actions = joined_rows(self._actions, self._blank_actions)
        return StepBlock(
            {"actions": actions, "rewards": outcomes.rewards} | self._kept.written(),
            active,
            outcomes.terminated,
            outcomes.truncated,
            np.array(self._times),
            outcomes.finals,
            np.array([slot not in self._idle for slot in range(self._width)]),
            outcomes.next_observations,
            requests=self._requests,
            failures=self._failures,
            seconds=seconds,
        )


def joined_rows(rows: list[bytes], example: Array) -> Array:
    """A (time, slot, ...) array, from the bytes of arrays like the example."""
    return np.frombuffer(bytearray().join(rows), example.dtype).reshape(len(rows), *example.shape)
