"""Players: each plays many batch steps at a time, and gives them as one block of arrays."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from math import hypot
from time import perf_counter
from typing import Protocol

import numpy as np

from rollcast.actors.actions import ActionSource
from rollcast.actors.hooks import Hook, InterimFingerprints
from rollcast.actors.scoring import EpisodeScorer
from rollcast.actors.slot_jobs import SlotJobs
from rollcast.data.arrays import stacked
from rollcast.data.layout import MisfitError, NotFiniteError, is_misfit
from rollcast.data.records import Array, Fault, Job, Requests
from rollcast.envs.batch import LARGEST_REWARD, EnvBatch, EpisodeEnd, with_bad_rewards_failed
from rollcast.envs.external.process import InterpreterDiedError
from rollcast.errors import InputError, explain
from rollcast.policies.interface import PolicyGoneError, RowError, ServerSilentError, StateLostError
from rollcast.policies.weights import Weights
from rollcast.runtime.watchdog import watchdog
from rollcast.standalone.errors import SwitchError

EXTRA = "extra:"  # keeps the policy's columns apart from the rest
BLOCK_BYTES, FEWEST_ROWS, MOST_ROWS = 2**24, 16, 2048
SMALL_BATCH_BYTES = 2**13
ACTIVITIES = ("environment", "reset", "policy", "cameras")


def fault_of(episode: int, index: int, error: BaseException, step: int, certain: bool = True) -> Fault:
    return Fault(
        episode,
        index,
        explain(error),
        step,
        certain,
        bad_input=isinstance(error, InputError) and not isinstance(error, NotFiniteError),
        transient=isinstance(error, StateLostError),
        blameless=isinstance(error, ServerSilentError),
        lost_its_copy=isinstance(error, InterpreterDiedError),
        fatal=is_misfit(error) or isinstance(error, SwitchError),
    )


def blame_for(error: Exception, slots: Collection[int]) -> tuple[BaseException, Collection[int]]:
    """Gives the cause of a policy's error, and which of the slots that it interrupted are surely to blame."""
    cause = (error.__cause__ or error) if isinstance(error, RowError) else error
    if isinstance(cause, StateLostError):
        return cause, ()
    if isinstance(error, RowError):
        return cause, [error.row]
    if len(slots) == 1:
        return cause, slots
    return cause, error.rows if isinstance(error, MisfitError) else ()


def is_own_fault(error: BaseException, episodes_ended: int) -> bool:
    """Whether an error in a step is surely its episode's. An interpreter that dies ends all the episodes in it."""
    return not isinstance(error, InterpreterDiedError) or episodes_ended == 1


@dataclass(frozen=True)
class Failure:
    """An error that ended a slot's episode, or kept it from beginning."""

    slot: int
    error: BaseException
    certain: bool = True  # False when a neighbour in the batch may be to blame
    in_policy: bool = False


@dataclass(frozen=True)
class StepBlock:
    """T batch steps of B slots. The k-th episode that ends in a slot is that of the slot's k-th job."""

    # Each is (T, B, ...): `actions` and `rewards`, and if observations are kept, boxed `observations` and the extras.
    columns: dict[str, Array]
    active: Array  # (T, B): the places that hold a step of an episode. A slot that is idle or waits has none
    terminated: Array
    truncated: Array
    times: Array  # (T,): when each step was over, by `time.perf_counter`
    finals: Array  # one for each episode that ended, in order of time and then of slot
    in_play: Array  # (B,): the slots that have an episode afterwards
    seconds: Mapping[str, float]  # by activity
    next_observations: Array | None = None  # (T, B, ...), from a player that has taken no fingerprints itself
    requests: Mapping[int, Requests] = field(default_factory=dict)  # by episode, where the policy gives chunks
    failures: Sequence[Failure] = ()  # they came after their slots' last steps


class Player(Protocol):
    """A batch of environments together with what chooses their actions."""

    def set_weights(self, weights: Weights) -> None: ...

    def play(self, most_steps: int, deadline: float) -> StepBlock:
        """Whenever a slot is free, it begins its next job. `deadline` is by `time.perf_counter`."""

    def drop_all(self) -> None:
        """Gives up the episodes in play."""


@dataclass(frozen=True)
class Readers:
    """All that must be told of steps as they are played, since the next step overwrites infos and observations."""

    scorer: EpisodeScorer
    fingerprints: InterimFingerprints | None
    hooks: list[Hook]  # empty in a default run
    keeps_observations: bool  # those that were acted on
    keeps_extras: bool  # the policy's
    keeps_successes: bool  # those of each step


