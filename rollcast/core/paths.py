"""Values inside `info` and observations, named by path, such as `/rand/mass`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast.core.arrays import as_array, is_tensor

LONGEST_VECTOR = 64  # longer arrays are images or scans, not values to tabulate
DEEPEST = 8  # `info` may refer to itself


def lookup(tree: Any, path: str) -> Any:
    """The value at a path, or None."""
    if isinstance(tree, Mapping) and path in tree:  # a flat key may hold slashes itself
        return tree[path]
    for key in filter(None, path.split("/")):
        if is_tensor(tree):
            tree = as_array(tree)
        if isinstance(tree, Mapping):
            tree = tree.get(key)
        elif key.isdigit() and _is_sequence(tree) and int(key) < len(tree):
            tree = tree[int(key)]
        else:
            return None
    return tree


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def plain_values(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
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

    def read(self, info: Any, observation: Any) -> dict[str, Any]:
        """A sum gets no texts. It does get NaN, or it would pass over that step unseen."""
        found, path = lookup(observation if self.observed else info, self.path), self.path.strip("/")
        prefix = self.name.removesuffix(path)
        if self.summed:
            return {prefix + name: value for name, value in _leaves(found, path) if not isinstance(value, str)}
        return {prefix + name: value for name, value in plain_values(found, path)}
