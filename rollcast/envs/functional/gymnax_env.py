"""gymnax's environments."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from rollcast import usercode
from rollcast.core.errors import InputError, RunError
from rollcast.envs.functional.interface import FunctionalEnv, Step, space_of

GRID_FRAME_RATE = 10
CELL_PIXELS = 24  # for each cell of a MinAtar grid
# One for no object, and one for each of a MinAtar game's channels.
CELL_COLOURS = np.array(
    [
        *((0, 0, 0), (230, 159, 0), (86, 180, 233), (0, 158, 115), (240, 228, 66), (0, 114, 178)),
        *((213, 94, 0), (204, 121, 167), (255, 255, 255), (150, 150, 150), (120, 80, 40)),
    ],
    np.uint8,
)


class GymnaxEnv(FunctionalEnv):
    """Adapts a gymnax environment. It may be wrapped, as long as it keeps gymnax's interface."""

    draws_from_step_keys = True

    def __init__(self, env: Any, params: Any) -> None:
        super().__init__(env)
        gymnax = usercode.require("gymnax.environments", "The environment")
        self._is_unwrapped = type(env).step is gymnax.environment.Environment.step and hasattr(env, "is_truncated")
        self.param_names = {each.name for each in dataclasses.fields(params) if each.metadata.get("pytree_node", True)}
        self.params = self.as_arrays(params)
        self.step_limit = int(getattr(params, "max_steps_in_episode", 0)) or None
        convert = gymnax.spaces.gymnax_space_to_gym_space
        observed, acted = convert(env.observation_space(params)), convert(env.action_space(params))
        shapes = self.measure(acted)
        if not hasattr(shapes, "shape") or (observed.shape, observed.dtype) != (shapes.shape, shapes.dtype):
            observed = space_of(shapes)  # several of gymnax's own declare another shape or type than they give
        self.spaces = observed, acted
        self.frame_rate = self._gymnasium_env.metadata["render_fps"] if self._is_classic_control else GRID_FRAME_RATE

    def as_arrays(self, params: Any) -> Any:
        for name in self.param_names:
            if isinstance(value := getattr(params, name), str):
                raise InputError(f"The parameter {name} takes a number, not {value!r}. Check --env-arg.")
        return jax.tree.map(lambda value: jnp.asarray(np.asarray(value)), params)

    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        observation, state = self.env.reset(key, params)
        return state, observation

    def step(self, key: jax.Array, state: Any, action: Any, params: Any) -> Step:
        if self._is_unwrapped:  # as its `step` does, but for the reset at an episode's end
            observation, state, reward, terminated, info = self.env.step_env(
                jax.random.split(key)[0], state, action, params
            )
            return Step(state, observation, reward, terminated, self.env.is_truncated(state, params), info)
        result = self.env.step(key, state, action, params)
        if len(result) != 6 or "final_observation" not in result[5]:
            raise InputError(
                "step() must give six values, with final_observation in its info, as in gymnax 1.1. "
                "Upgrade gymnax, or the wrapper that changes them."
            )
        _, next_state, reward, terminated, truncated, info = result
        # At an end, that state is the next episode's. The one before stands in for the last frame.
        next_state = jax.tree.map(lambda old, new: jnp.where(terminated | truncated, old, new), state, next_state)
        return Step(next_state, info["final_observation"], reward, terminated, truncated, info)

    @property
    def _is_classic_control(self) -> bool:
        return type(self.env).__module__.startswith("gymnax.environments.classic_control")

    def render(self, state: Any, observation: Any, params: Any, args: Mapping[str, Any]) -> Any:
        if self._is_classic_control:
            return self._draw_classic_control(state, params)
        if type(self.env).__module__.startswith("gymnax.environments.minatar"):
            channels = (observation != 0) * np.arange(1, observation.shape[-1] + 1)
            return CELL_COLOURS[channels.max(axis=-1)].repeat(CELL_PIXELS, axis=0).repeat(CELL_PIXELS, axis=1)
        if not hasattr(type(self.env), "render"):
            raise RunError("The environment has no render(). Add a render(state, params) that returns an RGB array.")
        drawn = self.env.render(state, params, **args)
        figure = getattr(drawn[0] if isinstance(drawn, tuple) else drawn, "figure", None)  # most draw with Matplotlib
        return _pixels_of(figure) if figure else drawn

    @functools.cached_property
    def _gymnasium_env(self) -> Any:
        """gymnax's classic tasks are drawn by Gymnasium's environments of the same names."""
        env = gym.make(self.env.name, render_mode="rgb_array").unwrapped
        env.reset(seed=0)
        return env

    def _draw_classic_control(self, state: Any, params: Any) -> Any:
        drawing, env = usercode.require("gymnax.visualize.vis_gym", "A video of gymnax"), self._gymnasium_env
        drawing.set_gym_params(env, self.env.name, params)
        env.state, env.last_u = drawing.get_gym_state(state, self.env.name), getattr(state, "last_u", None)
        return env.render()


def _pixels_of(figure: Any) -> Any:
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    pyplot.close(figure)
    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
