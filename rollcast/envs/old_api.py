"""Runs environments that were written for the old Gym API, or for only a part of Gymnasium's."""

import contextlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast.core.errors import InputError
from rollcast.envs.raw_score import Step
from rollcast.envs.signatures import accepts, render_keywords

SPACES = ("observation_space", "action_space")


def needs_adapter(env: Any) -> bool:
    """Whether its class, its spaces or the signature of `reset` show it. What its methods return is for the probe."""
    layer = _own_layers(env)[-1]
    modern = isinstance(layer, gym.Env) and accepts(layer.reset, "seed") and accepts(layer.reset, "options")
    return not (modern and all(isinstance(getattr(layer, name, None), gym.Space) for name in SPACES))


def adapt(env: Any) -> Any:
    """Puts the adapter beneath the wrappers that Gymnasium defines, since those expect today's API."""
    *wrappers, layer = _own_layers(env)
    if isinstance(layer, FromOldApi):
        return env
    if not wrappers:
        return FromOldApi(layer)
    wrappers[-1].env = FromOldApi(layer)
    return env


def _own_layers(env: Any) -> list[Any]:
    """From the outside down to the first layer whose `reset` or `step` is not Gymnasium's own code."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper):
        methods = type(layers[-1]).reset, type(layers[-1]).step
        if not all(method.__module__.startswith("gymnasium.") for method in methods):
            break
        layers.append(layers[-1].env)
    return layers


class FromOldApi(gym.Env[Any, Any]):
    """Converts whatever is old, call by call. Other attributes are read from the environment itself."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = (converted_space(getattr(env, name)) for name in SPACES)
        metadata = dict(getattr(env, "metadata", None) or {})
        renamed = {"render_modes": metadata.get("render.modes"), "render_fps": metadata.get("video.frames_per_second")}
        self.metadata = {"render_modes": []} | {key: value for key, value in renamed.items() if value} | metadata
        self._takes_seed, self._takes_options = accepts(env.reset, "seed"), accepts(env.reset, "options")
        if isinstance(env, gym.Env):
            self.render_mode, self.spec = env.render_mode, env.spec

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return self.env.get_wrapper_attr(name) if isinstance(self.env, gym.Env) else getattr(self.env, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if isinstance(self.env, gym.Env):
            return self.env.set_wrapper_attr(name, value, force=force)
        if force or hasattr(self.env, name):
            setattr(self.env, name, value)
        return hasattr(self.env, name)

    @property
    def unwrapped(self) -> gym.Env[Any, Any]:
        return self.env.unwrapped if isinstance(self.env, gym.Env) else self

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options and not self._takes_options:
            raise InputError(
                f"The environment's reset() takes no options, so it cannot get {options}. "
                "Add `options=None` to its parameters, or give the values as env_args."
            )
        keywords: dict[str, Any] = {"options": options} if options else {}
        if seed is not None and self._takes_seed:
            keywords["seed"] = seed
        elif seed is not None and callable(method := getattr(self, "seed", None)):
            with contextlib.suppress(NotImplementedError):
                method(seed)
        result = self.env.reset(**keywords)
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        # An observation of Tuple(anything, Dict) looks the same.
        space = self.observation_space
        last = space.spaces[1] if isinstance(space, spaces.Tuple) and len(space.spaces) == 2 else None
        return not (isinstance(last, spaces.Dict) and last.spaces.keys() == result[1].keys())

    def step(self, action: Any) -> Step:
        result = self.env.step(action)
        if len(result) == 4:
            observation, reward, done, info = result
            truncated = bool(done and info and info.get("TimeLimit.truncated"))
            return observation, reward, bool(done) and not truncated, truncated, info or {}
        if len(result) != 5:
            raise InputError(
                f"step() gave {len(result)} values. Wrap the environment so that it gives five: "
                "(observation, reward, terminated, truncated, info)."
            )
        observation, reward, terminated, truncated, info = result
        return observation, reward, terminated, truncated, info or {}

    def render(self, **keywords: Any) -> Any:
        if not hasattr(self.env, "render"):
            raise NotImplementedError
        return self.env.render(**render_keywords(self.env) | keywords)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def converted_space(space: Any) -> spaces.Space[Any]:
    """Gymnasium's space for one of Gym's, or for a stand-in that has the same attributes."""
    if isinstance(space, spaces.Space):
        return space
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        return spaces.Dict([(key, converted_space(part)) for key, part in parts.items()])
    if type(parts) in (list, tuple):
        return spaces.Tuple([converted_space(part) for part in parts])
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "n"):
        binary = "Binary" in type(space).__name__ or bool(getattr(space, "shape", None))
        return spaces.MultiBinary(space.n) if binary else spaces.Discrete(space.n, start=getattr(space, "start", 0))
    shape = getattr(space, "shape", None)
    if shape is None and not hasattr(space, "low"):
        raise InputError(f"The environment's space {space!r} is of no known kind. Use one from gymnasium.spaces.")
    shape = np.shape(space.low) if shape is None else tuple(map(int, shape))
    dtype: Any = getattr(space, "dtype", None) or np.float32
    low, high = getattr(space, "low", -np.inf), getattr(space, "high", np.inf)
    bounds = (np.full(shape, each, dtype if np.isfinite(each).all() else np.float32) for each in (low, high))
    return spaces.Box(next(bounds), next(bounds), dtype=dtype)
