"""Plain data that copies of an environment or a policy would otherwise share: arguments, globals and counters."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from .objects import LARGE_BYTES, Variable, attributes, is_users_code, layers, variables_of, walk

_SCALARS = (bool, int, float, str, type(None))


def own_copy(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy of the dicts, lists, small arrays and plain records in a value. Large arrays and handles stay shared."""
    copies = {} if copies is None else copies
    if isinstance(value, _SCALARS) or id(value) in copies:
        return copies.get(id(value), value)
    if type(value) is tuple:
        return tuple(own_copy(part, copies) for part in value)
    if isinstance(value, np.ndarray):
        return value.copy() if value.nbytes <= LARGE_BYTES else value
    is_record = isinstance(value, SimpleNamespace) or _is_plain_dataclass(value)
    if not (is_record or isinstance(value, (dict, list, set, deque))):
        return value
    new: Any = copy.copy(value)
    copies[id(value)] = new
    if is_record:
        for name, part in attributes(value).items():
            object.__setattr__(new, name, own_copy(part, copies))
    elif isinstance(value, (dict, list)):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(part, _SCALARS) and (own := own_copy(part, copies)) is not part:
                new[key] = own
    return new


def _is_plain_dataclass(value: Any) -> bool:
    """One that pickles itself in its own way stands for something else."""
    kind: Any = type(value)
    return kind.__reduce__ is object.__reduce__ and dataclasses.is_dataclass(kind)


def all_variables(code: Any) -> list[Variable]:
    """The closures' cells, globals and class attributes that the user's code can reach."""
    reached = [value for _, value in walk(code, through_code=True) if not isinstance(value, enum.EnumMeta)]
    return list({(id(each.holder), each.key): each for part in reached for each in variables_of(part)}.values())


def _is_series(value: Any) -> bool:
    """Such as `itertools.count()` and `iter(starts)`. A Python generator cannot be copied."""
    return (
        isinstance(value, Iterator)
        and type(value).__module__ in ("itertools", "builtins")
        and not hasattr(value, "send")
    )


def _saved(value: Any) -> Any:
    return copy.deepcopy(value) if _is_series(value) else own_copy(value)


class SavedVariables:
    """The plain data in some variables, as it is now."""

    def __init__(self, variables: list[Variable]) -> None:
        self._saved: list[tuple[Variable, Any]] = []
        for variable in variables:
            value = variable.get()
            if isinstance(value, (int, float, dict, list, set, deque, np.ndarray)) or _is_series(value):
                with contextlib.suppress(Exception):  # Python may be unable to copy a series
                    self._saved.append((variable, _saved(value)))

    def restore(self, only_shrunk: bool = False) -> None:
        """With `only_shrunk`, just the dicts and lists that have lost items."""
        for variable, value in self._saved:
            now, is_container = variable.get(), isinstance(value, (dict, list))
            if only_shrunk and not _has_shrunk(now, value):
                continue
            if is_container and type(now) is type(value):  # in place, since other code may hold it too
                now.clear()
                (now.update if isinstance(now, dict) else now.extend)(own_copy(value))
            elif now is not value:
                variable.set(_saved(value))


def _has_shrunk(now: Any, before: Any) -> bool:
    if isinstance(now, dict) and isinstance(before, dict):
        return any(key not in now or _has_shrunk(now[key], part) for key, part in before.items())
    return isinstance(now, list) and isinstance(before, list) and len(now) < len(before)


def number_holders(env: Any) -> dict[str, Any]:
    """By path: those of an environment's layers that are the user's code, and the user's objects that they hold."""
    own = {str(place): layer for place, layer in enumerate(layers(env)) if is_users_code(type(layer))}
    held = ((f"{path}/{name}", part) for path, layer in own.items() for name, part in attributes(layer).items())
    return {**{path: part for path, part in held if is_users_code(type(part))}, **own}


def kept_numbers(env: Any) -> dict[str, Any]:
    """The numbers in those objects' attributes, and the lengths of their lists, by path."""
    return {
        f"{path}/{name}": len(value) if isinstance(value, (list, deque, dict, set)) else value
        for path, holder in number_holders(env).items()
        for name, value in attributes(holder).items()
        if isinstance(value, (int, float, np.number, list, deque, dict, set))
    }


def normalises_observations(env: Any) -> bool:
    """Whether a wrapper still updates running statistics, as Gymnasium's NormalizeObservation does."""
    wrappers = layers(env)[:-1]
    return any("obs_rms" in vars(each) and getattr(each, "update_running_mean", True) for each in wrappers)
