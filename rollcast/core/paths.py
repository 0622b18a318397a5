"""Values inside `info` and observations, named by path, such as `/rand/mass`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast.core.arrays import as_array, is_tensor

LONGEST_VECTOR = 64  # longer arrays are pictures or scans, not values to tabulate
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


def plain_values(tree: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Every number, truth value and text under `tree`, with its path. The rest is left out."""
    if is_tensor(tree):
        tree = as_array(tree)
    if isinstance(tree, np.ndarray) and tree.size > LONGEST_VECTOR:
        return
    if isinstance(tree, np.ndarray | np.generic):
        tree = tree.item() if tree.size == 1 else tree.tolist()
    if isinstance(tree, str | int) or (isinstance(tree, float) and math.isfinite(tree)):
        yield name, tree
    elif depth < DEEPEST and (isinstance(tree, Mapping) or (_is_sequence(tree) and len(tree) <= LONGEST_VECTOR)):
        for key, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from plain_values(part, f"{name}/{key}" if name else str(key), depth + 1)


@dataclass(frozen=True)
class Selector:
    """`[start:][obs:]PATH`: all values under a path, of `info` or the observation, at the end or the start."""

    at_start: bool
    observed: bool
    path: str

    @classmethod
    def parse(cls, text: str) -> "Selector":
        rest = text.removeprefix("start:")
        return cls(rest != text, rest.startswith("obs:"), rest.removeprefix("obs:"))

    @property
    def name(self) -> str:
        return "start:" * self.at_start + "obs:" * self.observed + self.path.strip("/")

    def read(self, info: Any, observation: Any) -> dict[str, Any]:
        found = lookup(observation if self.observed else info, self.path)
        prefix = "start:" * self.at_start + "obs:" * self.observed
        return {prefix + name: value for name, value in plain_values(found, self.path.strip("/"))}