class StepPlayer:
    """Fills a block one batch step at a time. A block ends early when an episode fails.

    `play` is a loop over `begin` and `step`. A caller who chooses the actions calls `begin` and
    `step_for_caller`, and then `take_block` at the latest when the block `is_full`.
    """

    def __init__(self, batch: EnvBatch, source: ActionSource, jobs: SlotJobs, readers: Readers) -> None:
        self._batch, self.source, self._jobs = batch, source, jobs
        self._scorer, self._hooks = readers.scorer, readers.hooks
        # To keep all of a few small observations is quicker than to pick out the final ones and those to fingerprint.
        is_small = batch.observations.nbytes <= SMALL_BATCH_BYTES and not batch.observations.dtype.hasobject
        self._keeps_following = is_small and not source.may_wait
        self._fingerprints = None if self._keeps_following else readers.fingerprints
        self._keeps_observations = readers.keeps_observations
        self._slots = range(batch.group.width)
        self._keeps_extras, self._keeps_successes = readers.keeps_extras, readers.keeps_successes
        row_bytes = batch.action_layout.row_bytes + batch.observation_layout.boxed_bytes
        self._most_rows = min(MOST_ROWS, max(FEWEST_ROWS, BLOCK_BYTES // max(1, row_bytes * batch.group.width)))
        self.begins_episodes = True
        self._playing = self._batch_steps = 0
        self._due: list[int] = []  # the idle slots that may have a job
        self._start_block()

    def _start_block(self) -> None:
        self._kept: dict[str, list[Array]] = defaultdict(list)
        # Appending bytes is quicker than copying arrays.
        self._actions, self._active, self._rewards, self._following = (list[bytes]() for _ in range(4))
        self._narrow_steps: list[bool] = []  # whether each of a caller's actions had the space's own type
        self._times: list[float] = []
        self._ends: list[int] = []  # of each episode: its last row, its slot, `terminated` and `truncated`
        self._finals = [self._batch.observations[:0]]
        self._failures: list[Failure] = []
        self._requests: dict[int, Requests] = {}
        self._reset_seconds = self._policy_seconds = self._step_seconds = 0.0

    @property
    def is_full(self) -> bool:
        return bool(self._failures) or len(self._times) >= self._most_rows

    def set_weights(self, weights: Weights) -> None:
        self.source.set_weights(weights)

    def play(self, most_steps: int, deadline: float) -> StepBlock:
        source = self.source
        width = len(self._slots)
        failures = self._failures
        times = self._times
        self._due = np.flatnonzero(~source.context.active).tolist()
        now = perf_counter()
        for _ in range(min(most_steps, self._most_rows)):
            if self._playing < width and self.begins_episodes:
                due, self._due = self._due, []
                if ready := self._batch.ready_slots(due):
                    self._reset(ready, deadline)
                if not (self._playing or failures):  # now even a vector environment may be reset
                    self._reset(self._slots, deadline)
            asked = perf_counter()
            self._reset_seconds += asked - now
            if not self._playing:
                break
            try:
                actions = source.choose_actions()
            except PolicyGoneError:
                raise
            except Exception as error:
                self._fail_for_policy(error)
                break
            self._policy_seconds += perf_counter() - asked
            self.step(actions)
            if (now := times[-1]) >= deadline or failures:
                break
        return self.take_block()

    def _reset(self, slots: Iterable[int], deadline: float) -> None:
        batch, ahead, mixer, active = self._batch, self._jobs.ahead, self._jobs.mixer, self.source.active
        begun: dict[int, Job] = {}
        for slot in slots:
            if active[slot]:
                continue
            waiting = ahead[slot] or self._jobs.look_ahead(slot)
            # A slow build waits for the next call, so that progress can be shown.
            if not waiting or (batch.builds and (self._playing or begun) and self._is_late_build(slot, deadline)):
                self.source.pad(slot)
                continue
            job = waiting.pop()
            try:
                if mixer:
                    job = mixer.reset(slot, job)
                else:
                    batch.reset(slot, job[2], job[1])
                begun[slot] = job
            except Exception as error:
                self.fail(Failure(slot, error))
                self.source.pad(slot)
        if begun:
            self.begin(begun)

    def _is_late_build(self, slot: int, deadline: float) -> bool:
        return perf_counter() > deadline and not self._batch.is_built(slot)

    def begin(self, jobs: Mapping[int, Job]) -> None:
        """These slots have been reset for their jobs."""
        self._playing += len(jobs)
        self.source.begin(jobs)
        if self._fingerprints:
            self._fingerprints.begin(jobs, self._batch_steps)
        if self._scorer.reads_every_step:
            self._scorer.begin(jobs)
        for hook in self._hooks:
            hook.begin(jobs)

    def step(self, actions: Array) -> tuple[Array, list[EpisodeEnd]]:
        """Steps the slots that have an episode and do not wait. Gives what the batch gave."""
        began, batch, source, scorer, hooks = perf_counter(), self._batch, self.source, self._scorer, self._hooks
        stepping = source.context.active
        if source.waiting:
            stepping = stepping.copy()
            stepping[source.waiting] = False
        self._actions.append(actions.tobytes())
        if self._keeps_observations:
            self._keep_observations(stepping)
        for hook in hooks:
            hook.before_step(self._listed(stepping), actions, source)
        rewards, ends = batch.step(stepping, actions)
        watchdog.beats += 1
        if not hypot(*rewards.tolist()) < LARGEST_REWARD:  # NumPy takes several times as long
            ends = with_bad_rewards_failed(rewards, stepping, ends)
        ended: list[int] = []
        for slot, terminated, truncated, error in ends:
            if error is None:
                self._ends += len(self._times), slot, terminated, truncated
                ended.append(slot)
            else:
                self.fail(Failure(slot, error, is_own_fault(error, len(ends))))
                stepping = stepping & source.context.active  # the step that failed is no part of its episode
        self._active.append(stepping.tobytes())
        self._rewards.append(rewards.tobytes())
        if (has_infos := batch.has_infos) or scorer.reads_every_step:
            scorer.after_step(self._listed(stepping))
        if self._keeps_successes:
            self._kept["successes"].append(scorer.step_successes(self._listed(stepping) if has_infos else ()))
        if self._keeps_following:
            self._following.append(batch.observations.tobytes())
        elif ended:
            self._finals.append(batch.observations.take(ended, 0))
        if self._fingerprints:
            self._fingerprints.take_due(self._batch_steps, stepping, source.waiting, source.episodes)
        if ended and (has_infos or scorer.success_flags or scorer.reads_every_episode or batch.reward_sums):
            scorer.end(ended, source.episodes)
        for hook in hooks:
            hook.after_step(self._listed(stepping), rewards, ended)
        if ended:
            if source.plays_chunks:
                self._requests |= source.requests(ended)
            source.end(ended)
            self._playing -= len(ended)
            self._due += ended  # each begins before the policy's next call, or is padded then
        self._batch_steps += 1
        self._times.append(now := perf_counter())
        self._step_seconds += now - began
        return rewards, ends

    def step_for_caller(self, actions: Array, are_wide: bool) -> tuple[Array, list[EpisodeEnd]]:
        self._narrow_steps.append(not are_wide)
        return self.step(actions)

    def _listed(self, mask: Array) -> list[int]:
        return list(compress(self._slots, mask.tobytes()))

    def _keep_observations(self, stepping: Array) -> None:
        rows = None if self._jobs.stride else compress(self._slots, stepping)  # a fragment has no gaps
        self._kept["observations"].append(self._batch.observation_layout.boxed(self._batch.observations, rows))
        if self._keeps_extras:
            for name, values in self.source.extras.items():
                self._kept[EXTRA + name].append(values)

    def _fail_for_policy(self, error: Exception) -> None:
        """The policy's state is in doubt for every slot, unless it names the one to blame."""
        slots = [error.row] if isinstance(error, RowError) else self._listed(self.source.context.active)
        cause, to_blame = blame_for(error, slots)
        for slot in slots:
            self.fail(Failure(slot, cause, certain=slot in to_blame, in_policy=True))

    def fail(self, failure: Failure) -> None:
        self._failures.append(failure)
        self.drop(failure.slot)

    def drop(self, slot: int) -> None:
        """Gives up the slot's episode, if it has one."""
        self._playing -= self.source.active[slot]
        self._scorer.drop(slot)
        for hook in self._hooks:
            hook.drop(slot)
        self.source.end([slot])

    def drop_all(self) -> None:
        for slot in self._listed(self.source.context.active):
            self.drop(slot)

    def take_block(self) -> StepBlock:
        shape, source = (len(self._times), len(self._slots)), self.source
        rows, slots, *flags = np.fromiter(self._ends, np.int64, len(self._ends)).reshape(-1, 4).T
        terminated, truncated = np.zeros((2, *shape), bool)
        terminated[rows, slots], truncated[rows, slots] = flags
        columns = {name: stacked(rows) for name, rows in self._kept.items()} | self._action_columns()
        columns["rewards"] = _joined_rows(self._rewards, np.zeros(shape[1]))
        if self._keeps_following:
            following = _joined_rows(self._following, self._batch.observations)
            finals = following[terminated | truncated]
        else:
            following = None
            finals = np.concatenate(self._finals).take(np.lexsort((slots, rows)), 0)
        cameras = source.take_camera_seconds()
        seconds = self._step_seconds, self._reset_seconds, self._policy_seconds - cameras, cameras
        block = StepBlock(
            columns,
            _joined_rows(self._active, source.context.active),
            terminated,
            truncated,
            np.array(self._times),
            finals,
            source.context.active.copy(),
            dict(zip(ACTIVITIES, seconds, strict=True)),
            following,
            self._requests,
            self._failures,
        )
        self._start_block()
        return block

    def _action_columns(self) -> dict[str, Array]:
        """The caller of `make_vec` may give float64 at some steps, and a replay needs the type that each step had."""
        layout = self._batch.action_layout
        narrow = layout.blank(len(self._slots))
        is_narrow = self._narrow_steps
        if all(is_narrow):
            actions = _joined_rows(self._actions, narrow)
        else:
            dtypes = [narrow.dtype if each else layout.wide_dtype for each in is_narrow]
            actions = stacked([row.reshape(narrow.shape) for row in map(np.frombuffer, self._actions, dtypes)])
        types = {"narrow_steps": np.tile(is_narrow, (len(narrow), 1)).T} if is_narrow else {}
        return {"actions": actions} | types


def _joined_rows(rows: list[bytes], example: Array) -> Array:
    """A (time, slot, ...) array, from the bytes of arrays like the example."""
    return np.frombuffer(bytearray().join(rows), example.dtype).reshape(len(rows), *example.shape)
