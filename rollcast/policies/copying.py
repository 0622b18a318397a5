"""Copies of a user's policy that have their own state, and share its weights."""

import contextlib
import copy
import functools
import sys
import time
from collections import deque
from collections.abc import Callable, Container, Iterator
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from rollcast.data.arrays import is_tensor
from rollcast.private.libraries import copy_on_write, write_count
from rollcast.standalone.generators import find_generators, objects_behind_process_generators, process_generators
from rollcast.standalone.global_generators import preserved
from rollcast.standalone.instances import is_built_anew, restore_copies
from rollcast.standalone.objects import (
    CONTAINERS,
    LARGE_BYTES,
    LONGEST_CONTAINER,
    Variable,
    is_users_code,
    parts,
    walk,
)
from rollcast.standalone.variables import all_variables
from rollcast.standalone.views import copy_views, linked_views

LARGEST_VARIABLE = 2**26  # bytes. A probe does not copy a larger global array, such as a data set
MOST_NESTED_ITEMS = 10_000  # a container with more in its own containers is data, such as a Q-table
DEEPEST_TABLE = 3  # levels of rows that are copied. Those of a graph lead on for ever
SLOW_COPY_SECONDS = 0.1  # a library's object that takes longer to copy is taken for a model


def state_digest(root: object, largest_array: int = LARGE_BYTES) -> list[Any]:
    """A list that changes when a number, a small array or a tensor inside the object does. Nothing is copied whole."""
    digest: list[Any] = []
    for path, value in walk(root):
        if hasattr(type(value), "is_inference") and value.numel() <= LONGEST_CONTAINER:
            digest.append((path, repr(value.tolist())))
        elif hasattr(type(value), "is_inference"):  # PyTorch counts each write to a tensor
            digest.append((path, id(value), write_count(value)))
        elif isinstance(value, np.ndarray | np.generic):
            digest.append((path, value.tobytes() if value.nbytes <= largest_array else id(value)))
        digest += [(path, name, repr(part)) for name, part in parts(value) if isinstance(part, int | float | str)]
    return digest


