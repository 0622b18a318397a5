"""A space as plain values, whether it is Gymnasium's, Gym's, or a stand-in with the same attributes."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from .errors import UsageError

LONGEST_TEXT = 2**16


def describe_space(space: Any) -> list[Any]:
    """The name of Gymnasium's class, and what `rollcast.core.spaces.build_space` needs in order to build it."""
    kind, parts = type(space).__name__, getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        return ["Dict", {key: describe_space(part) for key, part in parts.items()}]
    if type(parts) in (list, tuple):
        return ["Tuple", [describe_space(part) for part in parts]]
    if hasattr(space, "nvec"):
        return ["MultiDiscrete", {"nvec": space.nvec, "start": getattr(space, "start", None)}]
    if hasattr(space, "n"):
        if "Binary" in kind or getattr(space, "shape", None):
            return ["MultiBinary", {"n": space.n}]
        return ["Discrete", {"n": space.n, "start": getattr(space, "start", 0)}]
    if hasattr(space, "max_length") or getattr(getattr(space, "dtype", None), "kind", "") == "U":
        text = {"max_length": getattr(space, "max_length", LONGEST_TEXT), "min_length": getattr(space, "min_length", 0)}
        return ["Text", {**text, "charset": space.characters} if hasattr(space, "characters") else text]
    shape = getattr(space, "shape", None)
    if shape is None and not hasattr(space, "low"):
        raise UsageError(f"The environment's space {space!r} is of no known kind. Use one from gymnasium.spaces.")
    shape = np.shape(space.low) if shape is None else tuple(map(int, shape))
    dtype = np.dtype(getattr(space, "dtype", None) or np.float32)
    bounds = {"low": getattr(space, "low", -np.inf), "high": getattr(space, "high", np.inf)}
    arrays = {key: np.full(shape, each, dtype if np.isfinite(each).all() else float) for key, each in bounds.items()}
    return ["Box", {**arrays, "dtype": dtype.str}]


def space_holding(value: Any) -> Any:
    """A stand-in for a space that holds any value of this one's shape and type."""
    if isinstance(value, Mapping):
        return {key: space_holding(part) for key, part in value.items()}
    array = np.asarray(value)
    if array.dtype.kind in "fU":
        return SimpleNamespace(shape=array.shape, dtype=array.dtype)
    low, high = (0, 1) if array.dtype == bool else (np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    return SimpleNamespace(shape=array.shape, dtype=array.dtype, low=low, high=high)
