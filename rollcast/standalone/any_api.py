"""Gives Gymnasium's `reset` and `step` to an environment of any API, and finds its true score beneath wrappers."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from .errors import InputError
from .objects import layers
from .signatures import accepts, parameters, render_keywords

TOTAL_COST = "rollcast_total_cost"  # in `info`, where a step gives a cost beside its reward
RAW_RETURN = "rollcast_raw_return"
# By name, since Stable-Baselines3, CleanRL and others each have their own copy. A monitor marks
# the place where its author wants the score measured.
SCORE_MARKERS = ("ClipReward", "NormalizeReward", "Monitor", "RecordEpisodeStatistics")
LIFE_WRAPPER = "EpisodicLife"


class AnyApiEnv:
    """Converts whatever differs, call by call. Other attributes are read from the environment itself."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        metadata = dict(getattr(env, "metadata", None) or {})
        renamed = {"render_modes": metadata.get("render.modes"), "render_fps": metadata.get("video.frames_per_second")}
        self.metadata = {"render_modes": [], **{key: value for key, value in renamed.items() if value}, **metadata}
        self._takes_seed = _reset_takes(env, "seed")
        self._takes_options = _reset_takes(env, "options")
        self._total_cost, self._innermost = 0.0, layers(env)[-1]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return self.env.get_wrapper_attr(name) if hasattr(self.env, "get_wrapper_attr") else getattr(self.env, name)

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped if self._holds_gym_env() else self

    def _holds_gym_env(self) -> bool:
        return any(kind.__name__ == "Env" and kind.__module__.startswith("gym") for kind in type(self.env).__mro__)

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
        self._total_cost = 0.0
        result = self.env.reset(**keywords)
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: object) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        # An observation of Tuple(anything, Dict) looks the same.
        parts = getattr(self.observation_space, "spaces", self.observation_space)
        last = getattr(parts[1], "spaces", parts[1]) if isinstance(parts, (list, tuple)) and len(parts) == 2 else None
        return not (isinstance(last, Mapping) and last.keys() == result[1].keys())

    def step(self, action: object) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        if len(result) == 4:
            observation, reward, done, info = result
            truncated = bool(done and info and info.get("TimeLimit.truncated"))
            truncated = truncated or (not done and is_at_horizon(self._innermost))
            return observation, reward, bool(done) and not truncated, truncated, info or {}
        if len(result) == 6 and isinstance(result[5], Mapping):  # any other order cannot be known
            observation, reward, cost, terminated, truncated, info = result
            self._total_cost += float(np.sum(cost))
            info = {"cost": cost, **info, TOTAL_COST: self._total_cost}
            return observation, reward, terminated, truncated, info
        if len(result) != 5:
            raise InputError(
                f"step() gave {len(result)} values. Wrap the environment so that it gives five: "
                "(observation, reward, terminated, truncated, info)."
            )
        observation, reward, terminated, truncated, info = result
        return (
            observation,
            reward,
            terminated,
            truncated or (not terminated and is_at_horizon(self._innermost)),
            info or {},
        )

    def render(self, **keywords: object) -> Any:
        if not hasattr(self.env, "render"):
            raise NotImplementedError
        return self.env.render(**{**render_keywords(self.env), **keywords})

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def is_at_horizon(simulation: object) -> bool:
    """For robosuite's environments, which raise at any further step. In LIBERO's, `done` means only success."""
    own = getattr(simulation, "__dict__", {})
    return own.get("ignore_done") is False and bool(own.get("timestep", 0) >= own.get("horizon", np.inf))


def _reset_takes(env: object, keyword: str) -> bool:
    """Gym's wrappers take any keyword, and pass it on to an environment that may not."""
    for layer in layers(env):
        if keyword in parameters(layer.reset) or not accepts(layer.reset, keyword):
            return accepts(layer.reset, keyword)
    return True


class AddsUpRewards:
    """For a layer beneath the wrappers that change rewards, in any version of Gym."""

    env: Any
    total, over, _is_new = 0.0, False, True

    def reset(self, **keywords: object) -> Any:
        self.over, self._is_new = False, True  # the total stays, since a wrapper above may reset within its last step
        return self.env.reset(**keywords)

    def step(self, action: object) -> Any:
        result = self.env.step(action)
        self.total = (0.0 if self._is_new else self.total) + float(np.asarray(result[1], np.float64).sum())
        self.over, self._is_new = bool(result[-2] or (len(result) > 4 and result[-3])), False
        return result


class RewardSum(AddsUpRewards):
    """Stands in for the layer that it holds."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)


def insert_reward_sum(env: object) -> RewardSum | None:
    """None where no wrapper changes the score."""
    wrappers = layers(env)[:-1]
    for wrapper in wrappers:
        if type(wrapper).__name__.startswith(LIFE_WRAPPER) or vars(wrapper).get("terminal_on_life_loss"):
            raise InputError(
                "The environment ends an episode at each lost life, so returns would not be whole-game scores. "
                "Remove its EpisodicLife wrapper, or switch off terminal_on_life_loss."
            )
    marked = [wrapper for wrapper in wrappers if type(wrapper).__name__.startswith(SCORE_MARKERS)]
    if not marked:
        return None
    reward_sum = marked[-1].env = RewardSum(marked[-1].env)
    return reward_sum
