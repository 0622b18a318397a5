"""Wrappers for jobs that Gymnasium's own do not do."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast.core.errors import InputError
from rollcast.core.layout import Layout, nest, space_like
from rollcast.envs.raw_score import Env, Step
from rollcast.private.gymnasium import stop_frame_skipping

Wrapper = gym.Wrapper[Any, Any, Any, Any]


class StackFrames(Wrapper, gym.utils.RecordConstructorArgs):
    """Replaces the observation's entry at `path` with its last `size` values, oldest first.

    They lie along a new `axis`, or with `join` along one that exists. An episode starts with copies of
    its first value, or with zeros before it if `padding` is "zero".
    """

    def __init__(
        self, env: Env, path: str = "/", size: int = 4, axis: int = 0, join: bool = False, padding: str = "reset"
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, path=path, size=size, axis=axis, join=join, padding=padding)
        super().__init__(env)
        self._layout = Layout(env.observation_space)
        # A flat key may begin with a slash itself.
        places = {"/" + each.strip("/"): place for place, each in enumerate(self._layout.leaves)}
        self._place, leaves = places.get("/" + path.strip("/"), -1), [leaf for _, leaf in self._layout.leaves.values()]
        if self._place < 0 or not isinstance(leaf := leaves[self._place], spaces.Box):
            raise InputError(
                f"StackFrames needs the path of a Box, and {path!r} is not one. The paths are: {', '.join(places)}."
            )
        if type(size) is not int or not 1 <= size <= 1024 or padding not in ("reset", "zero"):
            raise InputError("StackFrames takes a size from 1 to 1024, and the padding 'reset' or 'zero'.")
        if type(axis) is not int or not -(axes := len(leaf.shape) + (not join)) <= axis < axes:
            raise InputError(f"StackFrames has no axis {axis!r} for the shape {leaf.shape}. Choose another.")
        self._axis, self._join, self._zeros, self._dtype = axis, join, padding == "zero", leaf.dtype
        self._frames: deque[Any] = deque(maxlen=size)
        low, high = (np.minimum(leaf.low, 0), np.maximum(leaf.high, 0)) if self._zeros else (leaf.low, leaf.high)
        dtype: Any = leaf.dtype
        leaves[self._place] = spaces.Box(self._stacked([low] * size), self._stacked([high] * size), dtype=dtype)
        self.observation_space = space_like(env.observation_space, iter(leaves))

    def _stacked(self, frames: Any) -> Any:
        return np.concatenate(frames, self._axis) if self._join else np.stack(frames, self._axis)

    def _observe(self, observation: Any) -> Any:
        parts = list(self._layout.parts(observation))
        frame = np.array(parts[self._place], self._dtype)  # a copy: the environment may reuse its array
        if not self._frames:
            self._frames.extend([np.zeros_like(frame) if self._zeros else frame] * (self._frames.maxlen or 0))
        self._frames.append(frame)
        parts[self._place] = self._stacked(self._frames)
        return nest(self._layout.space, iter(parts))

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        self._frames.clear()
        observation, info = self.env.reset(**keywords)
        return self._observe(observation), info

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._observe(observation), reward, terminated, truncated, info


class FlattenPaths(gym.ObservationWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Turns nested observations, and their space, into one dict with keys such as "/arm/joints"."""

    def __init__(self, env: Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self._layout = Layout(env.observation_space)
        if not self._layout.nested:
            raise InputError(f"FlattenPaths needs Dict or Tuple observations, not {env.observation_space}. Drop it.")
        self._paths = ["/" + path.lstrip("/") for path in self._layout.leaves]
        leaves = [leaf for _, leaf in self._layout.leaves.values()]
        self.observation_space = spaces.Dict(list(zip(self._paths, leaves, strict=True)))

    def observation(self, observation: Any) -> Mapping[str, Any]:
        return dict(zip(self._paths, self._layout.parts(observation), strict=True))


class _PressFire(Wrapper, gym.utils.RecordConstructorArgs):
    """Some games wait for FIRE at their start and after each lost life, and a policy may never press it."""

    def __init__(self, env: Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        game: Any = env.unwrapped
        self._fire, self._lives = game.get_action_meanings().index("FIRE"), 0

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        _, first = self.env.reset(**keywords)
        observation, _, _, _, info = self.env.step(self._fire)
        self._lives = info["lives"]
        return observation, first | info

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if info["lives"] < self._lives and not (terminated or truncated):
            observation, more, terminated, truncated, info = self.env.step(self._fire)
            reward = float(reward) + float(more)
        self._lives = info["lives"]
        return observation, reward, terminated, truncated, info


def atari(env: Env, stack: int = 4, clip_rewards: bool = True, **preprocessing: Any) -> Env:
    """The standard preprocessing. Other keywords go to Gymnasium's AtariPreprocessing."""
    game: Any = env.unwrapped
    if not hasattr(game, "ale"):
        raise InputError("The Atari wrapper is for ALE games, such as ALE/Breakout-v5. Drop it.")
    stop_frame_skipping(game)  # the preprocessing skips frames itself, as it must see the last two
    env = gym.wrappers.AtariPreprocessing(env, **preprocessing)
    env.metadata = env.metadata | {"render_fps": 60 / env.frame_skip}
    if "FIRE" in game.get_action_meanings() and isinstance(env.action_space, spaces.Discrete):
        env = _PressFire(env)
    if clip_rewards:  # records keep the score from beneath it
        env = gym.wrappers.ClipReward(env, -1, 1)
    return gym.wrappers.FrameStackObservation(env, stack) if stack > 1 else env
