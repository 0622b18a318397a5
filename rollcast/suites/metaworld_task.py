"""One task of a Meta-World benchmark, played as `metaworld.evaluation` plays it, at a goal that is given."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import gymnasium


@functools.lru_cache(None)
def _benchmark(name: str, seed: int) -> Any:
    """It takes seconds to draw its goals."""
    return getattr(importlib.import_module("metaworld"), name)(seed=seed)


class Task(gymnasium.Wrapper):
    """An episode ends at its first success. Further arguments are for the task's class, such as `camera_name`."""

    def __init__(self, benchmark: str, task: str, goal_seed: int, render_mode: str | None = None, **args: Any) -> None:
        tasks = _benchmark(benchmark, goal_seed)
        super().__init__(tasks.train_classes[task](render_mode=render_mode, **args))
        self._goals = [each for each in tasks.train_tasks if each.env_name == task]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        simulator: Any = self.env
        simulator.set_task(self._goals[(options or {}).get("goal", 0)])
        return simulator.reset()

    def step(self, action: object) -> Any:
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, info["success"] == 1, truncated, info
