"""Probes a policy before the run: does it repeat, and do its slots and episodes leave each other alone?"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from rollcast.actors.actions import passes_given_forms
from rollcast.actors.messages import ActorConfig
from rollcast.actors.observer import Observer, policy_spaces
from rollcast.actors.probes.findings import PolicyProbeResult
from rollcast.actors.probes.short_episodes import Sample
from rollcast.actors.probes.trial import try_policy, try_tuples
from rollcast.actors.sampler import can_compile
from rollcast.data.groups import prompt_in
from rollcast.data.layout import ContinuousActionError
from rollcast.data.records import Array
from rollcast.envs.batch import EnvBatch
from rollcast.errors import InputError
from rollcast.policies.copying import Copier, data_variables, variables_set_aside
from rollcast.policies.function import FunctionPolicy
from rollcast.policies.interface import Context, HoldsRandomness, Policy, RowError, ServedPolicy, chunks_by_row
from rollcast.policies.jax_policy import JaxPolicy
from rollcast.policies.kinds import copied_parts, is_function, users_part
from rollcast.policies.sampling import RandomPolicy
from rollcast.policies.source import envs_held_by
from rollcast.policies.weights import with_tensors
from rollcast.runtime.watchdog import watchdog
from rollcast.standalone.any_api import AnyApiEnv
from rollcast.standalone.generators import find_generators, set_seed
from rollcast.standalone.objects import Variable, layers

LEAST_CALLS, CALL_SECONDS = 3, 0.25  # for each pass over the samples
NEIGHBOURS, OTHER_STATES = 2, 12
NOISE_CALLS, MANY_ROUNDS = 64, 10_001

SHARED_STATE = (
    "The policy keeps state that all its slots share, such as in a closure, a global or a class attribute, so each "
    "worker plays one episode at a time. Keep it in the attributes of an object, and each episode gets its own."
)
HIDDEN_STATE = (
    "The policy gave different actions for the same observations: it has state or randomness that Rollcast cannot "
    "reach. Each worker plays one episode at a time, and the run will not repeat."
)
ROWS_MIX = (
    "The policy's action for one row depends on the other rows of its batch, so each worker plays one episode at a "
    "time. Keep one state for each row, and clear it where context.first is true."
)
BATCH_DRAWS = (
    "The policy draws on {names} for a whole batch at once, so the run will not repeat. Draw from context.rngs, or "
    "run with --envs-per-worker 1."
)
BATCH_DIFFERS = (
    "The policy gave different actions for the same observations, so the run will not repeat. Draw from "
    "context.rngs, and clear any state where context.first is true."
)

BATCH_CARRIES = (
    "The policy keeps its state when an episode begins, so one row plays all episodes. To play in parallel, clear "
    "that state where context.first is true."
)

READS_A_COPY = (
    "The policy holds the environment and goes by its state, but each slot plays a copy of its own, so the policy "
    "would read one that stands still. Have a wrapper put what it needs into info, and give the policy a parameter "
    "named info."
)

STACK_SKIPS = (
    "The agent was trained on a stack of consecutive frames, but under --latency it is not asked at every step. Have "
    "the environment stack them, with --wrapper \"StackFrames(size=N, axis=-1, join=True, padding='zero')\"."
)

COMPILED = "The policy is compiled together with the JAX environment."
STEP_BY_STEP = (
    "The JAX environment is played a step at a time. It is many times faster compiled together with its policy, which "
    "must be random, a function under jax.jit or a rollcast.JaxPolicy, with no frames or --latency in between."
)
SAME_NOISE = (
    "The policy's actions look random, but each copy of the object gives the same series, so one copy plays all "
    "episodes. To play in parallel, draw them at each call from np.random, or from a NumPy, PyTorch or JAX generator "
    "in an attribute: Rollcast seeds those for each episode."
)


def probe_policy(
    policy: Policy, build: Callable[[], Policy], batch: EnvBatch, samples: list[Sample], config: ActorConfig
) -> PolicyProbeResult:
    """Raises InputError for a policy that does not fit. `samples` are from the environment's own probe."""
    server_metadata = policy.check_ready() if isinstance(policy, ServedPolicy) else None
    if config.settings.policy.latency > 1 and getattr(policy, "stacks_frames", False):
        raise InputError(STACK_SKIPS)
    trial = try_policy(policy, batch, config)
    if trial.refusal:
        raise InputError(trial.refusal)
    try_tuples(policy, batch, config)
    found = PolicyProbeResult()
    if users_part(policy) is not None and samples:
        try:
            found = _compare_passes(_Passes(policy, batch, samples))
            if found.warnings == (BATCH_DIFFERS,) and _new_copies_agree(build, batch, samples):
                found = replace(found, repeats=True, carries_state=True, warnings=(BATCH_CARRIES,))
            elif config.settings.env.in_order and found.repeats and _state_outlives_reset(build(), batch, samples):
                found = replace(found, carries_state=True)
        except Exception as error:  # it may need weights, or refuse observations that its actions did not lead to
            if isinstance(cause := error.__cause__ or error, ContinuousActionError):
                raise InputError(str(cause)) from None
    own = policy.warnings if users_part(policy) is not policy and hasattr(policy, "warnings") else []
    warnings = (*own, *found.warnings)
    if batch.group.traits.is_jax_env:
        is_compiled = can_compile(batch, policy, config.settings)
        found = replace(found, note=COMPILED if is_compiled else STEP_BY_STEP)
    return replace(
        found,
        warnings=warnings,
        server_metadata=server_metadata,
        is_pure=isinstance(policy, JaxPolicy),
        is_row_wise=isinstance(policy, FunctionPolicy | RandomPolicy),
        needs_cast=batch.group.traits.policy_needs_cast,
        tuple_actions=batch.group.traits.tuple_actions,
        step_seconds=trial.step_seconds,
    )


