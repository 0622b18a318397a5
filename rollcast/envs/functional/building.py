"""Builds the FunctionalEnv for a group, and keeps it, since compiling takes seconds."""

import dataclasses
import functools
import threading
from collections import OrderedDict
from typing import Any

from rollcast import usercode
from rollcast.core.errors import InputError, suggest
from rollcast.core.groups import FIRST_RULES, Group
from rollcast.core.templates import uses_index
from rollcast.envs.functional.brax_env import BraxEnv
from rollcast.envs.functional.gymnax_env import GymnaxEnv
from rollcast.envs.functional.interface import FunctionalEnv
from rollcast.envs.functional.slots import SlotFunctions
from rollcast.envs.jax_detection import is_gymnax_env, is_id_factory, is_jax_env
from rollcast.envs.source import EnvSource
from rollcast.envs.vector_raw_score import check_max_steps_holds
from rollcast.standalone.signatures import accepts, with_booleans_read
from rollcast.standalone.variables import own_copy

MOST_KEPT = 4
_kept: OrderedDict[tuple[str, str], SlotFunctions] = OrderedDict()
_lock = threading.Lock()


def make_jax_env(source: EnvSource, group: Group, index: int) -> tuple[Any, Any]:
    """The environment, and gymnax's parameters. Arguments that its factory does not take set fields of those."""
    maker, args = source.load(), own_copy(usercode.located(group.env_args_at(index)))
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