class Copier:
    """Makes deep copies of one object. They all share its weights, and whatever cannot be copied.

    Large NumPy arrays are shared read-only, so a policy that keeps state in one fails, and does not mix episodes.
    """

    def __init__(self, original: Any, largest_array: float = LARGE_BYTES, share_tensors: bool = True) -> None:
        """`largest_array` is the size in bytes up to which a NumPy array is copied."""
        self.original = original
        self._largest_array, self._share_tensors = largest_array, share_tensors
        self._shared: dict[int, Any] = {id(each): each for each in objects_behind_process_generators()}
        held = {id(value): value for _, value in walk(original)}
        self._views = linked_views(held.values())
        for view in self._views.values():
            held[id(view.base)] = view.base  # so that the views of a large array are shared as it is
        self._shared |= {key: stand_in for key, value in held.items() for stand_in in self._stand_in(value)}
        self._large_tensors = [each for each in held.values() if id(each) in self._shared and _may_be_state(each)]
        self._tables = {
            key: _Table(self._shared[key]) for key in held.keys() & self._shared if _is_small_table(held[key])
        }
        self._built_anew = [each for each in held.values() if is_built_anew(each)]
        self._share_what_cannot_be_copied(original, set(), is_root=True)
        # deepcopy leaves these pointing at the original: `lambda: self.error`, and `self.queue.append`.
        copied = {key for key, value in held.items() if key not in self._shared and _can_hold_state(value)}
        self._closures = [(each, kept) for each in held.values() if (kept := _captured(each, copied))]
        methods = [each for each in held.values() if isinstance(each, BuiltinMethodType)]
        self._builtin_methods = [each for each in methods if id(each.__self__) in copied]
        self.weights = [each for key, each in held.items() if key in self._shared and not isinstance(each, ModuleType)]

    def share(self, value: object) -> None:
        self._shared[id(value)] = value

    def copy(self) -> Any:
        memo = self._shared | {id(function): _with_new_cells(function, kept) for function, kept in self._closures}
        memo |= {id(tensor): copy_on_write(tensor) for tensor in self._large_tensors}
        memo |= {key: table.copy() for key, table in self._tables.items()}
        copy_views(self._views, memo)
        try:
            for method in self._builtin_methods:
                memo[id(method)] = getattr(copy.deepcopy(method.__self__, memo), method.__name__)
            duplicate = copy.deepcopy(self.original, memo)
        except Exception:  # its slots then share it, which the probe will notice if it matters
            return self.original
        restore_copies(self._built_anew, memo)
        for original, kept in self._closures:
            function = memo[id(original)]
            for place, cell in enumerate(function.__closure__ or ()):
                if place in kept:
                    cell.cell_contents = memo.get(id(kept[place]), kept[place])
            if function.__defaults__:
                function.__defaults__ = tuple(memo.get(id(value), value) for value in function.__defaults__)
        return duplicate

    def _stand_in(self, value: Any) -> Iterator[Any]:
        """What the copies hold in the value's place, if that is not a copy of it."""
        if isinstance(value, np.ndarray):
            if value.nbytes > self._largest_array:
                view = value.view()
                view.flags.writeable = False
                yield view
        elif is_tensor(value):
            is_weight = type(value).__name__ == "Parameter" or getattr(value, "nbytes", 0) > LARGE_BYTES
            if is_weight and self._share_tensors:
                yield value
            elif getattr(value, "grad_fn", None):  # left from training, and refused by deepcopy
                yield value.detach().clone()
        elif isinstance(value, CONTAINERS):
            if self._share_tensors and _is_data(value):
                yield copy.copy(value)
        elif isinstance(value, ModuleType) or _is_resource(value):
            yield value
        elif is_script(value) and self._share_tensors and value is not self.original:
            yield value  # a copy would have its own weights

    def _share_what_cannot_be_copied(self, value: object, seen: set[int], is_root: bool = False) -> None:
        if id(value) in seen or id(value) in self._shared or isinstance(value, int | float | str | np.ndarray):
            return
        seen.add(id(value))
        if isinstance(value, (*CONTAINERS, MethodType)) or is_users_code(type(value)) or _is_module(value) or is_root:
            for _, part in parts(value):
                self._share_what_cannot_be_copied(part, seen, is_root and not isinstance(value, dict) and _wraps(value))
            return
        try:
            # Twice, since a busy machine or the garbage collector can hold up any one copy.
            if self._is_slow_to_copy(value) and self._is_slow_to_copy(value):
                self.share(value)
        except Exception:
            self.share(value)  # whole: half a copy of a connection would be worse than none

    def _is_slow_to_copy(self, value: object) -> bool:
        began = time.perf_counter()
        copy.deepcopy(value, dict(self._shared))
        return time.perf_counter() - began > SLOW_COPY_SECONDS


def _may_be_state(value: Any) -> bool:
    """A PyTorch tensor that is no parameter may be a table of weights, or a buffer that the policy writes to."""
    return hasattr(type(value), "is_inference") and type(value).__name__ != "Parameter" and not value.requires_grad


def _is_data(container: Any) -> bool:
    if len(container) > LONGEST_CONTAINER:
        return True
    inner = [part for _, part in parts(container) if isinstance(part, CONTAINERS)]
    return sum(len(part) for part in inner if len(part) <= LONGEST_CONTAINER) > MOST_NESTED_ITEMS


def _rows(table: object) -> Iterator[tuple[Any, Any]]:
    """The containers and arrays in a dict or a list, by key."""
    items = table.items() if isinstance(table, dict) else enumerate(table) if isinstance(table, list) else ()
    return ((key, row) for key, row in items if isinstance(row, list | dict | set | deque | np.ndarray))


def _is_small_table(value: object) -> bool:
    """It has too many items for a deep copy at each episode, but it is not large enough to be taken for weights."""
    if not isinstance(value, CONTAINERS) or (size := sys.getsizeof(value)) > LARGE_BYTES:
        return False
    return size + sum(max(sys.getsizeof(row), getattr(row, "nbytes", 0)) for _, row in _rows(value)) <= LARGE_BYTES


