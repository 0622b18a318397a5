"""The audit of one episode: it is played again in the plainest way, and held to what was recorded.

That is a new environment, a new copy of the policy, one slot, and observations as the environment gives them.
"""

import contextlib
import copy
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from rollcast.actors.actions import PolicyRunner, build_policy
from rollcast.actors.messages import ActorConfig
from rollcast.actors.observer import with_images
from rollcast.actors.playback import SMALL, Difference, Playback, find_difference
from rollcast.actors.replay import Replayer
from rollcast.data.records import Array, ReplayJob
from rollcast.envs.batch import EnvBatch
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.kinds import open_batch
from rollcast.envs.single_batch import SingleEnvBatch
from rollcast.errors import InputError, brief
from rollcast.policies.copying import variables_set_aside
from rollcast.policies.function import FunctionPolicy
from rollcast.policies.kinds import is_function, users_part
from rollcast.policies.weights import Weights
from rollcast.standalone.variables import fast_forward, kept_numbers

ACTION_TOLERANCE = 0.01  # of the episode's largest action, which covers a network in half precision
STEPS_PER_TIE, LEAST_STEPS_FOR_A_TIE = 50, 5
REPEATING_SECONDS = 0.25
MOST_RETRIES, RETRY_SECONDS = 200, 3  # before a run is stopped, in case the episode met some rare noise
GO_ON = "If the difference does not matter, what was recorded is kept: go on with --resume --no-audit."
IN_A_NEW_ENV = (
    "The audit played {episode} again in a new environment, and at step {step} {detail}.\nSo earlier episodes change "
    "later ones, and copies side by side do not give a plain loop's result. If that is meant, as in a curriculum, "
    "start a new run with --in-order. If state leaks through reset(), start one with --capture fresh. " + GO_ON
)
IN_ONE_ENV = (
    "The audit played {episode} again in an environment that had played {times:,} episodes, and at step {step} "
    "{detail}.\nSo the environment changes as it is played, and copies side by side do not give a plain loop's result. "
    "Start a new run with --in-order. " + GO_ON
)
IN_THE_POLICY = (
    "The audit played {episode} again with a new copy of the policy, and at step {step} {detail}.\nSo its actions "
    "depend on other episodes, or on the type of its observations. Keep its state in attributes that each episode "
    "starts afresh, and declare the type that the environment gives. If it is meant to carry state from episode to "
    "episode, start a new run with --in-order. " + GO_ON
)


@dataclass(frozen=True)
class AuditResult:
    """What the audit of one episode found."""

    asked_policy: bool = False
    difference: str = ""  # the message with which the run stops
    detail: str = ""  # its gist
    noise_in: Literal["", "environment", "policy"] = ""  # the run is sound, but does not repeat
    skipped: str = ""  # why the episode could not be audited


class _Answers:
    """A new copy of the policy, and the actions that it gives along the stored episode."""

    def __init__(self, spec: GroupSpec, batch: EnvBatch, config: ActorConfig, weights: Weights, as_given: bool) -> None:
        assert spec.policy
        self.policy, self._batch = build_policy(spec.policy, batch), batch
        self._runner = PolicyRunner(self.policy, batch, config.settings, stores_extras=False, in_lockstep=True)
        self._runner.set_weights(weights)
        self.actions, self.has_raised = list[Array](), False
        # Only a batch or a cast can change a last bit, and so tip a choice.
        self.may_tie = not is_function(self.policy)
        if is_function(self.policy):  # as the run does once it has seen a draw
            batch.global_generators.isolate_all("policy")
        if as_given and isinstance(self.policy, FunctionPolicy) and isinstance(batch, SingleEnvBatch):
            self._cast_observation, self.policy.observation_of = self.policy.observation_of, self._as_given

    def _as_given(self, observations: object, row: int) -> Any:
        assert isinstance(self._batch, SingleEnvBatch)
        cast = self._cast_observation(observations, row)
        given = copy.deepcopy(self._batch.given_observations[0])
        self.may_tie |= not self._batch.observation_layout.has_types_of(given)
        if images := {name: cast[name] for name in self._batch.group.observe}:
            return with_images(self._batch.observation_layout, given, images)
        return given

    def ask(self, job: ReplayJob, step: int) -> None:
        if not step:
            self._runner.begin({0: (job.episode, job.index, job.seed or 0)})
        if not self.has_raised:
            try:
                self.actions.append(self._runner.choose_actions().copy())
            except Exception:
                self.has_raised = True

    def differing_steps(self, actions: Array) -> Array:
        layout = self._batch.action_layout
        own = np.concatenate([layout.blank(0), *self.actions])
        differs = np.zeros(len(own), bool)
        for mine, theirs in zip(layout.columns(own), layout.columns(actions.astype(layout.dtype)), strict=True):
            if mine.dtype.kind == "f":
                is_off = abs(mine - theirs[: len(mine)]) > ACTION_TOLERANCE * abs(theirs).max(initial=0) + 1e-6
            else:
                is_off = mine != theirs[: len(mine)]
            differs |= is_off.any(axis=tuple(range(1, is_off.ndim)))
        return np.flatnonzero(differs)