def _state_outlives_reset(policy: Policy, batch: EnvBatch, samples: list[Sample]) -> bool:
    """Whether one copy of the user's object that goes on acts otherwise than a new copy for each episode."""
    if not (parts := copied_parts(policy)):
        return False
    passes = _Passes(policy, batch, samples, reseeds=True)
    with batch.global_generators.watching():
        afresh = passes.actions()
        for part in parts:
            part.carry_state()
        return not passes.same(passes.actions(rounds=2), afresh)


def check_reads_no_copy(policy: Policy, batch: EnvBatch, samples: list[Sample]) -> None:
    """Raises InputError for a function that goes by the state of an environment which is no longer the played one."""
    if not (isinstance(policy, FunctionPolicy) and samples):
        return
    function = Copier(policy.users_code).copy()
    if {id(env.unwrapped) for env in envs_held_by(function)} <= {id(layers(batch.env(0))[-1])}:
        return
    with contextlib.suppress(RowError), variables_set_aside(function), batch.global_generators.watching():
        passes = _Passes(FunctionPolicy(function, *policy_spaces(batch)), batch, samples)
        outermost, at_first = envs_held_by(function)[0], passes.actions()
        for seed in range(OTHER_STATES):
            with contextlib.suppress(Exception):  # it may have an older API, or need options
                adapted = AnyApiEnv(outermost)
                adapted.reset(seed=seed, options=batch.options_for(0))
                adapted.step(batch.action_layout.split(batch.action_layout.random(1, seed))[0])
            if not passes.same(passes.actions(), at_first):
                raise InputError(READS_A_COPY)


def _new_copies_agree(build: Callable[[], Policy], batch: EnvBatch, samples: list[Sample]) -> bool:
    """For a batched policy that does not repeat itself: whether that is from its own state, and not from chance."""
    first, second = (_Passes(build(), batch, samples) for _ in range(2))
    for _, generator in find_generators(second.policy):
        set_seed(generator, 1)
    with batch.global_generators.watching():
        one, other = first.actions(), second.actions()
    shared = min(len(one), len(other))
    return first.same(one[:shared], other[:shared])


