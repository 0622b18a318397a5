"""Loads what `file.py:name` and `module:name` stand for, in either interpreter."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import InputError, suggest
from .global_generators import IMPORT_SEED, States, seeded

_generator_states: dict[str, States] = {}  # by module: what its import left in the generators that it seeded or used


def import_module(where: str) -> ModuleType:
    """`where` is a module's name, or a file's absolute path."""
    if where.endswith(".py"):
        return _run_file(Path(where))
    if where not in sys.modules:
        with seeded(IMPORT_SEED) as _generator_states[where]:
            importlib.import_module(where)
    return importlib.import_module(where)


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}.{suggest(path.name, (p.name for p in path.parent.glob('*.py')))}")
    source = path.read_bytes()
    # The name follows the content, so an edited file takes effect and no real module is shadowed.
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        add_to_path(path.parent)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            with seeded(IMPORT_SEED) as _generator_states[name]:
                exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def states_after_import(module: ModuleType) -> States:
    """The state in which a plain script would find the process's generators, after importing this module."""
    return _generator_states.get(module.__name__, {})


def defined_in(module: ModuleType, where: str, name: str) -> Any:
    """`name` may have dots. `where` is the module as the user named it."""
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise InputError(f"{where} defines no {name!r}.{suggest(part, public)}")
        found = getattr(found, part)
    return found


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    """Pauses the garbage collector. In Python 3.11, a parse fails if a finalizer lets another one begin."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
