"""Environments with Brax's interface, which MuJoCo Playground's have too."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from rollcast.core.errors import InputError, RunError
from rollcast.envs.functional.interface import FunctionalEnv, Step, space_of
from rollcast.private.playground import configured
from rollcast.standalone.objects import layers

REFUSED_WRAPPERS = ("VmapWrapper", "AutoResetWrapper")  # as the ends of their names


class BraxEnv(FunctionalEnv):
    """`reset(key)` gives a state with `obs`, `reward` and `done`, and `step(state, action)` the next one."""

    has_physics = True

    def __init__(self, env: Any, max_steps: int | None, repeats_actions: bool = True) -> None:
        """Brax's wrappers repeat actions themselves. MuJoCo Playground leaves its `action_repeat` to the trainer."""
        while type(env).__name__.endswith("AutoResetWrapper"):  # it would hide each final observation
            env = env.env
        for name in (type(layer).__name__ for layer in layers(env)):
            if name.endswith(REFUSED_WRAPPERS):
                raise InputError(f"Rollcast batches and resets a JAX environment itself. Build it without {name}.")
        super().__init__(env)
        has_wrapper = hasattr(env, "action_repeat")
        self._repeat = configured(env, "action_repeat") or 1 if repeats_actions and not has_wrapper else 1
        acted = spaces.Box(-1, 1, (env.action_size,), np.float32)
        self.spaces = space_of(self.measure(acted)), acted
        length, repeat = getattr(env, "episode_length", None), getattr(env, "action_repeat", self._repeat)
        if not isinstance(length, int):
            length = max_steps * repeat if max_steps else configured(env, "episode_length")
        self.step_limit = length and -(-length // repeat)
        self.frame_rate = 1 / float(env.dt * repeat) if hasattr(env, "dt") else None

    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        state = self.env.reset(key)
        return state, state.obs

    def step(self, key: jax.Array, state: Any, action: Any, params: Any) -> Step:
        def step_once(state: Any, _: None) -> tuple[Any, Any]:
            state = self.env.step(state, action)
            return state, state.reward

        state, reward = step_once(state, None)
        if self._repeat > 1:  # as its trainers do, which look at `done` only after the last
            state, rewards = jax.lax.scan(step_once, state, length=self._repeat - 1)
            reward += rewards.sum(axis=0)
        info = {**getattr(state, "info", {}), **getattr(state, "metrics", {})}
        truncated = info.get("truncation", 0) != 0
        return Step(state, state.obs, reward, (state.done != 0) & ~jax.numpy.bool(truncated), truncated, info)

    def render(self, state: Any, observation: Any, params: Any, args: Mapping[str, Any]) -> Any:
        if not hasattr(self.env, "render"):
            raise RunError("The environment has no render(). Add a render(states) that returns a list of RGB arrays.")
        return self.env.render([getattr(state, "pipeline_state", state)], **args)[0]
