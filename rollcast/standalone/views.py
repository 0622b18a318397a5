"""NumPy arrays that share their memory, as `self.position = self.state[:2]` does. A copy or a pickle parts them."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any, Iterable, NamedTuple

import numpy as np


class View(NamedTuple):
    """Where an array lies in the memory of its base."""

    base: Any
    shape: tuple[int, ...]
    dtype: Any
    offset: int
    strides: tuple[int, ...]

    def array(self) -> Any:
        return np.ndarray(self.shape, self.dtype, self.base.ravel("K"), self.offset, self.strides)


def linked_views(values: Iterable[object]) -> dict[int, View]:
    """By id: the views among the values that share memory with another of them."""
    bases, by_base = {}, defaultdict(list)
    for value in values:
        base: Any = value
        if type(value) is np.ndarray and value.size:
            while type(base.base) is np.ndarray:
                base = base.base
            if base.flags.forc and not base.dtype.hasobject:
                bases[id(base)] = base
                by_base[id(base)].append(value)
    found = {}
    for key, arrays in by_base.items():
        arrays.sort(key=lambda each: each.ctypes.data)
        if any(map(np.may_share_memory, arrays, arrays[1:])):
            base = bases[key]
            for each in arrays:
                if each is not base:
                    found[id(each)] = View(
                        base, each.shape, each.dtype, each.ctypes.data - base.ctypes.data, each.strides
                    )
    return found


def copy_views(views: dict[int, View], memo: dict[int, Any]) -> None:
    """A deep copy with this `memo` then has the same views."""
    for key, view in views.items():
        memo[key] = view._replace(base=copy.deepcopy(view.base, memo)).array()
