"""Looks inside the user's objects and functions, without running any of their code."""

from __future__ import annotations

import functools
import inspect
import logging
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

CONTAINERS = (dict, list, tuple, set, frozenset, deque)
LONGEST_CONTAINER = 1000  # a longer one is data, such as a Q-table, and is not looked into
LARGE_BYTES = 2**18  # a larger array is treated as model weights
MOST_OBJECTS = 20_000
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_ATOMS = (int, float, complex, str, bytes, type(None), np.ndarray, np.generic, logging.Logger)


class Opaque:
    """The base of Rollcast's objects that users' code may hold, and that a search does not enter."""


class Variable(NamedTuple):
    """A place outside any instance where code can keep a value: a global, a closure's cell, or a class attribute."""

    name: str
    holder: Any  # a dict of globals, or an object with the attribute `key`
    key: str

    def get(self) -> Any:
        return self.holder[self.key] if isinstance(self.holder, dict) else getattr(self.holder, self.key)

    def set(self, value: object) -> None:
        if isinstance(self.holder, dict):
            self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


def is_users_code(definition: object) -> bool:
    """Whether a function, class or module is no part of Python, Rollcast or an installed package."""
    if not (isinstance(definition, ModuleType) or hasattr(definition, "__module__")):  # such as SWIG's own types
        return False
    name = (definition.__name__ if isinstance(definition, ModuleType) else definition.__module__) or ""
    package = name.partition(".")[0]
    standard_modules = getattr(sys, "stdlib_module_names", sys.builtin_module_names)
    if package == __name__.partition(".")[0] or package in standard_modules:
        return False
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
    return not (file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file)


def layers(env: object) -> list[Any]:
    """An environment's wrappers from the outside in, and then the environment itself."""
    found = [env]
    while hasattr(inner := getattr(found[-1], "__dict__", {}).get("env"), "step") and len(found) < LONGEST_CONTAINER:
        found.append(inner)
    return found


def inner_objects(env: object) -> list[Any]:
    """Like `layers`, and then on into the simulator that an adapter holds, as Shimmy's holds dm_control's."""
    found = layers(env)
    inner = getattr(found[-1], "__dict__", {}).get("_env")
    return found + inner_objects(inner) if hasattr(inner, "step") and inner not in found else found


def attributes(value: object) -> dict[str, Any]:
    """An instance's own attributes, from its dict and its slots."""
    found = dict(getattr(value, "__dict__", {})) if type(value).__dictoffset__ else {}
    if hasattr(type(value), "__slots__"):
        for kind in type(value).__mro__:
            for name, member in vars(kind).items():
                if inspect.ismemberdescriptor(member) and not name.startswith("__") and hasattr(value, name):
                    found[name] = getattr(value, name)
    return found


def parts(value: object) -> Iterator[tuple[str, Any]]:
    """What an object or a container holds directly, by name."""
    if isinstance(value, (*_ATOMS, Opaque, ModuleType, type, FunctionType)):
        return
    if isinstance(value, MethodType):
        yield "self", value.__self__
        yield "function", value.__func__
        return
    if isinstance(value, functools.partial):
        yield from (("function", value.func), ("args", value.args), ("keywords", value.keywords))
    elif isinstance(value, CONTAINERS) and len(value) <= LONGEST_CONTAINER:
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        yield from ((key if isinstance(key, str) else str(place), part) for place, (key, part) in enumerate(items))
    yield from attributes(value).items()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def variables_of(code: object) -> Iterator[Variable]:
    """The variables that one of the user's functions or classes refers to. Any other value has none."""
    if not (isinstance(code, (type, FunctionType)) and is_users_code(code)):
        return
    for name, value in vars(code).items():
        if not name.startswith("__") or isinstance(value, FunctionType):
            # To read a user's descriptor from its class would run its code.
            runs_code = hasattr(type(value), "__get__") and is_users_code(type(value))
            yield Variable(name, {name: value} if runs_code else code, name)
    if isinstance(code, type):
        return
    yield from (Variable("defaults", code, key) for key in ("__defaults__", "__kwdefaults__"))
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or ()):
        try:
            cell.cell_contents  # noqa: B018 - an empty cell raises
        except ValueError:
            continue
        yield Variable(name, cell, "cell_contents")
    names = list(dict.fromkeys(_names_in(code.__code__)))
    imported = [code.__globals__.get(name) for name in names]
    modules = [vars(each) for each in imported if isinstance(each, ModuleType) and is_users_code(each)]
    for namespace in (code.__globals__, *modules):
        yield from (Variable(name, namespace, name) for name in names if name in namespace)


def _captured(value: object) -> Iterator[tuple[str, Any]]:
    """What one of the user's closures, or a paused Python generator, holds."""
    if isinstance(value, GeneratorType) and value.gi_frame:
        yield from list(value.gi_frame.f_locals.items())
    yield from ((each.name, each.get()) for each in variables_of(value) if each.key == "cell_contents")


def walk(root: object, through_code: bool = False, into_closures: bool = False) -> Iterator[tuple[str, Any]]:
    """Every object that `root` holds, nearest first, with a path that is the same in every process.

    With `through_code`, it also follows the variables of the user's functions and classes. A path then starts
    again at the variable's name.
    """
    waiting, seen = deque([("", root)]), {id(root): root}
    while waiting and len(seen) < MOST_OBJECTS:
        path, value = waiting.popleft()
        yield path, value
        following = [(f"{path}/{name}", part) for name, part in parts(value)]
        if into_closures and (not through_code or isinstance(value, GeneratorType)):
            following += [(f"{path}/{name}", part) for name, part in _captured(value)]
        if through_code:
            following += [(variable.name, variable.get()) for variable in variables_of(value)]
            classes = value.__mro__ if isinstance(value, type) else [type(value)]
            following += [(kind.__name__, kind) for kind in classes if is_users_code(kind)]
        for name, part in following:
            if not isinstance(part, (int, float, str)) and id(part) not in seen:
                seen[id(part)] = part  # held, so that its id is not used again
                waiting.append((name, part))
    yield from waiting
