"""`FunctionalEnv`: one form for the JAX environments of different libraries."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import Space, spaces

from rollcast.core.actions import ActionLayout
from rollcast.core.errors import InputError
from rollcast.core.layout import Spaces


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
        action, shapes = layout.row(layout.tree(layout.blank(1)), 0), jax.eval_shape(self.reset, key, self.params)
        while True:
            step = jax.eval_shape(self.step, key, shapes[0], action, self.params)
            if math.prod(step.reward.shape) != 1:
                raise InputError(f"step() gives a reward of the shape {step.reward.shape}. Combine it into one number.")
            if len({jax.tree.structure(each) for each in (shapes, (step.state, step.observation))}) > 1:
                raise InputError("The state has other keys after step() than after reset(). Set them all in reset().")
            before, shapes = shapes, jax.tree.map(_wider, shapes, (step.state, step.observation))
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
