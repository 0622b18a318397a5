"""Digests of files, of the user's code as it is loaded, and of the values that this reads."""

import argparse
import ast
import bisect
import contextlib
import dataclasses
import dis
import functools
import glob
import hashlib
import inspect
import itertools
import logging
import marshal
import math
import os
import re
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
from gymnasium.envs.registration import EnvSpec

from rollcast.data.arrays import as_array, is_tensor
from rollcast.options.secrets import is_secret
from rollcast.standalone.loading import parsing
from rollcast.standalone.objects import LONGEST_CONTAINER, attributes, is_users_code, variables_of

MOST_FILES, MOST_BYTES, BLOCKS = 10_000, 2**30, 64  # for each named path. Beyond the bytes, its files are sampled
WEIGHTS_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".onnx", ".zip", ".msgpack")
DATA_SUFFIXES = (".npy", ".npz", ".pkl", ".h5", ".csv", ".parquet", ".json", ".yaml", ".yml", ".toml", ".xml", ".urdf")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_READS_ALL_ATTRIBUTES = {"vars", "__dict__", "asdict", "astuple", "model_dump"}
MOST_ITEMS, MOST_DEPTH, NAMED_DEPTH = 200_000, 30, 3  # attributes down to the last have checksums of their own
MOST_ELEMENTS = 2**24  # of one array. A larger one is sampled evenly
MOST_BUILT_ELEMENTS = 2**16  # the same in a policy that was built, which is read again for each case
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, PurePath, np.generic)
_CONTAINERS = (Mapping, list, tuple, deque, set, frozenset)
_LIBRARIES_OF_MODELS = ("scipy", "sklearn")  # their objects' plain attributes say what they compute
_NO_BEHAVIOUR = ("builtins", "typing", "abc", "pydantic")  # of base classes that read no attribute themselves
# The attributes that say what these stand for.
_HOLDERS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
# As in a run's name: a Unix time, a date with its time of day, or a temporary folder's name.
_OF_ONE_PROCESS = re.compile(
    r"(?<!\d)([12]\d{9}(\.\d+)?|20\d\d-?\d\d-?\d\d[-_T ]?\d\d([-:]?\d\d){1,2})(?!\d)|(?<=/tmp)\w{8}\b"
)
Parts = list[tuple[str, Any]]


def digest(*texts: object) -> str:
    return hashlib.sha256(repr(texts).encode(errors="replace")).hexdigest()[:16]


def module_files(imports: Iterable[tuple[str, Path]]) -> Iterator[Path]:
    """The user's own. Each module comes with the folder of the code that imports it."""
    for module, folder in imports:
        if module and module.partition(".")[0] != "rollcast":
            for place in (each.joinpath(*module.split(".")) for each in (folder, Path.cwd())):
                yield from filter(os.path.isfile, (Path(f"{place}.py"), place / "__init__.py"))


def _parsed(path: Path) -> ast.AST:
    with contextlib.suppress(OSError, SyntaxError, ValueError), parsing():  # whoever loads it tells the user
        return ast.parse(path.read_bytes())
    return ast.Pass()


def with_imports(paths: Iterable[Path]) -> list[Path]:
    found = list(dict.fromkeys(paths))
    for path in found:
        nodes = list(ast.walk(_parsed(path)))
        modules = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
        modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        own = module_files((module, path.parent) for module in modules)
        found += [each for each in dict.fromkeys(own) if each not in found]
    return found


def _files_in(path: Path) -> list[Path]:
    """Hidden files, such as a download's locks, are no part of a folder. Nor is the calling script."""
    if not os.path.isdir(path):
        return [path] if os.path.isfile(path) else []
    names = itertools.islice(glob.iglob("**", root_dir=path, recursive=True), MOST_FILES)
    files = (path / name for name in sorted(names))
    script = Path(sys.argv[0]).absolute()
    return [file for file in files if os.path.isfile(file) and file.suffix != ".pyc" and file != script]


