"""Arrays and values inside what environments give: tensors, joining across types, and paths such as `/rand/mass`."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast.data.records import Array

LONGEST_VECTOR = 64  # longer arrays are images or scans, not values to tabulate
DEEPEST = 8  # `info` may refer to itself


def is_tensor(value: object) -> bool:
    """Whether this is an array of PyTorch, JAX or a similar library."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)


def as_array(value: Any) -> Array:
    """Like `np.asarray`, but also for PyTorch tensors that need gradients or lie on a GPU, and for lists of them."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    elif isinstance(value, list | tuple) and any(hasattr(part, "detach") for part in value):
        value = [as_array(part) for part in value]
    return np.asarray(value)


def widened(column: Array, values: Array) -> Array:
    """The column, or a copy of it in a wider type if the values need one."""
    if column.dtype == values.dtype:
        return column
    if column.dtype.names:  # `np.result_type` gives a field that holds an array the first type's size
        return column if np.can_cast(values.dtype, column.dtype) else column.astype(values.dtype)
    mixes_text_and_numbers = (column.dtype.kind in "SU") != (values.dtype.kind in "SU")
    return column.astype(object if mixes_text_and_numbers else np.result_type(column, values), copy=False)


def _widest_type(pieces: Sequence[Array]) -> np.dtype[Any]:
    return functools.reduce(widened, (np.empty(0, dtype) for dtype in {piece.dtype for piece in pieces})).dtype


def joined(pieces: Sequence[Array]) -> Array:
    """End to end, in a type that holds them all."""
    return np.concatenate(pieces, dtype=_widest_type(pieces), casting="unsafe")


def stacked(rows: Sequence[Array]) -> Array:
    return joined(rows).reshape(len(rows), *rows[0].shape)


def lookup(tree: Any, path: str) -> Any:
    """The value at a path, or None."""
    if isinstance(tree, Mapping) and path in tree:
        return tree[path]
    if type(tree) is dict and path.isidentifier():  # the usual miss, which must be quick
        return None
    keys = [key for key in path.split("/") if key]
    if not keys:
        return tree
    if isinstance(tree, Mapping):
        for count in range(1, len(keys) + 1):  # a key may hold slashes itself
            key = "/".join(keys[:count])
            part = tree.get(int(key)) if key not in tree and key.isdecimal() else tree.get(key)
            if part is not None and (found := lookup(part, "/".join(keys[count:]))) is not None:
                return found
        return None
    tree = as_array(tree) if is_tensor(tree) else tree
    if keys[0].isdecimal() and _is_sequence(tree) and int(keys[0]) < len(tree):
        return lookup(tree[int(keys[0])], "/".join(keys[1:]))
    return None


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def plain_values(tree: object, name: str) -> Iterator[tuple[str, Any]]:
    """Every finite number, truth value and text under `tree`, with its path. The rest is left out."""
    return (pair for pair in _leaves(tree, name) if not isinstance(pair[1], float) or math.isfinite(pair[1]))


def _leaves(tree: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if is_tensor(tree):
        tree = as_array(tree)
    if isinstance(tree, np.ndarray) and tree.size > LONGEST_VECTOR:
        return
    if isinstance(tree, np.ndarray | np.generic):
        tree = tree.item() if tree.size == 1 else tree.tolist()
    if isinstance(tree, str | int | float):
        yield name, tree
    elif depth < DEEPEST and (isinstance(tree, Mapping) or (_is_sequence(tree) and len(tree) <= LONGEST_VECTOR)):
        for key, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(part, f"{name}/{key}" if name else str(key), depth + 1)


@dataclass(frozen=True)
class Selector:
    """`[start:|sum:][obs:]PATH`: all values under a path, of `info` or the observation.

    They are read at an episode's end, at its start, or after every step to be summed.
    """

    at_start: bool
    summed: bool
    observed: bool
    path: str

    @classmethod
    def parse(cls, text: str) -> "Selector":
        at_start, summed = text.startswith("start:"), text.startswith("sum:")
        rest = text.partition(":")[2] if at_start or summed else text
        return cls(at_start, summed, rest.startswith("obs:"), rest.removeprefix("obs:"))

    @property
    def name(self) -> str:
        when = "start:" if self.at_start else "sum:" if self.summed else ""
        where = "obs:" if self.observed else ""
        return when + where + self.path.strip("/")

    def read(self, info: object, observation: object) -> dict[str, Any]:
        """A sum gets no texts. It does get NaN, or it would pass over that step unseen."""
        found = lookup(observation if self.observed else info, self.path)
        path = self.path.strip("/")
        prefix = self.name.removesuffix(path)
        if self.summed:
            return {prefix + name: value for name, value in _leaves(found, path) if not isinstance(value, str)}
        return {prefix + name: value for name, value in plain_values(found, path)}
