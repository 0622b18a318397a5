"""Copies of an environment that was built already.

Gymnasium's EzPickle builds a copy anew from the constructor's arguments, and so loses what the user has set since.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import logging
import random
from collections.abc import Container, Iterable, Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Tuple

import numpy as np

from .errors import InputError
from .objects import CONTAINERS, MOST_OBJECTS, attributes, is_users_code, parts, walk
from .views import copy_views, linked_views

_ATOMS = (int, float, str, type(None), np.generic, enum.Enum, PurePath, logging.Logger)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_BOX2D_FIELDS = {"b2World": ("gravity",), "b2FixtureDef": ("friction", "density", "restitution", "isSensor")}
Place = Tuple[Any, ...]  # the attributes and keys that lead to it from the environment
LOST = (
    "The simulator builds itself anew when it is copied for a slot, and would lose what was set as its `{name}`. "
    "Give a function that builds the environment and makes that change."
)


class _Attribute:
    """Stands for an attribute of whichever environment gets the settings. With no name, it stands for that itself."""

    def __init__(self, name: str) -> None:
        self.name = name


class EnvSettings(NamedTuple):
    """All that may have been set in an environment, in a form that can be pickled."""

    values: dict[str, Any]  # numbers, texts, spaces and MuJoCo's model
    objects: dict[Place, Any]  # those that hold nothing of a simulator's but these:
    attributes: list[_Attribute]
    box2d: dict[tuple[str, str], Any]  # by attribute and field
    functions: dict[str, str]  # the names of the user's own, which hold the environment and cannot be copied


def copy_of_env(env: object) -> Any:
    memo: dict[int, Any] = {}
    copy_views(linked_views(value for _, value in walk(env)), memo)
    duplicate = copy.deepcopy(env, memo)
    restore_copies(filter(is_built_anew, memo.get(id(memo), ())), memo)  # there deepcopy lists all that it has copied
    return duplicate


def restore_copies(originals: Iterable[object], memo: dict[int, Any]) -> None:
    """For environments that a deep copy has built anew. `memo` is that copy's."""
    for original in originals:
        if memo.get(id(original), original) is not original:
            restore(memo[id(original)], settings_of(original))


def is_built_anew(value: object) -> bool:
    return getattr(getattr(type(value), "__setstate__", None), "__qualname__", "") == "EzPickle.__setstate__"


def settings_of(env: object) -> EnvSettings:
    own = vars(env)
    values = {name: value for name, value in own.items() if _is_plain(value) or _is_a(value, "MjModel")}
    shared = {name: value for name, value in own.items() if name in values or _is_a(value, "MjData")}
    mutable = {name: value for name, value in shared.items() if not isinstance(value, (*_ATOMS, tuple))}
    stand_ins = {id(value): _Attribute(name) for name, value in mutable.items()}
    stand_ins[id(env)] = _Attribute("")
    try:
        objects = copy.deepcopy(_copyable_parts(env, stand_ins), dict(stand_ins))
    except RecursionError:  # a large graph, which the constructor builds again
        objects = {}
    return EnvSettings(
        values,
        objects,
        list(stand_ins.values()),
        dict(_box2d_settings(own)),
        {name: _name_of(own[name]) for name in own if (name,) not in objects and _is_patch(env, name)},
    )


def restore(env: object, settings: EnvSettings) -> None:
    """Arrays are written in place, since the simulator may hold them too. Raises InputError for what would be lost."""
    own = vars(env)
    for name, value in settings.values.items():
        if _is_a(own.get(name), "MjModel") and _is_a(value, "MjModel"):
            _restore_fields(own[name], value)
            _restore_fields(own[name].opt, value.opt)
        elif _is_plain(value) and _may_be_replaced(own.get(name)) and not _write_in_place(own.get(name), value):
            own[name] = copy.deepcopy(value)
    memo = {id(each): own.get(each.name) if each.name else env for each in settings.attributes}
    for place, value in copy.deepcopy(settings.objects, memo).items():
        _put(env, place, value)
    for (name, field), value in settings.box2d.items():
        if hasattr(own.get(name), field):
            setattr(own[name], field, value)
    for name, function in settings.functions.items():
        if _name_of(own.get(name)) != function:
            raise InputError(LOST.format(name=name))


def _box2d_settings(own: dict[str, object]) -> Iterator[tuple[tuple[str, str], object]]:
    for name, holder in own.items():
        for field in _BOX2D_FIELDS.get(type(holder).__name__, ()):
            value = getattr(holder, field)
            yield (name, field), tuple(value) if _is_a(value, "b2Vec2") else value


