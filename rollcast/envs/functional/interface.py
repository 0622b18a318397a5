"""`FunctionalEnv`: one form for the JAX environments of different libraries."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import Space, spaces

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

    def observation_shapes(self) -> Any:
        return jax.eval_shape(self.reset, jax.random.PRNGKey(0), self.params)[1]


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
