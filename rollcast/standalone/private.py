"""Private names of Python, Gym, Gymnasium, robosuite and dm_control."""

from __future__ import annotations

import ctypes
import random
import sys
from typing import Any

from .objects import layers

TIME_LIMIT_ATTRIBUTE = "_max_episode_steps"
PYTHON_RANDOM: Any = getattr(random, "_inst", None)  # the object whose methods are that module's functions


def python_random_memory() -> Any:
    """Its Mersenne Twister as writable bytes, or None. In CPython that is all of the C object after its header."""
    if sys.implementation.name != "cpython" or type(PYTHON_RANDOM) is not random.Random:
        return None
    header, whole = object.__basicsize__, random.Random.__mro__[1].__basicsize__
    return (ctypes.c_char * (whole - header)).from_address(id(PYTHON_RANDOM) + header)


def existing_np_random(owner: object) -> Any:
    """An environment's or a space's generator, or None if it has made none. Reading `np_random` would make one."""
    return getattr(owner, "_np_random", None)


def aim_camera_anew(renderer: Any) -> None:
    """MuJoCo's free camera is aimed when the viewer is made, and there is no public way to do that again."""
    if hasattr(renderer.viewer, "_init_camera"):
        renderer.viewer._init_camera()
        renderer._set_cam_config()


def make_viewer(renderer: Any, render_mode: str) -> None:
    """The only public way to make MuJoCo's viewer is to render a frame."""
    renderer._get_viewer(render_mode)


def is_space_with_generator(value: object) -> bool:
    """False for a space whose constructor did not call Gymnasium's. Its `np_random` would raise."""
    return any(kind.__name__ == "Space" for kind in type(value).__mro__) and hasattr(value, "_np_random")


def own_step_limit(wrapper: object) -> int | None:
    """The limit of a TimeLimit wrapper, and None for any other."""
    limit: int | None = getattr(wrapper, "__dict__", {}).get(TIME_LIMIT_ATTRIBUTE)
    return limit


def id_time_limits(env: object, max_steps: int) -> list[Any]:
    """The wrappers that `make` added for an id's limit, or for `max_steps`. Any other limit is the user's own."""
    spec = getattr(getattr(env, "unwrapped", env), "spec", None)
    registries = (getattr(sys.modules.get(f"{name}.envs"), "registry", {}) for name in ("gymnasium", "gym"))
    registered = [each[spec.id] for each in registries if spec and isinstance(each, dict) and spec.id in each]
    limits = {max_steps, *(each.max_episode_steps for each in registered)} - {None}
    return [layer for layer in layers(env) if own_step_limit(layer) in limits]


def lift_time_limits(wrappers: list[Any]) -> None:
    for wrapper in wrappers:
        wrapper._max_episode_steps = 2**31 - 1


def ale_frame_skip(env: object) -> int | None:
    """The frames that an Atari game plays in each of its own steps, and None for anything else."""
    skip = getattr(env, "_frameskip", None) if hasattr(env, "ale") else None
    return skip if isinstance(skip, int) else None


def robosuite_observation(env: Any) -> Any:
    """Its public `observation_spec()` gives placeholders of the wrong types, and a reset is slow."""
    return env._get_observations(force_update=True) if hasattr(env, "_get_observations") else env.reset()


def robosuite_success(env: object) -> bool | None:
    return bool(env._check_success()) if hasattr(env, "_check_success") else None


def robosuite_render_context(env: object) -> Any:
    return getattr(getattr(env, "sim", None), "_render_context_offscreen", None)


def robosuite_data(env: Any) -> Any:
    """MuJoCo's own MjData."""
    return env.sim.data._data


def robosuite_model(holder: Any) -> Any:
    """MuJoCo's own MjModel, from a simulation or a render context."""
    return holder.model._model


def dm_control_contexts(env: object) -> Any:
    """None if it has drawn nothing. Reading its public `contexts` would make them."""
    return getattr(getattr(env, "physics", None), "_contexts", None)