def stamp(path: Path) -> list[tuple[Path, int, int]]:
    """Changes when a run writes there. Weights or code that are replaced meanwhile are someone else's work."""
    stamps = []
    for file in _files_in(path):
        if file.suffix not in (*WEIGHTS_SUFFIXES, ".py"):
            with contextlib.suppress(OSError):
                stamps.append((file, file.stat().st_size, file.stat().st_mtime_ns))
    return stamps


def path_checksum(path: Path, most_bytes: int = MOST_BYTES) -> str:
    """Empty if it holds no byte, like a file that is only a signal."""
    if path.suffix == ".py":
        return digest(ast.dump(_parsed(path)))
    sizes, found = {}, []
    for file in _files_in(path):
        with contextlib.suppress(OSError):
            sizes[file] = file.stat().st_size
    total = sum(sizes.values())
    for file, size in sizes.items():
        with contextlib.suppress(OSError):
            if size:
                share = max(most_bytes // len(sizes), most_bytes * size // total)  # small files are read whole
                found.append((file.relative_to(path).as_posix(), size, _sampled(file, size, share)))
    return digest(*found) if found else ""


def _sampled(path: Path, size: int, most_bytes: int) -> str:
    """All of a file that is no larger."""
    found = hashlib.sha256()
    with path.open("rb") as file:
        for block in range(BLOCKS):
            file.seek(block * size // BLOCKS)
            found.update(file.read(min(size, most_bytes) // BLOCKS + 1))
    return found.hexdigest()


class Bytecode:
    """Gives functions' digests, and collects the facts of all that it has been given."""

    def __init__(self) -> None:
        self.words = set[str]()  # the names that are read, and the constant texts
        self.set_in_play = set[str]()  # the attributes that are set outside constructors
        self.imports = set[tuple[str, Path]]()  # each module with the folder of the function that imports it
        self._keys = defaultdict[str, set[str | None]](set)  # by a variable's name. None for any other use of it
        self._digests: dict[CodeType, str] = {}

    def keys_read_of(self, name: str) -> set[str | None] | None:
        """For a variable that is used only as in `name["key"]`."""
        return self._keys[name] if self._keys[name] and None not in self._keys[name] else None

    @property
    def names_what_it_reads(self) -> bool:
        return self.words.isdisjoint(_READS_ALL_ATTRIBUTES)

    def digest_of(self, code: CodeType) -> str:
        if code not in self._digests:
            instructions = [each for each in dis.get_instructions(code) if each.opname not in ("NOP", "EXTENDED_ARG")]
            self._note(code, instructions)
            self._digests[code] = digest(code.co_varnames, *self._plain(code, instructions))
        return self._digests[code]

    def _note(self, code: CodeType, instructions: list[dis.Instruction]) -> None:
        for place, each in enumerate(instructions):
            if each.opname in _LOADS:
                self.words.add(each.argval)
                key, then = [*instructions[place + 1 : place + 3], each, each][:2]
                is_by_key = (
                    key.opname == "LOAD_CONST" and isinstance(key.argval, str) and then.opname == "BINARY_SUBSCR"
                )
                self._keys[each.argval].add(key.argval if is_by_key else None)
            elif each.opname == "LOAD_CONST":
                self.words.update(part for part in _as_tuple(each.argval) if isinstance(part, str))
            elif each.opname == "STORE_ATTR" and code.co_name != "__init__":
                self.set_in_play.add(each.argval)
            elif each.opname == "IMPORT_NAME":
                self.imports.add((each.argval, Path(code.co_filename).parent))

    def _plain(self, code: CodeType, instructions: list[dis.Instruction]) -> Iterator[tuple[str, Any]]:
        offsets = [each.offset for each in instructions]
        for each in instructions:
            if each.opcode in _JUMPS:
                yield each.opname, bisect.bisect_left(offsets, each.argval)
            elif each.opname == "KW_NAMES":
                yield each.opname, code.co_consts[each.arg or 0]
            elif isinstance(each.argval, CodeType):
                yield each.opname, self.digest_of(each.argval)
            else:
                yield each.opname, sorted(map(repr, each.argval)) if isinstance(each.argval, frozenset) else each.argval


def _as_tuple(value: object) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def constants(code: CodeType) -> Iterator[Any]:
    for each in code.co_consts:
        yield from constants(each) if isinstance(each, CodeType) else _as_tuple(each)


def _short_name(definition: Any) -> str:
    """A method goes by its class."""
    return str(definition.__qualname__.rpartition("<locals>.")[2].partition(".")[0])


def _is_own_definition(value: object) -> bool:
    return isinstance(value, type | FunctionType) and is_users_code(value)


def built_data(policy: object) -> dict[str, str]:
    """By name, digests of the arrays, lists of numbers and files of weights that a built policy holds."""
    read = Definitions([("policy", policy)], only_data=True)
    files = (path for path in read.files if path.suffix in WEIGHTS_SUFFIXES)
    return read.values | {path.name: each for path in files if (each := path_checksum(path, MOST_BUILT_ELEMENTS * 64))}


class Definitions:
    """All of the user's code that some objects can reach, and the values that it reads, as digests by name.

    Of a library's object only the data count, such as its arrays, and the user's own parts.
    """

    def __init__(self, objects: Iterable[tuple[str, Any]], only_data: bool = False) -> None:
        self.bytecode, self._only_data, objects = Bytecode(), only_data, list(objects)
        self._started = psutil.Process().create_time()
        for is_last in (False, True):  # the first reading only finds out which names the code reads
            self._is_last, self._name = is_last, ""
            self._found = {kind: defaultdict[str, set[str]](set) for kind in ("code", "values")}
            self._seen: dict[tuple[int, str], tuple[Any, str]] = {}  # each is held, so that its id stays its own
            self._waiting, self._folder = deque[Callable[[], None]](), Path()
            self.files = set[Path]()  # of data or weights, which the code or its values may name
            self._waiting.extend(functools.partial(self._add_value, *each, only_data) for each in objects)
            while self._waiting:
                with contextlib.suppress(Exception):  # any object may refuse to be looked at, like a closed file
                    self._waiting.popleft()()
        self.code, self.values = (
            {name: digest(*sorted(each)) for name, each in found.items()} for found in self._found.values()
        )

    def _is_new(self, value: object, role: str) -> bool:
        if is_new := (id(value), role) not in self._seen:
            self._seen[id(value), role] = value, ""
        return is_new

    def _add_value(self, name: str, value: object, only_data: bool = False, depth: int = 0) -> None:
        """An object's attributes are added one by one, so that one which playing changes takes no other with it."""
        self._name, is_code = name, isinstance(value, type | FunctionType | ModuleType)
        if isinstance(value, dict) and (keys := self._is_last and self.bytecode.keys_read_of(name.rpartition(".")[2])):
            value = {key: part for key, part in value.items() if key in keys}
        if depth < NAMED_DEPTH and not self._is_whole(value):
            if self._is_new(value, "named"):
                parts, only_data = self._parts(value, only_data)
                self._found["code"][name].add(self._text(type(value), only_data))
                for key, part in parts:
                    add = functools.partial(self._add_value, f"{name}.{key.strip('_')}", part, only_data, depth + 1)
                    self._waiting.append(add)
                if self._found["code"][name] == {""}:
                    del self._found["code"][name]
        elif text := self._text(value, only_data):
            self._found["code" if is_code else "values"][name].add(text)

    def _is_whole(self, value: object) -> bool:
        kinds = (*_PLAIN, *_CONTAINERS, type, ModuleType, gym.Space, np.ufunc)
        is_function = inspect.isfunction(value) or inspect.isbuiltin(value)
        return isinstance(value, kinds) or is_function or is_tensor(value) or hasattr(type(value), "__array__")

    def _add_definition(self, definition: type | FunctionType) -> None:
        name = _short_name(definition)
        is_record = dataclasses.is_dataclass(definition)
        self._name, own = name, self._found["code"][name]
        if isinstance(definition, type):
            own.add(self._text(definition.__bases__))
        else:
            self._folder = Path(definition.__code__.co_filename).parent
            for constant in constants(definition.__code__):
                self._follow_name(constant)
            defaults = self._text((definition.__defaults__, definition.__kwdefaults__))
            own.add(digest(definition.__name__, self.bytecode.digest_of(definition.__code__), defaults))
        for variable in variables_of(definition):
            value, is_member = variable.get(), variable.holder is definition
            if is_record and is_member and self._is_unread_member(variable.name, value):
                continue
            if is_member and (isinstance(value, FunctionType) or type(value) in _HOLDERS):
                own.add(self._text(value))
            elif variable.key not in ("__defaults__", "__kwdefaults__") and not is_secret(variable.name, value):
                full_name = f"{name}.{variable.name}" if is_member else variable.name
                self._waiting.append(functools.partial(self._add_value, full_name, value))

    def _is_unread_member(self, name: str, value: object) -> bool:
        """Of a dataclass: a method that was generated, or the default of a field that the code never reads."""
        if isinstance(value, FunctionType):
            return name.startswith("__") and inspect.unwrap(value).__code__.co_filename == "<string>"
        return self._is_last and name not in self.bytecode.words and self.bytecode.names_what_it_reads

    def _text(self, value: Any, only_data: bool = False, depth: int = 0) -> str:
        """Equal for equal values, and empty for one that does not count."""
        if isinstance(value, _PLAIN):
            self._follow_name(value)
            return "" if only_data else self._plain_text(value)
        if _is_own_definition(value):
            if not self._only_data and self._is_new(value, "definition"):
                self._waiting.append(functools.partial(self._add_definition, value))
            return "" if self._only_data else _short_name(value)
        if depth > MOST_DEPTH:
            self._waiting.append(functools.partial(self._add_value, self._name, value, only_data, NAMED_DEPTH))
        elif self._is_new(value, role := f"text {only_data}"):
            with contextlib.suppress(Exception):
                self._seen[id(value), role] = value, self._read(value, only_data, depth)
        return self._seen.get((id(value), f"text {only_data}"), (value, ""))[1]

    def _plain_text(self, value: object) -> str:
        if isinstance(value, float) and self._started - 1 <= value <= time.time():
            return "a time in this process's life"
        if isinstance(value, str | PurePath):
            return _OF_ONE_PROCESS.sub("", repr(value))
        return hex(value) if type(value) is int else repr(value)

    def _read(self, value: object, only_data: bool, depth: int) -> str:
        if isinstance(value, type | ModuleType):
            return value.__name__ if isinstance(value, type) and not only_data else ""
        if is_tensor(value) or hasattr(type(value), "__array__"):
            return self._array_text(value) if self._is_last else ""
        if isinstance(value, gym.Space):
            return digest(repr(value)) if not only_data else ""
        if isinstance(value, list | tuple | dict) and len(value) > LONGEST_CONTAINER:
            with contextlib.suppress(ValueError):  # it holds objects
                data = marshal.dumps(dict(self._items(value)) if isinstance(value, dict) else list(value), 2)
                return digest(hashlib.sha256(data).hexdigest())
        label = getattr(value, "__name__", "") if inspect.isroutine(value) or isinstance(value, np.ufunc) else ""
        parts, only_data = self._parts(value, only_data)
        texts = [(name, text) for name, part in parts if (text := self._text(part, only_data, depth + 1))]
        kind = label or ("" if only_data else self._text(type(value)))
        return digest(kind, *sorted(texts)) if texts or (kind and not self._only_data) else ""

    def _array_text(self, value: Any) -> str:
        array = value if is_tensor(value) else np.asarray(value)
        most = MOST_BUILT_ELEMENTS if self._only_data else MOST_ELEMENTS
        sample = as_array(array.reshape(-1)[:: math.prod(array.shape) // most | 1])
        data = re.sub(r" at 0x\w+", "", repr(sample.tolist())).encode() if sample.dtype.hasobject else sample.tobytes()
        return digest(tuple(array.shape), hashlib.sha256(data).hexdigest())

    def _items(self, mapping: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
        if mapping is os.environ:
            return [
                (name, text)
                for name, text in mapping.items()
                if name in self.bytecode.words and not is_secret(name, text)
            ]
        if isinstance(mapping, defaultdict):  # reading it adds blank entries
            return ((key, part) for key, part in mapping.items() if np.any(part))
        return ((key, part) for key, part in mapping.items() if not is_secret(key, part))

    def _parts(self, value: object, only_data: bool) -> tuple[Parts, bool]:
        """By name; and whether only their data count."""
        most = MOST_ITEMS if self._is_last else LONGEST_CONTAINER
        if isinstance(value, Mapping):
            return [(self._text(key), part) for key, part in itertools.islice(self._items(value), most)], only_data
        if isinstance(value, _CONTAINERS):
            parts = list(itertools.islice(value, most))
            is_data = self._only_data and bool(parts) and all(isinstance(part, float) for part in parts)
            has_order = not isinstance(value, set | frozenset)
            return [(str(place * has_order), part) for place, part in enumerate(parts)], only_data and not is_data
        if names := _HOLDERS.get(type(value)):
            return [(name, getattr(value, name)) for name in names], self._only_data
        if isinstance(value, EnvSpec):
            return _parts_of_id(value), self._only_data
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module):
            return _parts_of_network(value), self._only_data
        own = [(name, part) for name, part in attributes(value).items() if not is_secret(name, part)]
        if _is_own_definition(type(value)) or (
            isinstance(value, argparse.Namespace | SimpleNamespace) and not only_data
        ):
            return self._read_attributes(value, own), self._only_data
        return self._parts_in_library(value, own)

    def _read_attributes(self, value: object, own: Parts) -> Parts:
        """A plain one counts if the code reads it by name, or may do so in another way."""
        words = self.bytecode.words
        if isinstance(value, gym.Env):  # it may have been played already
            return [(name, part) for name, part in own if name not in self.bytecode.set_in_play or not self._is_last]
        bases = (kind for kind in type(value).__mro__[1:] if not is_users_code(kind))
        is_plain = all(kind.__module__.partition(".")[0] in (*_NO_BEHAVIOUR, "argparse") for kind in bases)
        is_record = dataclasses.is_dataclass(value) or not is_users_code(type(value))  # a library may be its reader
        if not (self._is_last and is_plain and self.bytecode.names_what_it_reads) or (
            is_record and words.isdisjoint(dict(own))
        ):
            return own
        return [(name, part) for name, part in own if name in words or not isinstance(part, _PLAIN)]

    def _parts_in_library(self, value: object, own: Parts) -> tuple[Parts, bool]:
        if isinstance(value, logging.Logger):
            return [], True
        if isinstance(value, gym.Env):  # the rest is the state of its last episode
            return [(name, part) for name, part in own if name in ("env", "spec")], self._only_data
        for _, part in own:
            self._follow_name(part)
        public = [(name, part) for name, part in own if not name.startswith("_") or name == "__wrapped__"]
        return public, self._only_data or type(value).__module__.partition(".")[0] not in _LIBRARIES_OF_MODELS

    def _follow_name(self, value: object) -> None:
        if isinstance(value, str | PurePath) and str(value).endswith((*WEIGHTS_SUFFIXES, *DATA_SUFFIXES)):
            self.files |= {Path(value), self._folder / value}
        elif isinstance(value, str) and (spec := gym.registry.get(value)):  # as in gymnasium.make("Mine-v0")
            self._waiting.append(functools.partial(self._add_value, value, spec, self._only_data))


def _parts_of_id(spec: EnvSpec) -> Parts:
    maker: Any = spec.entry_point
    if isinstance(maker, str):
        module, _, name = maker.partition(":")
        maker = getattr(sys.modules.get(module), name, None)
    own = [("class", maker)] if _is_own_definition(maker) else []
    return [*own, ("id", spec.id), ("kwargs", spec.kwargs), ("limit", spec.max_episode_steps)]


def _parts_of_network(network: Any) -> Parts:
    """What a library's layer holds besides its settings and its weights is left over from its last call."""
    layers = []
    for layer in network.modules():
        public = {name: part for name, part in vars(layer).items() if not name.startswith("_") and name != "training"}
        is_own = is_users_code(type(layer))
        layers.append(
            (type(layer), {name: part for name, part in public.items() if is_own or isinstance(part, _PLAIN)})
        )
    return [
        ("weights", dict(network.named_parameters())),
        ("buffers", dict(network.named_buffers())),
        ("layers", layers),
    ]
