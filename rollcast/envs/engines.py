"""Environments by id: from Gymnasium's registry, from vector engines, and from JAX's libraries. It imports no JAX."""

import dataclasses
import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rollcast import usercode
from rollcast.data.groups import FIRST_RULES, Group
from rollcast.errors import InputError, brief, suggest
from rollcast.standalone.signatures import accepts, parameters, with_booleans_read, with_booleans_read_by_default

# Ids that exist only once a package has been imported.
PACKAGES = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid", "dm_control/": "shimmy"}
BRAX_EPISODE_LENGTH = 1000  # as `brax.envs.create` sets it


def find_spec(name: str) -> EnvSpec:
    for prefix, module in PACKAGES.items():
        if name.startswith(prefix) or (module == "ale_py" and "NoFrameskip" in name):
            usercode.require(module, name)
    if name in gym.registry:
        return gym.registry[name]
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]
    if versions:
        return max(versions, key=lambda spec: spec.version or 0)
    if name.endswith((".yaml", ".yml")):
        raise InputError(f"There is no environment {name!r}. If that file is a suite, write suite:{name}.")
    raise InputError(
        f"There is no environment {name!r}.{suggest(name, gym.registry)} "
        "For one that a package registers, write package:Id; for your own, file.py:name."
    )


def with_entry_point(spec: EnvSpec) -> EnvSpec:
    """The spec with its class loaded, so that it works where the id was never registered."""
    if not isinstance(spec.entry_point, str):
        return spec
    try:
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise not_installed(error, spec.id) from None


def not_installed(error: Exception, name: str) -> InputError:
    cause = error.__cause__ or error
    if isinstance(cause, ModuleNotFoundError) and cause.name:
        return usercode.missing_package(cause.name, name)
    return InputError(f"{name} cannot be loaded: {brief(error)}")


def envpool(name: str) -> Callable[..., object]:
    known = usercode.require("envpool", f"envpool:{name}").list_all_envs()
    if name not in known:
        raise InputError(f"EnvPool has no environment {name!r}.{suggest(name, known)}")
    return functools.partial(_make_envpool, name)


def _make_envpool(name: str, num_envs: int, seed: int, group: Group, **args: object) -> object:
    library = usercode.require("envpool", name)
    if group.rules != FIRST_RULES:
        defaults = library.make_spec(name).config._asdict()
        if group.max_steps and group.max_steps > defaults["max_episode_steps"]:
            args = {"max_episode_steps": min(group.max_steps, 2**31 - 1)} | args
        args = with_booleans_read_by_default(defaults, args)
        if args.get("episodic_life"):  # episodes are whole games
            args["episodic_life"] = False
    # One thread, since each actor has one core. EnvPool adds the slot's number to a signed 32-bit seed.
    args = {"num_threads": 1, "num_envs": num_envs, "seed": seed % 2**30} | args
    with warnings.catch_warnings(action="ignore"):
        env = library.make_gymnasium(name, **args)
        env.single_observation_space, env.single_action_space  # noqa: B018 - made on first use, with a warning
    return env


def gymnasium_vector(name: str) -> Callable[..., object]:
    return functools.partial(_make_vector, with_entry_point(find_spec(name)))


def _make_vector(spec: EnvSpec, num_envs: int, group: Group, **args: Any) -> object:
    creator = spec.vector_entry_point or spec.entry_point
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    options = parameters(creator) if spec.vector_entry_point else {}
    if group.rules != FIRST_RULES:
        args = with_booleans_read(creator, args)
        if group.max_steps and group.max_steps > (spec.max_episode_steps or group.max_steps):
            spec = dataclasses.replace(spec, max_episode_steps=group.max_steps)
    if args.get("episodic_life"):
        raise InputError("With episodic_life, every life would be recorded as a whole game. Drop that argument.")
    # ALE's engine clips rewards where no wrapper can see the score, so a wrapper clips them in its place.
    if "reward_clipping" in options and (spec.kwargs | args).get("reward_clipping", options["reward_clipping"].default):
        args["reward_clipping"] = False
        return gym.wrappers.vector.ClipReward(gym.make_vec(spec, num_envs, **args), -1, 1)
    return gym.make_vec(spec, num_envs, **args)


def takes_group(maker: object) -> bool:
    """Whether it is an engine's factory, which reads the step limit and the rules from the group."""
    return getattr(maker, "func", None) in (_make_envpool, _make_vector)


class JaxEnvFoundError(InputError):
    """What was built as a Gymnasium environment has turned out to be a JAX one."""

    def __init__(
        self, message: str = "A JAX environment cannot be played here. Use rollcast.run or a Rollout."
    ) -> None:
        super().__init__(message)


def is_gymnax_env(env: object) -> bool:
    """Also for the pair of an environment and its parameters, as `gymnax.make` gives it."""
    env = env[0] if isinstance(env, tuple) and len(env) == 2 else env
    return not isinstance(env, type) and hasattr(env, "default_params") and callable(getattr(env, "action_space", None))


def is_brax_env(env: object) -> bool:
    has_spaces = isinstance(env, type) or hasattr(env, "action_space")
    return not has_spaces and all(hasattr(env, name) for name in ("reset", "step", "action_size"))


def is_jax_env(env: object) -> bool:
    return is_gymnax_env(env) or is_brax_env(env)


def makes_jax_env(maker: object) -> bool:
    """Whether a class or factory is known to make a JAX environment, without calling it."""
    if isinstance(maker, type):
        return hasattr(maker, "default_params") and hasattr(maker, "step_env")
    return is_jax_env(maker) or is_id_factory(maker)


def _factory(library: str, module: str, make: Callable[..., object], name: str) -> Callable[..., object]:
    """The library is imported only by the actors: JAX takes most of a GPU's memory in the process that starts it."""
    if importlib.util.find_spec(module) is None:
        raise usercode.missing_package(module, f"{library}:{name}")
    return functools.partial(make, name)


def is_id_factory(maker: object) -> bool:
    """Whether it is from `_factory`. It then takes --max-steps first, which may raise the id's own limit."""
    return getattr(maker, "func", None) in (_make_gymnax, _make_brax, _make_playground)


def _make_gymnax(name: str, max_steps: int, /, **args: object) -> Any:
    """Arguments that name a field of its parameters set that. The rest are for its constructor."""
    library = usercode.require("gymnax", f"gymnax:{name}")
    if name not in library.registered_envs:
        raise InputError(f"gymnax has no environment {name!r}.{suggest(name, library.registered_envs)}")
    env, params = library.make(name)
    fields = [field.name for field in dataclasses.fields(params)]
    for key in args:
        if key not in fields and not accepts(type(env), key):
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


def _make_playground(name: str, max_steps: int, /, **args: object) -> Any:
    """Its default physics is Warp's, which is made for GPUs."""
    registry = usercode.require("mujoco_playground", f"playground:{name}").registry
    if name not in registry.ALL_ENVS:
        raise InputError(f"MuJoCo Playground has no environment {name!r}.{suggest(name, registry.ALL_ENVS)}")
    return registry.load(name, config_overrides={"impl": "jax", **args})


gymnax = functools.partial(_factory, "gymnax", "gymnax", _make_gymnax)
brax = functools.partial(_factory, "brax", "brax", _make_brax)
playground = functools.partial(_factory, "playground", "mujoco_playground", _make_playground)