class _Passes:
    """Shows the policy the same observations in row 0, time after time, with or without other episodes beside them."""

    def __init__(self, policy: Policy, batch: EnvBatch, samples: list[Sample], reseeds: bool = False) -> None:
        """With `reseeds`, a function's own generators are seeded at every call too."""
        self.policy, self.batch, self._samples, self._reseeds = policy, batch, samples, reseeds
        self._observed = batch.observation_layout
        if batch.group.observe:  # every sample gets the same images
            batch.reset(0, 0, 0)
            observer = Observer(batch)
            images = observer.images(0)
            self._observed = observer.layout()
            self._samples = []
            for sample in samples:
                self._observed.put(row := self._observed.blank(1), 0, observer.combine(sample.observation, images))
                self._samples.append(sample._replace(observation=row))
        self._called = with_tensors(policy, batch.group.traits.tensor_device)
        self.is_function = is_function(policy)
        self.width = 1 + NEIGHBOURS if self.is_function else batch.group.width
        self._calls: int | None = None  # as many as the first pass had time for

    def actions(self, neighbours: int = 0, rounds: int = 1) -> Array:
        """Row 0's actions. With two `rounds` over the samples, those of the second, as if far more had come between."""
        batch, context = self.batch, Context(self.width)
        context.global_generators = batch.global_generators
        case = {"name": batch.group.case, "index": 0, **prompt_in(self._samples[0].info), **batch.group.fields}
        context.cases = [case] * self.width
        context.given_observations = self._given(self.width)
        observations, chosen = self._observed.blank(self.width), list[Array]()
        deadline = time.perf_counter() + CALL_SECONDS
        with variables_set_aside(users_part(self.policy)):
            numbers = [(each, each.get()) for each in data_variables(users_part(self.policy))] if rounds > 1 else []
            for call in [*range(self._calls or len(self._samples))] * rounds:
                if not call and chosen:
                    _move_counters_on(numbers, len(chosen))
                for row in range(min(call, neighbours, self.width - 1), -1, -1):  # row r joins at call r
                    self._show(context, observations, row, call)
                watchdog.beats += 1
                chosen.append(self._first_rows_actions(observations, context))
                if not self._calls and len(chosen) >= LEAST_CALLS and time.perf_counter() > deadline:
                    break
        self._calls = len(chosen) // rounds
        return np.concatenate(chosen[-self._calls :])

    def _given(self, rows: int) -> list[object]:
        return [self._samples[0].given] * rows if passes_given_forms(self.batch.group) else []

    def _first_rows_actions(self, observations: Array, context: Context) -> Array:
        layout = self.batch.action_layout
        result = self._called.act(self._observed.tree(observations.copy()), context)
        return layout.pack_chunk(chunks_by_row(result, layout, context.active)[0])

    def actions_for_one_observation(self, seed: int) -> Array:
        """One episode of a function that always sees the same, as rows of numbers."""
        batch, context, sample, chosen = self.batch, Context(1), self._samples[0], list[Array]()
        context.global_generators, context.infos = batch.global_generators, [sample.info]
        context.active[0] = context.first[0] = True
        context.given_observations = self._given(1)
        context.rngs.reseed(0, seed)
        context.start_stream(0)
        quickest = np.inf  # call, which a pause of the process does not lengthen
        with variables_set_aside(users_part(self.policy)):
            while len(chosen) < NOISE_CALLS and (len(chosen) < LEAST_CALLS or quickest < CALL_SECONDS / NOISE_CALLS):
                began = time.perf_counter()
                columns = batch.action_layout.columns(self._first_rows_actions(sample.observation, context)[:1])
                quickest = min(quickest, time.perf_counter() - began)
                chosen.append(np.concatenate([column.ravel() for column in columns], dtype=float))
                context.first[0] = False
        return np.array(chosen)

    def _show(self, context: Any, observations: Array, row: int, call: int) -> None:
        starts = [place for place, sample in enumerate(self._samples) if sample.first]
        sample = self._samples[(starts[row % len(starts)] + call - row) % len(self._samples)]
        observations[row], context.infos[row] = sample.observation[0], sample.info
        context.active[row], context.first[row], context.episodes[row] = True, sample.first, row
        if context.given_observations:
            context.given_observations[row] = sample.given
        # Seeded at every call, so that draws for other rows cannot pass for shared state.
        context.rngs.reseed(row, call * self.width + row)
        context.start_stream(row)
        if self._reseeds and isinstance(self.policy, HoldsRandomness):
            self.policy.reseed(row, context.rngs.seeds[row])

    def same(self, first: Array, second: Array) -> bool:
        if len(first) != len(second):
            return False
        pairs = zip(*map(self.batch.action_layout.columns, (first, second)), strict=True)
        return all(np.allclose(a, b, 1e-4, 1e-6) if a.dtype.kind == "f" else (a == b).all() for a, b in pairs)


