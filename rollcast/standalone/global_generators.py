"""Makes code that draws on shared random generators repeat, by giving each slot its own state of them."""

from __future__ import annotations

import contextlib
import importlib.abc
import importlib.util
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Dict, Literal, Optional, Tuple

from .generators import (
    Generator,
    derived_seed,
    find_generators,
    get_state,
    process_generators,
    set_seed,
    set_state,
    take_state,
)
from .objects import Opaque

IMPORT_SEED = 0  # so that what a module draws as it is imported, such as a network's weights, is alike on all actors

Side = Literal["env", "policy"]
Stream = Optional[Tuple[Side, int]]  # of one slot, or None for the outer state
States = Dict[str, Any]  # of the process's generators, by name


class GlobalGenerators(Opaque):
    """The generators that a batch's slots share: the process's, and those in the variables of the user's code.

    A generator is *isolated* for the environments, or for the policy, once they have been seen to draw on it. Each
    slot then has a state of its own for it, called a *stream*. Whoever else draws on it moves its *outer* state, which
    is how a first draw is noticed. Changing states takes time, so no generator is isolated without need.
    """

    def __init__(self, may_reseed: bool = False) -> None:
        self.may_reseed = may_reseed  # false where the caller's own code runs in this process meanwhile
        self.any_isolated = self.any_isolated_for_envs = False
        self.envs_reach_isolated = False  # whether an environment could draw on one that either side has isolated
        self._found: dict[int, tuple[str, Generator]] = {}  # in the user's code, by id
        self._only_in_policy: set[int] = set()  # those that no environment can reach
        self._names: dict[Side, set[str]] = {"env": set(), "policy": set()}
        # For each side: the generators that it can reach and that either side has isolated, and whether this one has.
        self._switched: dict[Side, list[tuple[str, Generator, bool]]] = {"env": [], "policy": []}
        self._loaded: dict[int, Stream] = {}  # by generator's id; absent or None for the outer state
        self._saved: dict[tuple[Stream, int], Any] = {}

    def __contains__(self, generator: Generator) -> bool:
        return id(generator) in self._found

    def all(self) -> list[tuple[str, Generator]]:
        return [*process_generators().items(), *self._found.values()]

    def isolated(self, side: Side) -> list[tuple[str, Generator]]:
        return [(name, generator) for name, generator, is_own in self._switched[side] if is_own]

    def search(self, side: Side, code: object) -> None:
        """Adds the generators that an environment's factory, or after that a policy, can reach."""
        for path, generator in find_generators(code, through_code=True):
            if generator not in self:
                self._found[id(generator)] = path.lstrip("/"), generator
                if side == "policy":
                    self._only_in_policy.add(id(generator))
        self.refresh()

    def isolate(self, side: Side, names: Iterable[str]) -> None:
        if self.may_reseed:
            self._names[side].update(names)
            self.refresh()

    def isolate_all(self, *sides: Side) -> None:
        for side in sides:
            self.isolate(side, [name for name, _ in self.all()])

    def refresh(self) -> None:
        """Call it after anything that may have imported PyTorch."""
        for_envs, for_policy = self._names["env"], self._names["policy"]
        isolated = [(name, each) for name, each in self.all() if name in for_envs or name in for_policy]
        reachable = [(name, each) for name, each in isolated if id(each) not in self._only_in_policy]
        self._switched["env"] = [(name, each, name in for_envs) for name, each in reachable]
        self._switched["policy"] = [(name, each, name in for_policy) for name, each in isolated]
        self.any_isolated, self.any_isolated_for_envs = bool(isolated), bool(self.isolated("env"))
        self.envs_reach_isolated = bool(reachable)

    def start_stream(self, side: Side, row: int, seed: int) -> None:
        """Seeds a stream and switches to it. The process's generators get the seed itself, as in a plain loop."""
        for name, generator, is_own in self._switched[side]:
            if is_own:
                self._save(generator)
                set_seed(generator, derived_seed(seed, name) if generator in self else seed)
                self._loaded[id(generator)] = side, row
            else:
                self._load(generator, None)

    def switch(self, side: Side, row: int) -> None:
        for _, generator, is_own in self._switched[side]:
            self._load(generator, (side, row) if is_own else None)

    def _save(self, generator: Generator) -> None:
        self._saved[self._loaded.get(id(generator)), id(generator)] = take_state(generator)

    def _load(self, generator: Generator, stream: Stream) -> None:
        if self._loaded.get(id(generator)) != stream:
            self._save(generator)
            if (state := self._saved.get((stream, id(generator)))) is None:
                set_seed(generator, secrets.randbits(32))  # its episode began with no seed, or before the isolation
            else:
                set_state(generator, state)
            self._loaded[id(generator)] = stream

    def _load_outer_states(self) -> None:
        for _, generator, _ in self._switched["policy"]:
            self._load(generator, None)

    def seed_anew(self) -> None:
        """Gives every generator an outer state that no other process has."""
        self._load_outer_states()
        if self.may_reseed:
            for _, generator in self.all():
                set_seed(generator, secrets.randbits(32))

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[str]]:
        """Afterwards the list names the generators whose outer state was drawn on. That state is then put back."""
        self.refresh()
        self._load_outer_states()
        before = [(name, generator, get_state(generator)) for name, generator in self.all()]
        drawn: list[str] = []
        try:
            yield drawn
        finally:
            self._load_outer_states()
            for name, generator, state in before:
                if get_state(generator) != state:
                    drawn.append(name)
                    if self.may_reseed:
                        set_state(generator, state)

    @contextlib.contextmanager
    def isolating(self) -> Iterator[list[str]]:
        """Like `watching`, where they may be reseeded. Those that were drawn on are then isolated for both sides."""
        if not self.may_reseed:
            yield []
            return
        with self.watching() as drawn:
            yield drawn
        if drawn:
            self.isolate("env", drawn)
            self.isolate("policy", drawn)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Restores the generators on leaving, so that draws made inside have no effect."""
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
def seeded(seed: int, preset: Mapping[str, object] | None = None) -> Iterator[States]:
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
                if name in preset:
                    set_state(generator, preset[name])
                else:
                    set_seed(generator, seed)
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

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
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