class _Table:
    """Gives copies whose containers and arrays are their own, many times sooner than a deep copy does."""

    def __init__(self, original: Any, depth: int = 1) -> None:
        self._original = original
        self._rows = [(key, _copying(row, depth)) for key, row in _rows(original)]

    def copy(self) -> Any:
        own = copy.copy(self._original)
        for key, copy_of_row in self._rows:
            own[key] = copy_of_row()
        return own


def _copying(row: Any, depth: int) -> Callable[[], Any]:
    if depth == DEEPEST_TABLE:
        return functools.partial(copy.copy, row)
    is_flat = type(row) in (list, dict, set, np.ndarray) and not any(_rows(row))
    return row.copy if is_flat else _Table(row, depth + 1).copy


def _can_hold_state(value: object) -> bool:
    return value is not None and not isinstance(value, type | FunctionType | BuiltinMethodType)


def _captured(function: object, copied: set[int]) -> dict[int, Any]:
    """The copied objects that a function holds, by their cell's place. Its defaults come after its cells."""
    if not isinstance(function, FunctionType):
        return {}
    cells = [None if cell == CellType() else cell.cell_contents for cell in function.__closure__ or ()]
    return {place: each for place, each in enumerate([*cells, *(function.__defaults__ or ())]) if id(each) in copied}


def _with_new_cells(function: FunctionType, places: Container[int]) -> FunctionType:
    cells = tuple(CellType() if place in places else cell for place, cell in enumerate(function.__closure__ or ()))
    new = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    new.__kwdefaults__, new.__dict__ = function.__kwdefaults__, function.__dict__
    return new


def _wraps(value: object) -> bool:
    """Whether this only stands in front of the object that matters, as a bound method does."""
    return isinstance(value, MethodType) or hasattr(type(value), "func")


def _is_module(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def is_script(value: object) -> bool:
    return _is_module(value) and isinstance(value, sys.modules["torch"].jit.ScriptModule)


def _is_resource(value: object) -> bool:
    """Whether a copy would close the original's handle when it goes, or would have to be compiled again."""
    if isinstance(value, type | FunctionType | MethodType):
        return False
    is_compiled = callable(value) and not is_users_code(type(value)) and hasattr(value, "__wrapped__")
    return hasattr(type(value), "__del__") or is_compiled


def looks_like_a_model(value: object) -> bool:
    """For what a policy loads at its first call. Such a thing is kept, and not loaded again for each episode."""
    return callable(value) or has_model_method(value)


def has_model_method(value: object) -> bool:
    return any(hasattr(type(value), method) for method in ("predict", "run", "infer"))


def data_variables(policy: object) -> list[Variable]:
    """The closures' cells, globals and class attributes in which a policy could keep state."""
    return [variable for variable in all_variables(policy) if not _is_code(variable.get())]


@contextlib.contextmanager
def variables_set_aside(policy: object) -> Iterator[None]:
    """Inside, the policy's closures, globals and class attributes hold copies, so that a probe leaves no trace."""
    originals = [(variable, variable.get()) for variable in data_variables(policy)]
    copier = Copier([value for _, value in originals], LARGEST_VARIABLE)
    for _, part in walk(policy):
        if is_users_code(type(part)):  # each episode gets its own, also in a closure such as `lambda: self.steps`
            copier.share(part)
    for _, generator in find_generators(policy, through_code=True):
        copier.share(generator)  # the run seeds these, so they must stay the same objects
    for (variable, value), duplicate in zip(originals, copier.copy(), strict=True):
        if duplicate is not value:
            variable.set(duplicate)
    try:
        yield
    finally:
        for variable, value in originals:
            now = variable.get()
            if now is not value and not (value is None and looks_like_a_model(now)):
                variable.set(value)


@contextlib.contextmanager
def rehearsal(policy: object) -> Iterator[None]:
    """Inside, a call of the policy may fail, and changes neither its variables nor the global generators."""
    with variables_set_aside(policy), preserved(process_generators().values()), contextlib.suppress(Exception):
        yield


def _is_code(value: object) -> bool:
    """Functions, classes, modules and descriptors such as properties."""
    return isinstance(value, type | ModuleType) or (
        hasattr(type(value), "__get__") and not isinstance(value, MethodType)
    )