class _Replay(NamedTuple):
    """One plain replay, in an environment that is still open."""

    batch: EnvBatch
    result: Playback
    answers: _Answers | None
    numbers_at_start: dict[str, Any]


class Audit:
    """Audits one episode of a group."""

    def __init__(
        self, replayer: Replayer, spec: GroupSpec, job: ReplayJob, config: ActorConfig, weights: Weights
    ) -> None:
        self._replayer, self._spec, self._job, self._config, self._weights = replayer, spec, job, config, weights
        traits = spec.group.traits
        # With workers=0, the caller may be training the very objects that the policy holds.
        is_fixed = spec.may_reseed or weights.values is not None
        is_compiled = traits.is_jax_env and traits.policy_is_pure
        self._asks_policy = bool(spec.policy) and is_fixed and traits.policy_repeats and not is_compiled
        self._asks_policy &= traits.server_metadata is None and not config.settings.policy.latency
        self._asks_policy &= not config.settings.policy.shared_inference
        self._as_given = not weights.normaliser

    def run(self, best: Sequence[ReplayJob], planned_episodes: int) -> AuditResult:
        """`best` are the group's best episodes, which are the likeliest to move a curriculum on."""
        try:
            return self._run([*best, self._job] if best else (), planned_episodes)
        except InputError as error:
            return AuditResult(skipped=f"a new copy could not be built ({brief(error).splitlines()[-1]})")

    def _run(self, later: Sequence[ReplayJob], planned_episodes: int) -> AuditResult:
        with self._replay() as first:
            difference = find_difference(self._job, first.result)
            answers = first.answers
            if not difference and (found := self._play_on(first, later, planned_episodes)):
                return found
        if difference:
            return self._judge_environment(difference)
        if answers and answers.has_raised and self._as_given:  # it may need the cast that the run makes
            self._as_given = False
            return self._run((), 0)
        if answers and self._is_beyond_ties(answers):
            return self._judge_policy(answers)
        return AuditResult(asked_policy=bool(answers and not answers.has_raised))

    @contextlib.contextmanager
    def _replay(self, asks_policy: bool = True, every_step: bool = False, redraws: bool = False) -> Iterator[_Replay]:
        """With `redraws`, a batched policy's generators get other numbers, since the run could not seed those."""
        with contextlib.ExitStack() as stack:
            batch = stack.enter_context(contextlib.closing(open_batch(self._spec.narrowed(1))))
            answers, numbers = None, dict[str, Any]()
            if asks_policy and self._asks_policy:
                answers = _Answers(self._spec, batch, self._config, self._weights, self._as_given)
                stack.enter_context(variables_set_aside(users_part(answers.policy)))
                if redraws and not is_function(answers.policy):
                    stack.enter_context(batch.global_generators.unchanged())
                    batch.global_generators.seed_anew()

            def before_step(step: int) -> None:
                if not step:
                    numbers.update(kept_numbers(batch.env(0)))
                if answers:
                    answers.ask(self._job, step)

            result = self._replayer.measure(
                batch, self._job, self._config.scoring, before_step, bool(answers), every_step
            )
            yield _Replay(batch, result, answers, numbers)

    def _play_on(self, first: _Replay, later: Sequence[ReplayJob], planned: int) -> AuditResult | None:
        """A plain loop's copy plays all episodes, and so may reach a level that no copy of the run did.

        That can be only if the user's code keeps some number through a reset, so no other environment pays for it.
        """
        batch, group = first.batch, self._spec.group
        if not (later and first.numbers_at_start) or group.traits.fresh or getattr(batch, "built_by_index", True):
            return None
        numbers = self._numbers_after_reset(batch)
        is_like_the_best = later[0].success == self._job.success
        if numbers == first.numbers_at_start and is_like_the_best:
            return None
        for count, job in self._later_episodes(batch, later, planned, numbers):
            difference = find_difference(job, self._replayer.measure(batch, job, self._config.scoring))
            if difference and (_is_rounding(difference) or difference.what == "error"):
                break
            if difference:
                batch.close()
                self._job = job
                if in_a_new_one := find_difference(job, self._replayer.measure(batch, job, self._config.scoring)):
                    batch.close()
                    return self._judge_environment(in_a_new_one)
                batch.close()
                if self._shows_noise():
                    return AuditResult(noise_in="environment")
                return self._stop(IN_ONE_ENV, difference.step, difference.detail, times=count)
        return None

    def _later_episodes(
        self, batch: EnvBatch, later: Sequence[ReplayJob], planned: int, before: dict[str, Any]
    ) -> Iterator[tuple[int, ReplayJob]]:
        """Each with the number of episodes before it. Where time runs out, the copy's counters are moved on."""
        deadline = time.perf_counter() + REPEATING_SECONDS
        yield 1, later[0]
        if (after := self._numbers_after_reset(batch)) == before and later[0].success != self._job.success:
            return
        for count, job in zip(range(2, planned), itertools.cycle(later[::-1])):
            if time.perf_counter() > deadline:
                if fast_forward(batch.env(0), before, after, planned - count):
                    yield from [(planned, later[0])] * 2  # a new level may begin only once an episode has ended
                return
            yield count, job

    def _numbers_after_reset(self, batch: EnvBatch) -> dict[str, Any]:
        with contextlib.suppress(Exception), batch.global_generators.watching():
            batch.reset(0, self._job.seed or 0, self._job.index)
            return kept_numbers(batch.env(0))
        return {}

    def _shows_noise(self) -> bool:
        """Whether plain replays differ from each other now and then."""
        with self._replay(asks_policy=False) as first:
            pass
        for _ in _retries():
            with self._replay(asks_policy=False) as again:
                if not first.result.repeats(again.result):
                    return True
        return False

    def _judge_environment(self, difference: Difference) -> AuditResult:
        noise = AuditResult(noise_in="environment")
        if _is_rounding(difference):
            return noise
        if difference.what == "error":  # as where a licence or a port allows no further copy
            return AuditResult(skipped=f"in a new environment, {difference.detail}")
        with self._replay(asks_policy=False, every_step=True) as second:
            used = self._replayer.measure(second.batch, self._job, self._config.scoring, every_step=True)
        with self._replay(asks_policy=False, every_step=True) as third:
            repeats = second.result.repeats(third.result) and find_difference(self._job, third.result)
        # Stored fingerprints are sparse. These are not, so they show if a used copy starts off by a last bit.
        if not repeats or (difference.cause == "unclear" and second.result.drifts_from_last_bits(used)):
            return noise
        group = self._spec.group
        if group.capture == "live" and not self._replayer.verify(self._spec, self._job, self._config.scoring):
            return AuditResult()  # it was rendered as it played, and is what a loop that renders gives
        return noise if self._shows_noise() else self._stop(IN_A_NEW_ENV, difference.step, difference.detail)

    def _is_beyond_ties(self, answers: _Answers) -> bool:
        steps = len(self._job.trace.rewards)
        ties = max(1, steps // STEPS_PER_TIE) if answers.may_tie and steps >= LEAST_STEPS_FOR_A_TIE else 0
        return len(answers.differing_steps(self._job.trace.actions)) > ties

    def _judge_policy(self, answers: _Answers) -> AuditResult:
        stored = self._job.trace.actions
        for _ in _retries():
            with self._replay(redraws=True) as second:
                again = second.answers
            is_whole = again and len(again.actions) == len(answers.actions)
            if not (again and is_whole) or again.differing_steps(np.concatenate(answers.actions)).size:
                return AuditResult(noise_in="policy")
        step = int(answers.differing_steps(stored)[0])
        with np.printoptions(precision=4, threshold=8):
            detail = f"the action is {answers.actions[step][0]}, and was {stored[step]}"
        return replace(self._stop(IN_THE_POLICY, step, detail), asked_policy=True)

    def _stop(self, message: str, step: int, detail: str, **more: object) -> AuditResult:
        job, group = self._job, self._spec.group
        episode = f"episode {job.episode} (seed {job.seed})" + (f" of {group.name!r}" if group.name else "")
        text = message.format(episode=episode, step=step, detail=detail, **more)
        return AuditResult(difference=text, detail=f"at step {step} {detail}")


def _retries() -> Iterator[int]:
    deadline = time.perf_counter() + RETRY_SECONDS
    return itertools.takewhile(lambda count: not count or time.perf_counter() < deadline, range(MOST_RETRIES))


def _is_rounding(difference: Difference) -> bool:
    return difference.cause == "rounding" or (difference.cause == "unclear" and 0 < difference.relative_size < SMALL)
