"""An environment that follows Dreamer's convention, as a Gymnasium one."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast.core.success import SUCCESS_KEYS
from rollcast.envs.old_api import converted_space
from rollcast.envs.raw_score import Step
from rollcast.standalone.spaces import space_holding


def is_dreamer_env(env: Any) -> bool:
    return isinstance(getattr(env, "act_space", None), Mapping) and hasattr(env, "step")


def resolved(observation: Any) -> Any:
    """Dreamer's environments may answer with a function that gives the observation."""
    return observation() if callable(observation) else observation


class FromDreamer(gym.Env[Any, Any]):
    """Adapts a Dreamer environment, which takes no seed. Observations keep all their keys."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, env: Any) -> None:
        self.source, self.render_mode = env, "rgb_array"
        self._latest, self._unused = resolved(env.reset()), True  # it shows the spaces, and begins the first episode
        self.observation_space = spaces.Dict({key: _holding(key, value) for key, value in self._latest.items()})
        self.action_space = spaces.Dict({key: converted_space(space) for key, space in env.act_space.items()})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if not self._unused:
            self._latest = resolved(self.source.reset())
        self._unused = False
        return self._latest, {}

    def step(self, action: Any) -> Step:
        seen = self._latest = resolved(self.source.step({key: np.asarray(value) for key, value in action.items()}))
        terminated = bool(seen["is_last"] and seen.get("is_terminal", True))
        info = {key: seen[key] for key in SUCCESS_KEYS if key in seen}
        return seen, seen.get("reward", 0.0), terminated, bool(seen["is_last"]) and not terminated, info

    def render(self) -> Any:
        return self.source.render() if hasattr(self.source, "render") else self._latest.get("image")

    def close(self) -> None:
        if hasattr(self.source, "close"):
            self.source.close()


def _holding(key: str, value: Any) -> spaces.Space[Any]:
    is_reward = key == "reward"  # it may begin as 0, and go on as 0.5
    return converted_space(space_holding(np.asarray(value, np.float64) if is_reward else value))