def _copyable_parts(env: object, shared: Container[int]) -> dict[Place, Any]:
    """Of a helper that cannot be copied whole, they are those of its attributes that can."""
    packages = {kind.__module__.partition(".")[0] for kind in type(env).__mro__} - {"builtins", "gymnasium"}
    found: dict[Place, tuple[Any, dict[int, Any]]] = {}
    kept: set[int] = set()
    entered: set[int] = set()
    waiting: list[tuple[Place, Any]] = [((name,), value) for name, value in vars(env).items() if not _is_plain(value)]
    for place, value in waiting:
        held = _held_by(value, shared)
        if id(value) in shared and len(place) == 1:
            continue
        if all(_can_be_copied(each, packages) for each in held.values()):
            found[place] = value, held
        elif not _can_be_copied(value, packages) or isinstance(value, MethodType):
            kept.update(held)  # it stays as it was built, and must go on holding the environment's own objects
        elif id(value) not in entered:
            entered.add(id(value))
            waiting += [((*place, key), part) for key, part in _members(value).items()]
    return {place: value for place, (value, held) in found.items() if kept.isdisjoint(held)}


def _members(holder: object) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return {key: part for key, part in holder.items() if isinstance(key, _ATOMS)}
    return dict(enumerate(holder)) if isinstance(holder, (list, tuple)) else attributes(holder)


def _put(env: object, place: Place, value: object) -> None:
    """Unless its holder is one that only `reset` or `render` makes."""
    holder: Any = functools.reduce(lambda outer, key: _members(outer).get(key), place[:-1], env)
    if isinstance(holder, dict) or (isinstance(holder, list) and place[-1] in _members(holder)):
        holder[place[-1]] = value
    elif isinstance(place[-1], str) and attributes(holder):
        object.__setattr__(holder, place[-1], value)


def _is_plain(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return _is_space(value) or isinstance(value, (*_ATOMS, np.ndarray))


def _is_space(value: object) -> bool:
    return _module_of(value).startswith(("gym.spaces", "gymnasium.spaces"))


def _module_of(value: object) -> str:
    return getattr(type(value), "__module__", "")  # SWIG's own types have none


def _is_a(value: object, kind: str) -> bool:
    return type(value).__name__ == kind


def _held_by(root: object, ends: Container[int]) -> dict[int, Any]:
    """It and all that it leads to, by id, without numbers and texts."""
    found: dict[int, Any] = {}
    waiting = [root]
    while waiting and len(found) < MOST_OBJECTS:
        value = waiting.pop()
        if not (isinstance(value, (*_ATOMS, type)) or _is_space(value) or id(value) in found or id(value) in ends):
            found[id(value)] = value
            waiting += [*(part for _, part in parts(value)), *_captured(value)]
            waiting += value if isinstance(value, dict) else ()
    return found


def _captured(value: object) -> list[Any]:
    cells = value.__closure__ or () if isinstance(value, FunctionType) else ()
    return [cell.cell_contents for cell in cells if cell != type(cell)()]


def _can_be_copied(value: object, packages: Container[str]) -> bool:
    """Another library's object may hold a handle, and an array may be a view of the simulator's memory."""
    if isinstance(value, np.ndarray):
        base = value.base
        return base is None or (isinstance(base, np.ndarray) and base.base is None and base.nbytes == value.nbytes)
    if isinstance(value, FunctionType):  # a deep copy leaves it as it is
        return all(isinstance(each, (*_ATOMS, type)) for each in _captured(value))
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType)
    if isinstance(value, (*CONTAINERS, *_GENERATORS, MethodType, SimpleNamespace, functools.partial, np.ufunc)):
        return True
    kind = type(value)
    is_pure_python = kind.__new__ is object.__new__
    return is_pure_python and (is_users_code(kind) or _module_of(value).partition(".")[0] in packages)


def _may_be_replaced(value: object) -> bool:
    """A closed environment has None where a new one has its window."""
    return _is_plain(value) or isinstance(value, (*CONTAINERS, FunctionType)) or is_users_code(type(value))


def _is_patch(env: object, name: str) -> bool:
    """Whether the attribute is a function from outside the environment's own methods, or stands in a method's place."""
    value = vars(env)[name]
    is_own = _name_of(value).startswith(tuple(f"{kind.__qualname__}." for kind in type(env).__mro__))
    is_method = isinstance(getattr(type(env), name, None), FunctionType)
    return not is_own and (is_method or (isinstance(value, FunctionType) and is_users_code(value)))


def _name_of(value: object) -> str:
    return getattr(value, "__qualname__", type(value).__qualname__)


def _restore_fields(own: object, original: object) -> None:
    for name in dir(original):
        value = getattr(original, name)
        if isinstance(value, (int, float)) and value != getattr(own, name):
            with contextlib.suppress(AttributeError):  # the size of a model that was compiled anew
                setattr(own, name, value)
        else:
            _write_in_place(getattr(own, name), value)


def _write_in_place(own: object, value: object) -> bool:
    """Says whether they were arrays of one kind."""
    if not (isinstance(own, np.ndarray) and isinstance(value, np.ndarray) and own.flags.writeable):
        return False
    fits = (own.shape, own.dtype) == (value.shape, value.dtype)
    if fits:
        own[...] = value
    return fits
