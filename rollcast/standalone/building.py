"""Finds and builds the user's environment in this interpreter."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import platform
import sys
from typing import Any, NamedTuple

from .errors import InputError, suggest
from .global_generators import States
from .instances import copy_of_env
from .loading import defined_in, import_module, states_after_import
from .objects import layers
from .private import id_time_limits, lift_time_limits
from .robosuite_env import RobosuiteEnv, is_robosuite_env, with_robosuite_defaults
from .signatures import accepts, parameters, requires, with_booleans_read

REGISTRIES = ("gymnasium", "gym")


class Recipe(NamedTuple):
    """All that decides how one copy of an environment is built."""

    name: str  # an id, package:Id, module:name or file.py:name
    args: dict[str, Any]
    wrappers: list[tuple[str, dict[str, Any]]]  # the user's own innermost ones, which may need this interpreter
    render: bool
    max_steps: int | None  # in place of a registered id's own limit
    needs_own_cameras: bool  # false where the policy's images come from --observe
    seed: int | None  # for what the constructor draws from global generators
    has_first_rules: bool  # for a run that was stored under those
    folder: str  # where `module:name` is also looked for


def generator_states(name: str) -> States:
    where = name.rpartition(":")[0]
    return states_after_import(import_module(where)) if where else {}


def load(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    return defined_in(import_module(where), where, name)


class Registered(NamedTuple):
    """An id, and the `make` of the package that knows it."""

    make: Any
    env_id: str


def find_maker(name: str) -> Any:
    """A class, a factory, an instance, or a Registered id."""
    where, _, env_id = name.rpartition(":")
    module = import_module(where) if where else None
    if module and hasattr(module, env_id.partition(".")[0]):
        return load(name)
    if module and not where.endswith(".py") and callable(getattr(module, "make", None)):
        return Registered(module.make, env_id)
    installed = [each for each in REGISTRIES if each in sys.modules or (not where and importlib.util.find_spec(each))]
    known: list[str] = []
    for registry in map(import_module, installed):
        ids = getattr(registry.envs.registry, "env_specs", registry.envs.registry)
        if any(env_id in (each, each.rpartition("-v")[0]) for each in ids):
            return Registered(registry.make, env_id)
        known += ids
    if module:
        public = [other for other in dir(module) if not other.startswith("_")]
        raise InputError(f"{where} neither defines nor registers {env_id!r}.{suggest(env_id, [*public, *known])}")
    lacking = "" if installed else " That interpreter has neither Gymnasium nor Gym."
    raise InputError(
        f"There is no environment {name!r} in {sys.executable}.{lacking}{suggest(name, known)} "
        "For one that a package registers, write package:Id; for your own, file.py:name."
    )


def constructor_of(maker: object) -> Any:
    """What takes the environment's arguments, as far as that can be known."""
    if not isinstance(maker, Registered):
        return maker
    for registry in filter(None, map(sys.modules.get, REGISTRIES)):
        with contextlib.suppress(Exception):  # the id may be another package's
            entry_point = registry.spec(maker.env_id).entry_point
            return load(entry_point) if isinstance(entry_point, str) else entry_point
    return None


def find_wrappers(recipe: Recipe) -> list[Any]:
    """As many of the recipe's wrappers as this interpreter has the packages for. The worker applies the rest."""
    found = []
    for name, args in recipe.wrappers:
        try:
            found.append(functools.partial(load(name), **args))
        except ModuleNotFoundError:
            break
    return found


def build(maker: object, wrappers: list[Any], recipe: Recipe) -> Any:
    env = _construct(maker, recipe)
    own_limits = id_time_limits(env, recipe.max_steps) if recipe.max_steps and not recipe.has_first_rules else []
    if recipe.render:
        turn_rendering_on(env)
    for wrapper in wrappers:
        env = wrapper(env)
    lift_time_limits(own_limits)  # the worker counts the steps, outside all wrappers
    if not (hasattr(env, "step") and hasattr(env, "reset")):
        raise InputError(
            f"{recipe.name} gave a {type(env).__name__}, with no reset() and step(). Return an environment."
        )
    if hasattr(env, "single_action_space") or hasattr(type(env), "step_async"):
        raise InputError(f"{recipe.name} steps several environments. With --python, give one: Rollcast builds copies.")
    env = RobosuiteEnv(env, recipe.has_first_rules) if is_robosuite_env(env) else env
    for space in ("observation_space", "action_space"):
        if getattr(env, space, None) is None:
            raise InputError(
                f"{recipe.name} has no {space}. Set it in the constructor: to a space of Gymnasium or Gym, or to any "
                "object with `low` and `high`, or with `n`."
            )
    return env


def _construct(maker: Any, recipe: Recipe) -> Any:
    args = recipe.args if recipe.has_first_rules else with_booleans_read(constructor_of(maker), recipe.args)
    if isinstance(maker, Registered):
        make, maker = functools.partial(maker.make, maker.env_id), maker.make
        if recipe.max_steps and "max_episode_steps" in parameters(maker):
            args = {"max_episode_steps": recipe.max_steps, **args}
        if "disable_env_checker" in parameters(maker):
            args = {"disable_env_checker": True, **args}
    elif callable(maker):
        make = maker
    elif args:
        raise InputError("env_args cannot change an environment that is already built. Name a factory.")
    else:
        return copy_of_env(maker)
    args = with_robosuite_defaults(maker, args, recipe.needs_own_cameras, recipe.has_first_rules)
    return call_maker(make, with_render_mode(maker, args, recipe.render))


def with_render_mode(maker: object, args: dict[str, Any], render: bool) -> dict[str, Any]:
    if render and accepts(maker, "render_mode"):
        return {**args, "render_mode": "rgb_array"}
    return {"render_mode": None, **args} if requires(maker, "render_mode") else args


def turn_rendering_on(env: Any) -> None:
    """For an environment that can render, and whose factory took no `render_mode`."""
    modes = (getattr(env, "metadata", None) or {}).get("render_modes", ())
    inner = getattr(env, "unwrapped", env)
    if "rgb_array" in modes and getattr(env, "render_mode", "") is None:
        with contextlib.suppress(AttributeError):  # it may be a property
            inner.render_mode = "rgb_array"


def call_maker(make: Any, args: dict[str, Any]) -> Any:
    """Leaves `render_mode` out if the factory turns out to pass its keywords on to code that has no such parameter."""
    try:
        return make(**args)
    except TypeError as error:
        if "render_mode" not in args or "keyword argument 'render_mode'" not in str(error):
            raise
    return make(**{name: value for name, value in args.items() if name != "render_mode"})


def package_versions(env: object) -> dict[str, str]:
    """The versions of this Python, its NumPy and MuJoCo, and the packages whose classes make up the environment."""
    tops = {kind.__module__.partition(".")[0] for layer in layers(env) for kind in type(layer).__mro__}
    found = {top: installed_version(top) for top in sorted({"numpy", "mujoco", *tops} & sys.modules.keys())}
    return {"python": platform.python_version(), **{name: version for name, version in found.items() if version}}


@functools.lru_cache(None)  # reading them all takes a tenth of a small run's time
def installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""
