"""NumPy arrays that share their memory, as `self.position = self.state[:2]` does. Plain copying unlinks them."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any, Iterable, Iterator, NamedTuple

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
    return {key: view for each in bases for key, view in _views_of(bases[each], by_base[each])}


def _views_of(base: Any, arrays: list[Any]) -> Iterator[tuple[int, View]]:
    if not any(each is base for each in arrays):  # it may be a whole data set, so only the bytes in use are taken
        if not (arrays := _overlapping(arrays)):
            return
        starts, stops = np.array(list(map(_bounds, arrays))).T - base.ctypes.data
        base = base.ravel("K").view(np.uint8)[starts.min() : stops.max()]
    for each in arrays:
        if each is not base:
            yield id(each), View(base, each.shape, each.dtype, each.ctypes.data - base.ctypes.data, each.strides)


def _bounds(array: Any) -> tuple[int, int]:
    """The addresses of its lowest byte, and of the one after its highest."""
    reaches = (np.array(array.shape, int) - 1) * np.array(array.strides, int)
    start = array.ctypes.data + int(reaches.clip(max=0).sum())
    return start, start + int(abs(reaches).sum()) + array.itemsize


def _overlapping(arrays: list[Any]) -> list[Any]:
    found = {}
    arrays = sorted(arrays, key=_bounds)
    for place, first in enumerate(arrays):
        for second in arrays[place + 1 :]:
            if not np.may_share_memory(first, second):  # by their bounds, so no later one does
                break
            if np.shares_memory(first, second):
                found.update({id(first): first, id(second): second})
    return list(found.values())


def copy_views(views: dict[int, View], memo: dict[int, Any]) -> None:
    """A deep copy with this `memo` then has the same views."""
    for key, view in views.items():
        memo[key] = view._replace(base=copy.deepcopy(view.base, memo)).array()
