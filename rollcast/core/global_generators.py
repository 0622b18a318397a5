"""Makes code that draws on shared random generators repeat, by giving each slot its own state of them."""

import contextlib
import importlib.abc
import importlib.util
import secrets
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rollcast.core.generators import (
    Generator,
    derived_seed,
    find_generators,
    get_state,
    process_generators,
    set_seed,
    set_state,
)
from rollcast.core.objects import Opaque

States = dict[str, Any]  # of the process's generators, by name


class GlobalGenerators(Opaque):
    """The generators that a batch's slots share: the process's, and those in the variables of the user's code.

    A *stream* is one state of all the *isolated* generators. Each slot's environment has a stream, and its policy
    another. Changing streams is slow, so a generator is isolated only once something has been seen to draw on it.
    """

    def __init__(self, may_reseed: bool = False) -> None:
        self.may_reseed = may_reseed  # false where the caller's own code runs in this process meanwhile
        self.isolated: list[tuple[str, Generator]] = []
        self._isolated_names: set[str] = set()
        self._found: dict[int, tuple[str, Generator]] = {}  # in the user's code, by id
        self._streams: dict[Hashable, dict[int, Any]] = {}  # each a state for each generator's id
        self._current: Hashable | None = None

    def __contains__(self, generator: Generator) -> bool:
        return id(generator) in self._found

    def all(self) -> list[tuple[str, Generator]]:
        return [*process_generators().items(), *self._found.values()]

    def search(self, code: Any) -> None:
        """Adds the generators that this environment factory or policy can reach."""
        for path, generator in find_generators(code, through_code=True):
            self._found.setdefault(id(generator), (path.lstrip("/"), generator))
        self.isolate(())

    def isolate(self, names: Iterable[str]) -> None:
        if self.may_reseed:
            self._save()
            self._isolated_names.update(names)
            self.isolated = [(name, each) for name, each in self.all() if name in self._isolated_names]

    def isolate_none(self) -> None:
        self._save()
        self._isolated_names, self.isolated = set(), []

    def start_stream(self, stream: Hashable, seed: int) -> None:
        """Seeds a stream and switches to it. The process's generators get the seed itself, as in a plain loop."""
        self._save()
        for name, generator in self.isolated:
            set_seed(generator, derived_seed(seed, name) if generator in self else seed)
        self._current = stream

    def switch(self, stream: Hashable) -> None:
        if stream != self._current:
            self._save()
            states = self._streams.get(stream, {})
            for _, generator in self.isolated:
                if id(generator) in states:
                    set_state(generator, states[id(generator)])
                else:
                    set_seed(generator, secrets.randbits(32))
            self._current = stream

    def seed_anew(self) -> None:
        """Gives every generator numbers that no other process has."""
        self._save()
        for _, generator in self.all() if self.may_reseed else ():
            set_seed(generator, secrets.randbits(32))

    def _save(self) -> None:
        if self._current is not None:
            self._streams[self._current] = {id(generator): get_state(generator) for _, generator in self.isolated}
        self._current = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[str]]:
        """Afterwards the list names the generators, not yet isolated, that were drawn on. All get their state back."""
        self.isolate(())  # PyTorch may have been imported since
        before = [(name, generator, get_state(generator)) for name, generator in self.all()]
        isolated, drawn = set(self._isolated_names), list[str]()
        try:
            yield drawn
        finally:
            self._save()
            for name, generator, state in before:
                if get_state(generator) != state:
                    if name not in isolated:
                        drawn.append(name)
                    if self.may_reseed:
                        set_state(generator, state)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """What is drawn inside does not count."""
        with preserved(each for _, each in (self.all() if self.may_reseed else ())):
            yield


@contextlib.contextmanager
def preserved(generators: Iterable[Generator]) -> Iterator[None]:
    """The generators get their state back on leaving."""
    saved = [(generator, get_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in saved:
            set_state(generator, state)


@contextlib.contextmanager
def seeded(seed: int, preset: Mapping[str, Any] | None = None) -> Iterator[States]:
    """Runs an import or a constructor with the process's generators seeded, and then gives them their state back.

    Those named in `preset` start from that state instead. Afterwards the dict has the state that was left in each
    generator that changed.
    """
    preset = preset or {}
    started: States = {}
    left: States = {}

    def start() -> None:
        for name, generator in process_generators().items():
            if name not in started:
                set_state(generator, preset[name]) if name in preset else set_seed(generator, seed)
                started[name] = get_state(generator)

    known = process_generators()
    with preserved(known.values()), _AfterImport("torch", start):
        start()
        try:
            yield left
        finally:
            for name, generator in process_generators().items():
                if name in started and (state := get_state(generator)) != started[name]:
                    left[name] = state
                if name not in known:  # it has no earlier state to go back to
                    set_seed(generator, secrets.randbits(63))


class _AfterImport(importlib.abc.MetaPathFinder):
    """While entered, calls a function as soon as a module has been imported for the first time."""

    def __init__(self, module: str, function: Callable[[], None]) -> None:
        self._module, self._function = module, function
        self._armed = module not in sys.modules

    def __enter__(self) -> None:
        sys.meta_path = [self, *sys.meta_path] if self._armed else sys.meta_path

    def __exit__(self, *exception: object) -> None:
        self._armed = False
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._module or not self._armed:
            return None
        self._armed = False  # while the other finders are asked
        spec, self._armed = importlib.util.find_spec(name), True
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                if self._armed:
                    self._function()

            loader.exec_module = execute_and_tell
        return spec
