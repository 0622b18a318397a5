"""Builds a group's FunctionalEnv, and resets and steps its slots as functions that JAX can compile.

XLA rounds a computation differently depending on what it is fused with, and a chaotic task makes much of a last bit.
So each function does its work inside a conditional, across which nothing is fused. A step then gives the same bits
in a replay as within a whole compiled block.
"""

import dataclasses
import functools
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rollcast import usercode
from rollcast.data.arrays import LONGEST_VECTOR
from rollcast.data.groups import FIRST_RULES, JAX_ENV_KEYS, Group, uses_index
from rollcast.envs.engines import is_gymnax_env, is_id_factory, is_jax_env
from rollcast.envs.functional.libraries import BraxEnv, FunctionalEnv, GymnaxEnv
from rollcast.envs.raw_score import check_max_steps_holds
from rollcast.envs.source import EnvSource
from rollcast.errors import InputError, suggest
from rollcast.standalone.signatures import accepts, with_booleans_read
from rollcast.standalone.variables import own_copy

MOST_KEPT = 4
_lock = threading.Lock()


class Slots(NamedTuple):
    """Every array has a row for each slot."""

    states: Any
    observations: Any
    seeds: jax.Array  # of the episodes
    steps: jax.Array  # taken so far in each episode


class Outcome(NamedTuple):
    """What a step gave besides the new state. Slots that did not step have the reward 0, and no end."""

    rewards: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    infos: Mapping[str, Any]


def _where(mask: jax.Array, new: object, old: object) -> Any:
    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        if jnp.issubdtype(new.dtype, jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating):
            raise InputError("A whole number in the state has become a fraction. Write all values of --vary as floats.")
        new = new if new.dtype == old.dtype else new.astype(old.dtype)
        return jnp.where(mask.reshape(-1, *[1] * (old.ndim - 1)), new.reshape(old.shape), old)

    return jax.tree.map(choose, new, old)


def _small_values(info: Mapping[str, object]) -> dict[str, Any]:
    """Without the images, states and random keys that some environments keep there."""
    small = {key: value for key, value in info.items() if _is_small_number(value) and key != "final_observation"}
    return small | {key: _small_values(value) for key, value in info.items() if isinstance(value, Mapping)}


def _is_small_number(value: object) -> bool:
    if not isinstance(value, jax.Array):
        return isinstance(value, float | int)
    return value.size <= LONGEST_VECTOR and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def zeros_like_result(function: Any, *args: Any) -> Any:
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), jax.eval_shape(function, *args))


class SlotFunctions:
    """A batch's compiled `reset` and `step`. With `has_params_by_slot`, `params` have a row for each slot."""

    def __init__(self, env: FunctionalEnv, max_steps: int | None, has_params_by_slot: bool) -> None:
        self.env, self._params_axis = env, 0 if has_params_by_slot else None
        self.step_limit = min(filter(None, (max_steps, env.step_limit)), default=None)
        if has_params_by_slot:  # each episode may have its own
            self.step_limit = max_steps
        self.reset, self.step = jax.jit(self._reset), jax.jit(self._step)
        self._reset_all = jax.jit(self._reset_all_slots)
        self._step_all = jax.jit(self._step_all_slots)

    def blank(self, width: int) -> Slots:
        states, observations = jax.tree.map(lambda each: jnp.zeros((width, *each.shape), each.dtype), self.env.shapes)
        return Slots(states, observations, jnp.zeros(width, jnp.uint32), jnp.zeros(width, jnp.int32))

    def _reset_all_slots(self, seeds: jax.Array, params: object) -> tuple[Any, Any]:
        return jax.vmap(self.env.reset, (0, self._params_axis))(jax.vmap(jax.random.PRNGKey)(seeds), params)

    def _reset(self, slots: Slots, mask: jax.Array, seeds: jax.Array, params: object) -> Slots:
        def reset() -> Slots:
            states, observations = self._reset_all(seeds, params)
            begun = Slots(states, observations, seeds, jnp.zeros_like(slots.steps))
            return Slots(*_where(mask, begun, slots))

        return Slots(*jax.lax.cond(mask.any(), reset, lambda: slots))

    def _step_one(self, slot: Slots, action: object, params: object) -> tuple[Slots, Outcome]:
        key = jax.random.fold_in(
            jax.random.PRNGKey(slot.seeds), jnp.uint32(JAX_ENV_KEYS) + slot.steps.astype(jnp.uint32)
        )
        step = self.env.step(key, slot.states, action, params)
        steps = slot.steps + 1
        terminated, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in (step.terminated, step.truncated))
        if self.step_limit:
            truncated |= steps >= min(self.step_limit, 2**31 - 1)
        outcome = Outcome(jnp.asarray(step.reward, float).reshape(()), terminated, truncated, _small_values(step.info))
        return Slots(step.state, step.observation, slot.seeds, steps), outcome

    def _step_all_slots(self, slots: Slots, mask: jax.Array, actions: object, params: object) -> tuple[Slots, Outcome]:
        stepped, outcome = jax.vmap(self._step_one, (0, 0, self._params_axis))(slots, actions, params)
        rewards = jnp.where(mask, outcome.rewards, 0)
        outcome = Outcome(rewards, outcome.terminated & mask, outcome.truncated & mask, outcome.infos)
        return _where(mask, stepped, slots), outcome

    def _step(self, slots: Slots, mask: jax.Array, actions: object, params: object) -> tuple[Slots, Outcome]:
        step = functools.partial(self._step_all, slots, mask, actions, params)
        slots, outcome = jax.lax.cond(mask.any(), step, lambda: (slots, zeros_like_result(step)[1]))
        return slots, outcome