def _move_counters_on(before: list[tuple[Variable, Any]], calls: int) -> None:
    """Those that have counted every call, and so are never reset."""
    for variable, value in before:
        if type(value) is int and variable.get() == value + calls:
            variable.set(value + calls * MANY_ROUNDS)


def _repeats_its_noise(passes: _Passes) -> bool:
    """Whether a function's actions go up and down without a period, and in the same way for another seed."""
    series = passes.actions_for_one_observation(0)
    if len(series) < NOISE_CALLS:
        return False
    late, changes = series[NOISE_CALLS // 4 :], np.diff(series, axis=0)
    has_period = any(np.allclose(late[period:], late[:-period]) for period in range(1, NOISE_CALLS // 2))
    turns = max(np.count_nonzero(np.diff(np.sign(column[column != 0]))) for column in changes.T)
    return (
        not has_period
        and bool(turns >= NOISE_CALLS // 8)
        and np.array_equal(passes.actions_for_one_observation(1), series)
    )


def _compare_passes(passes: _Passes) -> PolicyProbeResult:
    generators, names = passes.batch.global_generators, list[str]()
    for _ in range(len(generators.all()) + 1):  # each pass may reveal one more generator
        with generators.watching() as drawn:
            alone = passes.actions()
        names += drawn
        generators.isolate("policy", drawn)
        if not (drawn and generators.may_reseed):
            break
    found = PolicyProbeResult(global_generators=tuple(names))
    if names and not generators.may_reseed:  # its actions differ by chance, so nothing can be told from them
        return replace(found, repeats=False)
    with generators.watching():
        repeats = passes.same(passes.actions(), alone)
        slots_mix = repeats and passes.width > 1 and not passes.same(passes.actions(NEIGHBOURS), alone)
        if passes.is_function and repeats and not slots_mix and _repeats_its_noise(passes):
            return replace(found, carries_state=True, warnings=(SAME_NOISE,))
        if passes.is_function and repeats and not passes.same(passes.actions(rounds=2), alone):
            return replace(found, one_slot=True, carries_state=True, warnings=(SHARED_STATE,))
    if passes.is_function and (slots_mix or not repeats):
        return replace(found, one_slot=True, repeats=repeats, warnings=(SHARED_STATE if repeats else HIDDEN_STATE,))
    if slots_mix:
        return replace(found, one_slot=True, warnings=(ROWS_MIX,))
    if not repeats:
        return replace(found, repeats=False, warnings=(BATCH_DIFFERS,))
    if names and not passes.is_function and passes.width > 1:
        return replace(found, repeats=False, warnings=(BATCH_DRAWS.format(names=", ".join(names)),))
    return found
