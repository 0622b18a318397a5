"""Plain data that copies of an environment or a policy would otherwise share: arguments, globals and counters."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import dis
import enum
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from .objects import LARGE_BYTES, LONGEST_CONTAINER, Variable, attributes, is_users_code, layers, variables_of, walk

_SCALARS = (bool, int, float, str, type(None))
_NUMBERS = (int, float, np.number)
MOST_ADDED = 100_000  # to a container that grows with each episode


def own_copy(value: object, copies: dict[int, Any] | None = None) -> Any:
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


def _is_plain_dataclass(value: object) -> bool:
    """One that pickles itself in its own way stands for something else."""
    kind: Any = type(value)
    return kind.__reduce__ is object.__reduce__ and dataclasses.is_dataclass(kind)


def all_variables(code: object) -> list[Variable]:
    """The closures' cells, globals and class attributes that the user's code can reach."""
    reached = [value for _, value in walk(code, through_code=True) if not isinstance(value, enum.EnumMeta)]
    return list({(id(each.holder), each.key): each for part in reached for each in variables_of(part)}.values())


def _is_series(value: object) -> bool:
    """Such as `itertools.count()` and `iter(starts)`. A Python generator cannot be copied."""
    return (
        isinstance(value, Iterator)
        and type(value).__module__ in ("itertools", "builtins")
        and not hasattr(value, "send")
    )


def _saved(value: object) -> Any:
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

    def restore(self) -> None:
        for variable, value in self._saved:
            now, is_container = variable.get(), isinstance(value, (dict, list))
            if is_container and type(now) is type(value):  # in place, since other code may hold it too
                now.clear()
                (now.update if isinstance(now, dict) else now.extend)(own_copy(value))
            elif now is not value:
                variable.set(_saved(value))

    def keep_only_spoilt(self) -> bool:
        """Forgets all but the dicts and lists that have lost or changed an item. Says whether there are any."""
        self._saved = [(variable, value) for variable, value in self._saved if _is_spoilt(variable.get(), value)]
        return bool(self._saved)

    @contextlib.contextmanager
    def copies_in_place(self) -> Iterator[None]:
        originals = [variable.get() for variable, _ in self._saved]
        for variable, value in self._saved:
            variable.set(own_copy(value))
        try:
            yield
        finally:
            for (variable, _), original in zip(self._saved, originals):
                variable.set(original)


def _is_spoilt(now: object, before: object) -> bool:
    if isinstance(now, dict) and isinstance(before, dict):
        return any(
            key not in now or (now[key] is not part and isinstance(part, _SCALARS)) or _is_spoilt(now[key], part)
            for key, part in before.items()
        )
    return isinstance(now, list) and isinstance(before, list) and len(now) < len(before)


def build_from_own_variables(factory: object, build: Callable[[], Any]) -> Any:
    """For `lambda: Task(CONFIG)`. If the constructor changes that dict, the copy is built again from one of its own."""
    if not inspect.isfunction(factory) or _keeps_count(factory):
        return build()
    saved = SavedVariables(list(variables_of(factory)))
    env = build()
    if not saved.keep_only_spoilt():
        return env
    saved.restore()
    with contextlib.suppress(Exception):
        env.close()
    with saved.copies_in_place():
        return build()


def _keeps_count(factory: Any) -> bool:
    """Whether the function itself changes a container, as one does that gives each copy the next port."""
    stores = any(each.opname == "STORE_SUBSCR" for each in dis.get_instructions(factory))
    return stores or not {"pop", "update", "remove"}.isdisjoint(factory.__code__.co_names)


def number_holders(env: object, with_wrappers: bool) -> dict[str, Any]:
    """By path: those of an environment's layers that are the user's code, and the user's objects that they hold."""
    wrappers = len(layers(env)) - 1 if with_wrappers else 0
    own = {str(n): layer for n, layer in enumerate(layers(env)) if n < wrappers or is_users_code(type(layer))}
    held = ((f"{path}/{name}", part) for path, layer in own.items() for name, part in attributes(layer).items())
    return {**{path: part for path, part in held if is_users_code(type(part))}, **own}


def own_attributes(env: object, with_wrappers: bool = False) -> Iterator[tuple[Any, str, str]]:
    """Each of those objects with the name of one of its attributes, and a path for that.

    `with_wrappers` adds the wrappers of libraries.
    """
    for path, holder in number_holders(env, with_wrappers).items():
        yield from ((holder, name, f"{path}/{name}") for name in attributes(holder))


def kept_numbers(env: object) -> dict[str, Any]:
    """By path: the numbers in those attributes, and for a container or a small array its size and its numbers."""
    found: dict[str, Any] = {}
    for holder, name, path in own_attributes(env):
        value = getattr(holder, name)
        if isinstance(value, _NUMBERS):
            found[path] = value
        elif isinstance(value, np.ndarray) and value.nbytes <= LARGE_BYTES:
            found[path] = value.tobytes()
        elif isinstance(value, (list, deque, dict, set)):
            parts = itertools.islice(value.values() if isinstance(value, dict) else value, LONGEST_CONTAINER)
            found[path] = len(value), [part for part in parts if isinstance(part, _NUMBERS)]
    return found


def fast_forward(env: object, before: dict[str, Any], after: dict[str, Any], episodes: int) -> bool:
    """Moves on by so many episodes each count that one episode made rise. Says whether there was one."""
    moved = False
    for holder, name, path in list(own_attributes(env)):
        if path in before and path in after and before[path] != after[path]:
            with contextlib.suppress(Exception):  # it may have changed its type or its shape
                object.__setattr__(holder, name, _moved_on(getattr(holder, name), before[path], after[path], episodes))
                moved = True
    return moved


def _moved_on(value: Any, before: Any, after: Any, episodes: int) -> Any:
    """`before` and `after` are as `kept_numbers` gives them."""
    if isinstance(value, np.ndarray):
        before, after = (np.frombuffer(each, value.dtype).reshape(value.shape) for each in (before, after))
        return (value + episodes * _rise(before, after)).astype(value.dtype)
    if not isinstance(value, (list, deque, dict, set)):
        return type(value)(value + episodes * _rise(before, after))
    more = min(MOST_ADDED, episodes * (after[0] - before[0]))
    if isinstance(value, set):
        value.update(object() for _ in range(more))
    elif more and isinstance(value, dict):
        value.update(dict.fromkeys((object() for _ in range(more)), list(value.values())[-1]))
    elif more:
        value.extend([value[-1]] * more)  # type: ignore[union-attr]
    else:
        keys = value if isinstance(value, dict) else range(len(value))
        counts = [key for key in keys if isinstance(value[key], _NUMBERS)]
        for key, then, now in zip(counts, before[1], after[1]):
            value[key] = _moved_on(value[key], then, now, episodes)
    return value


def _rise(before: object, after: object) -> Any:
    """A rise by a fraction is more likely that of a running mean, which would level off."""
    rise = np.asarray(after, float) - before
    return np.where((rise > 0) & (rise % 1 == 0), rise, 0)


def normalises_observations(env: object) -> bool:
    """Whether a wrapper still updates running statistics, as Gymnasium's NormalizeObservation does."""
    wrappers = layers(env)[:-1]
    return any("obs_rms" in vars(each) and getattr(each, "update_running_mean", True) for each in wrappers)
