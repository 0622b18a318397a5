"""Checksums of the user's code as it is loaded, and of the values that it reads. None of that code is run.

Comments, layout, and whatever else stands in the same file do not count.
"""

import argparse
import dataclasses
import dis
import functools
import hashlib
import itertools
import math
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rollcast.core.arrays import as_array, is_tensor
from rollcast.core.secrets import is_secret_name
from rollcast.standalone.objects import LONGEST_CONTAINER, attributes, is_users_code, variables_of, walk

MOST_VALUES, MOST_DEPTH, MOST_SETTINGS = 500_000, 40, 200
MOST_ELEMENTS, MOST_BUILT_ELEMENTS = 2**24, 2**16  # of one array. A larger one is sampled evenly
WEIGHTS_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".onnx", ".zip", ".msgpack")
DATA_SUFFIXES = (*WEIGHTS_SUFFIXES, ".npy", ".npz", ".pkl", ".json", ".yaml", ".yml", ".toml", ".xml", ".urdf")
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, PurePath, np.generic)
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def digest(*texts: object) -> str:
    return hashlib.sha256(repr(texts).encode(errors="replace")).hexdigest()[:16]


def _array_digest(array: Any, most: int) -> str:
    sample = as_array(array.reshape(-1)[:: math.prod(array.shape) // most | 1])
    data = re.sub(" at 0x\\w+", "", repr(sample.tolist())).encode() if sample.dtype.hasobject else sample.tobytes()
    return digest(tuple(array.shape), hashlib.sha256(data).hexdigest())


def _readable_digest(array: Any, most: int) -> str:
    try:
        return _array_digest(array, most)
    except Exception:  # such as a sparse tensor, or a layer that is not yet built
        return ""


def arrays_of(built: Any) -> dict[str, str]:
    """By path, a digest of each array and tensor that an object holds."""
    arrays = ((path, part) for path, part in walk(built, into_closures=True) if hasattr(type(part), "__dlpack__"))
    return {path: _readable_digest(array, MOST_BUILT_ELEMENTS) for path, array in arrays}


def _short_name(definition: Any) -> str:
    """A method goes by its class."""
    return str(definition.__qualname__.rpartition("<locals>.")[2].partition(".")[0])


class Definitions:
    """All of the user's code that some objects can reach, and the values that it reads, as digests by name."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._words, self._assigned = set[str](), set[str]()  # the names that the code uses, and those that it sets
        self._instructions: dict[CodeType, str] = {}
        self.imports = set[tuple[str, Path]]()  # what functions import, each with the function's folder
        for is_last in (False, True):  # the first reading only finds those names
            self._is_last, self._room = is_last, MOST_VALUES
            self._found = {kind: defaultdict[str, set[str]](set) for kind in ("code", "values")}
            self._seen, self._waiting, self._folder = dict[int, Any](), deque[Any](), Path()
            self._ids = set[str]()
            self.files = set[Path]()  # of data or weights, which the code or its values may name
            for name, value in objects.items():
                self._add_value(name, value)
            while self._waiting:
                self._add_definition(self._waiting.popleft())
        self.code, self.values = (
            {name: digest(*sorted(each)) for name, each in found.items()} for found in self._found.values()
        )

    def _add_value(self, name: str, value: Any) -> None:
        text = self._text(value, ())
        is_code = isinstance(value, type | FunctionType | ModuleType | property | staticmethod | classmethod)
        self._found["code" if is_code else "values"][name].add(text)

    def _add_definition(self, definition: type | FunctionType) -> None:
        name = _short_name(definition)
        if isinstance(definition, type):
            self._found["code"][name].add(self._text(definition.__bases__, ()))
        else:
            self._folder = Path(definition.__code__.co_filename).parent
            defaults = self._text((definition.__defaults__, definition.__kwdefaults__), ())
            self._found["code"][name].add(
                digest(definition.__name__, self._code(definition.__code__, definition.__doc__), defaults)
            )
        for variable in variables_of(definition):
            value = variable.get()
            is_state = variable.name in self._assigned and isinstance(value, _PLAIN)
            if variable.name == "defaults" or is_state or is_secret_name(variable.name):
                continue
            if (
                isinstance(value, FunctionType | property | staticmethod | classmethod)
                and variable.holder is definition
            ):
                self._found["code"][name].add(self._text(value, ()))
            else:
                self._add_value(f"{name}.{variable.name}" if variable.holder is definition else variable.name, value)

    def _code(self, code: CodeType, docstring: str | None = None) -> str:
        if code not in self._instructions:
            self._instructions[code] = digest(code.co_varnames, *self._read_instructions(code, docstring))
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._code(constant)
            elif constant is not docstring:
                self._text(constant, ())
        return self._instructions[code]

    def _read_instructions(self, code: CodeType, docstring: str | None) -> Iterator[tuple[str, Any]]:
        instructions = [each for each in dis.get_instructions(code) if each.opname not in ("NOP", "EXTENDED_ARG")]
        offsets = np.array([each.offset for each in instructions])
        self._words.update(code.co_names, code.co_varnames, (each for each in code.co_consts if isinstance(each, str)))
        for each in instructions:
            sets_state = each.opname == "STORE_ATTR" and code.co_name not in ("__init__", "__post_init__")
            if (
                sets_state
                or each.opname == "STORE_GLOBAL"
                or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
            ):
                self._assigned.add(each.argval)
            if each.opname == "IMPORT_NAME":
                self.imports.add((each.argval, self._folder))
            if each.opcode in _JUMPS:
                yield each.opname, int(offsets.searchsorted(each.argval))
            elif each.opname == "KW_NAMES":
                yield each.opname, code.co_consts[each.arg or 0]
            elif isinstance(each.argval, CodeType):
                yield each.opname, self._code(each.argval)
            else:
                yield each.opname, sorted(map(repr, each.argval)) if isinstance(each.argval, frozenset) else each.argval

    def _text(self, value: Any, above: tuple[int, ...], in_library: bool = False) -> str:
        """Equal for equal values. Of a library's object, only arrays and the user's own parts count."""
        self._room -= 1
        if isinstance(value, _PLAIN):
            self._follow_name(value)
            return "" if in_library else repr(value)
        if id(value) in above or len(above) > MOST_DEPTH or self._room < 0:
            return ""
        if isinstance(value, type | FunctionType) and is_users_code(value):
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._waiting.append(value)
            return _short_name(value)
        if isinstance(value, np.ndarray) or is_tensor(value):
            return _readable_digest(value, MOST_ELEMENTS) if self._is_last else ""
        if isinstance(value, type | ModuleType):
            return "" if in_library else value.__name__.rpartition(".")[2] * (not isinstance(value, ModuleType))
        named, in_library = self._parts(value, in_library)
        texts = [(name, self._text(part, (*above, id(value)), in_library)) for name, part in named]
        texts = [each for each in texts if each[1]]
        kind = "" if in_library else self._text(type(value), above)
        return digest(kind, *sorted(texts)) if texts or kind else ""

    def _parts(self, value: Any, in_library: bool) -> tuple[list[tuple[str, Any]], bool]:
        """By name; and whether they are the insides of a library's object."""
        if isinstance(value, Mapping):
            items = list(itertools.islice(value.items(), self._longest))
            return [
                (key if isinstance(key, str) else self._text(key, ()), part) for key, part in self._read_ones(items)
            ], in_library
        if isinstance(value, list | tuple | deque | set | frozenset):
            parts = itertools.islice(value, self._longest)
            return [
                ("" if isinstance(value, set | frozenset) else str(n), part) for n, part in enumerate(parts)
            ], in_library
        if isinstance(value, EnvSpec):
            return self._parts_of_id(value), False
        if names := _HOLDERS.get(type(value)):
            return [(name, getattr(value, name)) for name in names], False
        own = attributes(value)
        if callable(getattr(type(value), "state_dict", None)) and "_modules" in own:  # a PyTorch module
            plain = [(name, part) for name, part in own.items() if not name.startswith("_") and name != "training"]
            layers = [(name, dict(own[name].items())) for name in ("_modules", "_parameters", "_buffers")]
            return [
                *self._settings(plain),
                *((f"{name}/{key}", part) for name, each in layers for key, part in each.items()),
            ], False
        if isinstance(value, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(value):
            return self._read_ones(self._settings(list(own.items()))), in_library and not is_users_code(type(value))
        if is_users_code(type(value)) and not isinstance(value, FunctionType):
            is_env = isinstance(value, gym.Env)
            return [
                each for each in self._settings(list(own.items())) if not (is_env and each[0] in self._assigned)
            ], False
        for path in own.values():
            self._follow_name(path)
        public = [(name, part) for name, part in own.items() if not name.startswith("_") or name == "__wrapped__"]
        if hasattr(value, "unwrapped"):  # the rest is the state of its last episode
            public = [(name, part) for name, part in public if name == "env"]
        return public, True

    def _parts_of_id(self, spec: EnvSpec) -> list[tuple[str, Any]]:
        """Nothing of an installed package's, whose version is recorded."""
        maker: Any = spec.entry_point
        if isinstance(maker, str):
            module, _, name = maker.partition(":")
            maker = getattr(sys.modules.get(module), name, None)
        is_own = isinstance(maker, type | FunctionType) and is_users_code(maker)
        return [("maker", maker), ("kwargs", spec.kwargs), ("limit", spec.max_episode_steps)] if is_own else []

    @property
    def _longest(self) -> int:
        return max(0, self._room) if self._is_last else LONGEST_CONTAINER

    def _settings(self, named: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        """Without the plain values that the code sets as it plays."""
        return [
            (name, part)
            for name, part in named
            if not (is_secret_name(name) or (name in self._assigned and isinstance(part, _PLAIN)))
        ]

    def _read_ones(self, named: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """Of a script's settings, the plain ones count only if the code names them. If it names none, all do."""
        named = [(name, part) for name, part in named if not is_secret_name(name)]
        if not self._is_last or len(named) > MOST_SETTINGS or self._words.isdisjoint(name for name, _ in named):
            return named
        return [(name, part) for name, part in named if name in self._words or not isinstance(part, _PLAIN)]

    def _follow_name(self, value: Any) -> None:
        if isinstance(value, str | PurePath) and str(value).endswith(DATA_SUFFIXES):
            self.files |= {Path(value), self._folder / value}
        elif isinstance(value, str) and value in gym.registry and value not in self._ids:  # for gymnasium.make
            self._ids.add(value)
            self._add_value(value, gym.registry[value])


# The attributes that say what these stand for.
_HOLDERS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