_kept: OrderedDict[tuple[str, str], SlotFunctions] = OrderedDict()


def make_jax_env(source: EnvSource, group: Group, index: int) -> tuple[Any, Any]:
    """The environment, and gymnax's parameters. Arguments that its factory does not take set fields of those."""
    maker = source.load()
    args = own_copy(usercode.located(group.env_args_at(index)))
    maker = functools.partial(maker, group.max_steps or 0) if is_id_factory(maker) else maker
    args = args if group.rules == FIRST_RULES else with_booleans_read(maker, args)
    built = maker if is_jax_env(maker) else maker(**{key: args.pop(key) for key in list(args) if accepts(maker, key)})
    env, params = built if isinstance(built, tuple) else (built, getattr(built, "default_params", None))
    fields = [field.name for field in dataclasses.fields(params)] if is_gymnax_env(env) else []
    for key in args.keys() - set(fields):
        raise InputError(f"{source.name} takes no argument {key!r}.{suggest(key, fields)} Check --env-arg.")
    return env, params.replace(**args) if args else params


def keys_by_episode(group: Group) -> set[str]:
    """The arguments whose values differ from episode to episode."""
    return {*group.varied, *(key for key, value in group.env_args.items() if uses_index(value))}


def slot_functions(source: EnvSource, group: Group, env_key: str) -> SlotFunctions:
    key = env_key, source.token  # in a later run, the same factory may build another environment
    with _lock:
        if key not in _kept:
            _kept[key] = SlotFunctions(_functional_env(source, group), group.max_steps, bool(keys_by_episode(group)))
        _kept.move_to_end(key)
        if len(_kept) > MOST_KEPT:
            _kept.popitem(last=False)
        return _kept[key]


def _functional_env(source: EnvSource, group: Group) -> FunctionalEnv:
    env, params = make_jax_env(source, group, 0)
    functional = (
        GymnaxEnv(env, params) if is_gymnax_env(env) else BraxEnv(env, group.max_steps, group.rules != FIRST_RULES)
    )
    is_given = not {"max_steps_in_episode", "episode_length"}.isdisjoint([*group.env_args, *group.varied])
    if group.rules != FIRST_RULES and not is_given:
        check_max_steps_holds(source.name, functional.step_limit, group.max_steps)
    for key in keys_by_episode(group) - getattr(functional, "param_names", set()):
        raise InputError(
            f"In a JAX environment, only numbers among gymnax's parameters can differ between episodes, "
            f"and {key} is not one. List its values in a file for --cases."
        )
    return functional
