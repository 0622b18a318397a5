"""`FunctionalEnv`: one form for the JAX environments of gymnax, Brax and MuJoCo Playground."""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from rollcast import usercode
from rollcast.data.layout import ActionLayout, Spaces
from rollcast.errors import InputError, RunError
from rollcast.private.libraries import configured
from rollcast.standalone.objects import layers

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
REFUSED_WRAPPERS = ("VmapWrapper", "AutoResetWrapper")  # as the ends of their names


class Step(NamedTuple):
    """What one step of one environment gives. The state and the observation are the true ones, even at an end."""

    state: Any
    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Mapping[str, Any]


class FunctionalEnv(ABC):
    """`reset` and `step` are pure functions of one environment, so JAX can batch and compile them."""

    spaces: Spaces
    shapes: Any  # of a state and an observation, with types that hold them at every step
    params: Any = ()  # arrays that both take, and whose values can change without a new compilation
    step_limit: int | None = None  # the environment's own
    frame_rate: float | None = None
    has_physics = False  # a step runs a physics engine, and so takes long on a CPU
    draws_from_step_keys = False  # or it carries its random key in its state

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        """Gives the state and the observation."""

    @abstractmethod
    def step(self, key: jax.Array, state: Any, action: Any, params: Any) -> Step: ...

    @abstractmethod
    def render(self, state: Any, observation: Any, params: Any, args: Mapping[str, Any]) -> Any:
        """An image of a state, which is given as NumPy arrays."""

    def measure(self, action_space: Space[Any]) -> Any:
        """Sets `shapes`, and gives the observation's. A value may begin as an integer, and become a float later."""
        key, layout = jax.random.PRNGKey(0), ActionLayout(action_space)
        action = layout.row(layout.tree(layout.blank(1)), 0)
        shapes = jax.eval_shape(self.reset, key, self.params)
        while True:
            step = jax.eval_shape(self.step, key, shapes[0], action, self.params)
            if math.prod(step.reward.shape) != 1:
                raise InputError(f"step() gives a reward of the shape {step.reward.shape}. Combine it into one number.")
            if len({jax.tree.structure(each) for each in (shapes, (step.state, step.observation))}) > 1:
                raise InputError("The state has other keys after step() than after reset(). Set them all in reset().")
            before = shapes
            shapes = jax.tree.map(_wider, shapes, (step.state, step.observation))
            if [leaf.dtype for leaf in jax.tree.leaves(before)] == [leaf.dtype for leaf in jax.tree.leaves(shapes)]:
                self.shapes = shapes
                return shapes[1]


def _wider(first: Any, second: Any) -> Any:
    dtype = first.dtype if first.dtype == second.dtype else jax.numpy.promote_types(first.dtype, second.dtype)
    return jax.ShapeDtypeStruct(first.shape, jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True))  # type: ignore[no-untyped-call]


def space_of(shapes: Any) -> Space[Any]:
    """An unbounded space for arrays of these shapes and types."""
    if isinstance(shapes, Mapping):
        return spaces.Dict({key: space_of(part) for key, part in shapes.items()})
    if isinstance(shapes, tuple):
        return spaces.Tuple(map(space_of, shapes))
    dtype = np.dtype(shapes.dtype)
    limits = np.iinfo(dtype) if dtype.kind in "iu" else None
    low, high = (limits.min, limits.max) if limits else (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, shapes.shape, dtype.type)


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
        observed = convert(env.observation_space(params))
        acted = convert(env.action_space(params))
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
        drawing = usercode.require("gymnax.visualize.vis_gym", "A video of gymnax")
        env = self._gymnasium_env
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
        length = getattr(env, "episode_length", None)
        repeat = getattr(env, "action_repeat", self._repeat)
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
