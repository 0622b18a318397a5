"""Tells JAX environments from others, and makes them from an id. It does not import JAX."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

from rollcast import usercode
from rollcast.core.errors import InputError, suggest
from rollcast.standalone.signatures import accepts, parameters

BRAX_EPISODE_LENGTH = 1000  # as `brax.envs.create` sets it


class JaxEnvFoundError(InputError):
    """What was built as a Gymnasium environment has turned out to be a JAX one."""

    def __init__(
        self, message: str = "A JAX environment cannot be played here. Use rollcast.run or a Rollout."
    ) -> None:
        super().__init__(message)


def is_gymnax_env(env: Any) -> bool:
    """Also for the pair of an environment and its parameters, as `gymnax.make` gives it."""
    env = env[0] if isinstance(env, tuple) and len(env) == 2 else env
    return not isinstance(env, type) and hasattr(env, "default_params") and callable(getattr(env, "action_space", None))


def is_brax_env(env: Any) -> bool:
    has_spaces = isinstance(env, type) or hasattr(env, "action_space")
    return not has_spaces and all(hasattr(env, name) for name in ("reset", "step", "action_size"))


def is_jax_env(env: Any) -> bool:
    return is_gymnax_env(env) or is_brax_env(env)


def makes_jax_env(maker: Any) -> bool:
    """Whether a class or factory is known to make a JAX environment, without calling it."""
    if isinstance(maker, type):
        return hasattr(maker, "default_params") and hasattr(maker, "step_env")
    return is_jax_env(maker) or is_id_factory(maker)


def _factory(library: str, module: str, make: Callable[..., object], name: str) -> Callable[..., object]:
    """The library is imported only by the actors: JAX takes most of a GPU's memory in the process that starts it."""
    if importlib.util.find_spec(module) is None:
        raise usercode.missing_package(module, f"{library}:{name}")
    return functools.partial(make, name)


def is_id_factory(maker: Any) -> bool:
    """Whether it is from `_factory`. It then takes --max-steps first, which may raise the id's own limit."""
    return getattr(maker, "func", None) in (_make_gymnax, _make_brax, _make_playground)


def _make_gymnax(name: str, max_steps: int, /, **args: Any) -> Any:
    """Arguments that name a field of its parameters set that. The rest are for its constructor."""
    library = usercode.require("gymnax", f"gymnax:{name}")
    if name not in library.registered_envs:
        raise InputError(f"gymnax has no environment {name!r}.{suggest(name, library.registered_envs)}")
    env, params = library.make(name)
    fields = [field.name for field in dataclasses.fields(params)]
    for key in (key for key in args if key not in fields and not accepts(type(env), key)):
        known = [*fields, *parameters(type(env))]
        raise InputError(f"gymnax:{name} takes no argument {key!r}.{suggest(key, known)} Check --env-arg.")
    env, params = library.make(name, **{key: value for key, value in args.items() if key not in fields})
    limit = {"max_steps_in_episode": min(max(max_steps, params.max_steps_in_episode), 2**31 - 1)}
    return env, params.replace(**limit | {key: value for key, value in args.items() if key in fields})


def _make_brax(name: str, max_steps: int, /, **args: Any) -> Any:
    envs = usercode.require("brax.envs", f"brax:{name}")
    try:
        return envs.create(
            name,
            **{
                "episode_length": max(max_steps * args.get("action_repeat", 1), BRAX_EPISODE_LENGTH),
                **args,
                "auto_reset": False,
            },
        )
    except KeyError as error:
        if error.args != (name,):
            raise
        raise InputError(f"Brax has no environment {name!r}. Its names are in lower case, such as ant.") from None


def _make_playground(name: str, max_steps: int, /, **args: Any) -> Any:
    """Its default physics is Warp's, which is made for GPUs."""
    registry = usercode.require("mujoco_playground", f"playground:{name}").registry
    if name not in registry.ALL_ENVS:
        raise InputError(f"MuJoCo Playground has no environment {name!r}.{suggest(name, registry.ALL_ENVS)}")
    return registry.load(name, config_overrides={"impl": "jax", **args})


gymnax = functools.partial(_factory, "gymnax", "gymnax", _make_gymnax)
brax = functools.partial(_factory, "brax", "brax", _make_brax)
playground = functools.partial(_factory, "playground", "mujoco_playground", _make_playground)
