"""Environments by id: from Gymnasium's registry, and the vector engines of `envpool:` and `gymnasium.vector:`."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rollcast import usercode
from rollcast.core.errors import InputError, brief, suggest
from rollcast.core.groups import FIRST_RULES, Group
from rollcast.standalone.signatures import parameters, with_booleans_read, with_booleans_read_by_default

# Ids that exist only once a package has been imported.
PACKAGES = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid", "dm_control/": "shimmy"}


def find_spec(name: str) -> EnvSpec:
    for prefix, module in PACKAGES.items():
        if name.startswith(prefix) or (module == "ale_py" and "NoFrameskip" in name):
            usercode.require(module, name)
    if name in gym.registry:
        return gym.registry[name]
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]
    if versions:
        return max(versions, key=lambda spec: spec.version or 0)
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


def _make_envpool(name: str, num_envs: int, seed: int, group: Group, **args: Any) -> object:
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
