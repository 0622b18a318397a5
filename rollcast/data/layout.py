"""Batches of any Gymnasium space as one NumPy array, and the check of a policy's actions against their space.

A plain space is a plain array. A nested one is a structured array with a field for each leaf,
so the code that steps, stores and sends batches never has to walk a tree.
"""

import copy
import functools
import itertools
import math
import pickle
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollcast.data.arrays import as_array
from rollcast.data.records import Array
from rollcast.errors import InputError

Keys = tuple[Any, ...]
Spaces = tuple[Space[Any], Space[Any]]  # of observations, and of actions
FINGERPRINT_SIZE = 32  # larger leaves are kept as this many block means
LARGE_ROW_BYTES = 4096
NARROW_FLOATS = (np.float16, np.float32)
PIXEL_NOISE = 1.0  # in levels of 255, over a block
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-6, 1e-9  # a few last bits of a float32


def same_reward(first: float, second: float) -> bool:
    """Whether a replay's reward counts as the original's. Some simulators vary in the last bit."""
    both_are_nan = math.isnan(first) and math.isnan(second)
    return both_are_nan or math.isclose(first, second, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)


class LossyCastError(InputError):
    """An observation would change by more than rounding, if it were cast to its space's type."""


def leaves(space: Space[Any], keys: Keys = ()) -> Iterator[tuple[Keys, Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from leaves(part, (*keys, key))
    else:
        yield keys, space


def nest(space: Space[Any], values: Iterator[Any]) -> Any:
    """Arrange one value for each leaf in the shape of the space."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, values) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, values) for part in space.spaces)
    return next(values)


def space_like(space: Space[Any], parts: Iterator[Space[Any]]) -> Space[Any]:
    """The space with other leaves."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, space_like(part, parts)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([space_like(part, parts) for part in space.spaces])
    return next(parts)


def in_form_of(given: object, cast: object) -> Any:
    """An observation as the environment gave it, such as a tuple of ints, but with the arrays of its `cast` copy."""
    if isinstance(given, int | float | str):
        return given
    if isinstance(cast, dict) and isinstance(given, Mapping):
        return {key: in_form_of(part, cast[key]) if key in cast else part for key, part in given.items()}
    if isinstance(given, tuple | list) and isinstance(cast, tuple | np.ndarray) and np.iterable(cast):
        parts = given if _holds_only_numbers(given) else list(map(in_form_of, given, cast))
        return getattr(given, "_make", list if isinstance(given, list) else tuple)(parts)
    return given.clone() if hasattr(given, "clone") else cast


def in_key_order_of(given: object, cast: Any) -> Any:
    """The observation `cast`, with its dicts in the order of those that were `given`, and then any further keys."""
    if not (isinstance(cast, dict) and isinstance(given, Mapping)):
        return cast
    return {key: in_key_order_of(given.get(key), cast[key]) for key in {**given, **cast} if key in cast}


def _holds_only_numbers(values: Iterable[object]) -> bool:
    return {int, float, bool}.issuperset(map(type, values))


def is_numeric(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


class Layout:
    """How a space's values are stored as the rows of one array."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.leaves = {"/" + "/".join(map(str, keys)): (keys, leaf) for keys, leaf in leaves(space)}
        self.nested = isinstance(space, spaces.Dict | spaces.Tuple)
        fields = [(path, *self._storage(leaf)) for path, (_, leaf) in self.leaves.items()]
        self.dtype: np.dtype[Any] = np.dtype(fields, align=True) if self.nested else fields[0][1]
        self.shape: tuple[int, ...] = () if self.nested else fields[0][2]
        self.row_bytes = self.dtype.itemsize * int(np.prod(self.shape))
        self.boxed_bytes = self.row_bytes if self.row_bytes < LARGE_ROW_BYTES else 8

    def _storage(self, leaf: Space[Any]) -> tuple[np.dtype[Any], tuple[int, ...]]:
        # An unpickled type is a copy, and hot loops compare types by identity.
        return (np.dtype(np.dtype(leaf.dtype).str), leaf.shape or ()) if is_numeric(leaf) else (np.dtype(object), ())

    def blank(self, rows: int) -> Array:
        """Padding: a batch that a policy can read and an environment can take."""
        batch = np.zeros((rows, *self.shape), self.dtype)
        for (_, leaf), column in zip(self.leaves.values(), self.columns(batch), strict=True):
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                column[:] = leaf.start
            elif not is_numeric(leaf):
                column.fill("")
        return batch

    def columns(self, batch: Array) -> list[Array]:
        return [batch[path] for path in self.leaves] if self.nested else [batch]

    def parts(self, value: Any) -> tuple[Any, ...]:
        """The leaves of a nested value. A row of a nested batch can be set from them."""
        found = []
        for keys, _ in self.leaves.values():
            part = value
            for key in keys:
                part = part[key]
            found.append(part)
        return tuple(found)

    def put(self, batch: Array, row: int, value: object) -> None:
        batch[row] = self.parts(value) if self.nested else value

    def put_all(self, batch: Array, tree: object) -> None:
        """Fills a whole batch from dicts and tuples of arrays. It is the reverse of `tree`."""
        for column, values in zip(self.columns(batch), self.parts(tree), strict=True):
            column[:] = values

    def put_checked(self, batch: Array, row: int, observation: object) -> None:
        """For where observations enter. NumPy alone would broadcast one that is too small."""
        try:
            for part, column in zip(self.parts(observation), self.columns(batch), strict=True):
                if column.ndim > 1 and np.shape(part) != column.shape[1:]:
                    raise ValueError(f"its shape is {np.shape(part)}")
            self.put(batch, row, observation)
        except OverflowError as error:
            raise self.lossy_cast(str(error)) from None
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(f"The observation does not fit {self.space}: {error}.") from None

    def has_types_of(self, value: object) -> bool:
        """Whether each leaf of a value has its space's type, so that storing it changes nothing."""
        pairs = zip(self.parts(value), self._leaf_types, strict=True)
        return all(getattr(part, "dtype", type(part)) == dtype or dtype.hasobject for part, dtype in pairs)

    @functools.cached_property
    def _leaf_types(self) -> list[np.dtype[Any]]:
        return [self._storage(leaf)[0] for _, leaf in self.leaves.values()]

    @functools.cached_property
    def has_whole_numbers(self) -> bool:
        return any(dtype.kind in "biu" for dtype in self._leaf_types)

    def lossy_rows(self, values: Sequence[Any], batch: Array, rows: Iterable[int]) -> dict[int, LossyCastError]:
        """The rows whose values lost more than rounding as they were put into the batch."""
        found = {}
        for (keys, _), column in zip(self.leaves.values(), self.columns(batch), strict=True):
            dtype = column.dtype
            if dtype.hasobject or (dtype.kind == "f" and not np.isinf(column).any()):
                continue
            for row in rows:
                part = values[row]
                for key in keys:
                    part = part[key]
                if getattr(part, "dtype", type(part)) != dtype and (loss := _loss(part, dtype)):
                    found[row] = self.lossy_cast(loss)
        return found

    def check_batch_cast(self, tree: object) -> None:
        for part, dtype in zip(self.parts(tree), self._leaf_types, strict=True):
            if getattr(part, "dtype", None) != dtype and not dtype.hasobject and (loss := _loss(part, dtype)):
                raise self.lossy_cast(loss)

    def lossy_cast(self, loss: str) -> LossyCastError:
        return LossyCastError(
            f"The observation does not fit the type of {self.space}: {loss}. Declare the type that the environment "
            "gives in its observation_space, or convert the values there."
        )

    def row(self, tree: Any, row: int) -> Any:
        return _row_of(self._keys, tree, row) if self.nested else tree[row]

    @functools.cached_property
    def _keys(self) -> Any:
        """The space's dicts and tuples, with None for each leaf. They are quicker to walk than the space."""
        return nest(self.space, itertools.repeat(None))

    def tree(self, batch: Array) -> Any:
        """A batch as users see it: an array, or dicts and tuples of arrays."""
        return nest(self.space, map(np.ascontiguousarray, self.columns(batch))) if self.nested else batch

    def boxed(self, batch: Array, rows: Iterable[int] | None = None) -> Array:
        """A copy. Large rows, or only some, become an array of references, so rearranging them moves no pixels."""
        if self.row_bytes < LARGE_ROW_BYTES:
            return batch.copy()
        boxes = np.empty(len(batch), object)
        for row in range(len(batch)) if rows is None else rows:
            # Ray sends a bare buffer several times as fast as an array, but objects have no bytes to send.
            boxes[row] = batch[row].copy() if self.dtype.hasobject else pickle.PickleBuffer(batch[row].tobytes())
        return boxes

    def unboxed(self, rows: Array) -> Array:
        """A new batch from boxed rows."""
        if self.row_bytes < LARGE_ROW_BYTES:
            return rows.copy()
        if self.dtype.hasobject:
            return np.array(rows.tolist(), self.dtype)
        return np.frombuffer(bytearray().join(rows), self.dtype).reshape(len(rows), *self.shape)

    def split(self, batch: Array) -> list[Any]:
        """One value for each row, sharing no memory with the batch."""
        if not self.nested:
            return self._values(self.space, batch)
        pairs = zip(self.leaves.values(), self.columns(batch), strict=True)
        columns = [self._values(leaf, column) for (_, leaf), column in pairs]
        return [nest(self.space, iter(row)) for row in zip(*columns, strict=True)]

    @staticmethod
    def _values(leaf: Space[Any], column: Array) -> list[Any]:
        if column.ndim > 1:
            return list(column.copy())
        values: list[Any] = [np.array(value) for value in column] if type(leaf) is spaces.Box else column.tolist()
        return values

    def fingerprints(self, batch: Array, weighted: bool = False) -> Array:
        """A few numbers for each row, enough to tell whether a replay ended in the same place.

        Only weighted ones change when the values of a large leaf trade places, as in a mirrored image.
        """
        return np.concatenate([_fingerprints(column, weighted) for column in self.columns(batch)], axis=1)

    @functools.cached_property
    def has_large_leaves(self) -> bool:
        """Whether a fingerprint holds means, and not only the values themselves."""
        return any(column.size > FINGERPRINT_SIZE for column in self.columns(self.blank(1)))

    def alike(self, first: Array, second: Array) -> bool:
        """Whether two fingerprints agree. Cameras may differ by pixel noise, and other values in their last bits."""
        slack = np.where(self.camera_places, PIXEL_NOISE, ABSOLUTE_TOLERANCE)
        return first.shape == second.shape and bool(np.isclose(first, second, RELATIVE_TOLERANCE, slack, True).all())

    @functools.cached_property
    def camera_places(self) -> Array:
        """Which numbers of a fingerprint come from camera images."""
        columns = self.columns(self.blank(1))
        return np.concatenate([np.full(_fingerprints(column).shape[1], _is_camera(column)) for column in columns])


def _row_of(keys: Any, tree: Any, row: int) -> Any:
    if type(keys) is dict:
        return {key: tree[key][row] if own is None else _row_of(own, tree[key], row) for key, own in keys.items()}
    return tuple([tree[n][row] if own is None else _row_of(own, tree[n], row) for n, own in enumerate(keys)])


def _loss(value: object, dtype: np.dtype[Any]) -> str:
    """What a cast would do to the value, if that is more than rounding a float."""
    given = as_array(value)
    if given.dtype == dtype or given.dtype.kind not in "iuf":
        return ""
    with np.errstate(all="ignore"):
        cast = given.astype(dtype)
    is_lost = np.isinf(cast) & np.isfinite(given) if dtype.kind == "f" else cast != given
    return f"{given[is_lost][0]} would become {cast[is_lost][0]}" if is_lost.any() else ""


def _is_camera(column: Array) -> bool:
    return column.dtype == np.uint8 and column.ndim >= 3 and column[0].size >= 256


@functools.lru_cache(maxsize=64)
def _weights(size: int, is_camera: bool) -> Array:
    """For one block of a leaf. Stored runs depend on them, so they come from a generator that NumPy never changes."""
    spread = np.random.RandomState(0).uniform(-1, 1, size)
    # For an image, the spread grows with the block, so that a small object shows but pixel noise does not.
    weights: Array = (1 + spread * (math.sqrt(size) / 4 if is_camera else 0.9)) / size
    return weights


def _weighted_means(block: Array, is_camera: bool) -> Array:
    means: Array = np.einsum("ij,j->i", block, _weights(block.shape[1], is_camera))
    return means


def _fingerprints(column: Array, weighted: bool = False) -> Array:
    if column.dtype == object:
        texts = [value if isinstance(value, str) else "" for value in column]
        return np.array([[zlib.crc32(text.encode()) % 2**16] for text in texts], np.float32)
    flat = column.reshape(len(column), -1)
    if flat.shape[1] > FINGERPRINT_SIZE:
        blocks = np.array_split(flat, FINGERPRINT_SIZE, axis=1)
        if weighted:
            flat = np.stack([_weighted_means(block, _is_camera(column)) for block in blocks], axis=1)
        else:
            flat = np.stack([block.mean(axis=1, dtype=np.float64) for block in blocks], axis=1)
    return flat.astype(np.float32)


class MisfitError(InputError):
    """An action does not fit the space. `rows` names the rows at fault, if the others are valid."""

    def __init__(self, message: str, rows: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.rows = rows


class NotFiniteError(MisfitError):
    """An action holds NaN or infinity."""


class ContinuousActionError(MisfitError):
    """An action for a discrete space is not a whole number."""


def is_misfit(error: BaseException) -> bool:
    """Whether an error shows that the policy or the environment does not fit its space. NaN is one episode's fault."""
    return isinstance(error, MisfitError | LossyCastError) and not isinstance(error, NotFiniteError)


class ActionLayout(Layout):
    """Checks actions where they enter, and holds them in a form that is stored without pickle."""

    def __init__(self, space: Space[Any]) -> None:
        super().__init__(space)
        few = isinstance(space, spaces.Discrete) and range(space.start, space.start + min(space.n, 1024))
        self._choices = frozenset(few or ())
        self._is_float_box = isinstance(space, spaces.Box) and self.dtype.kind == "f"
        self._leaf_layouts = [ActionLayout(leaf) for _, leaf in self.leaves.values()] if self.nested else []

    def _storage(self, leaf: Space[Any]) -> tuple[np.dtype[Any], tuple[int, ...]]:
        if isinstance(leaf, spaces.Text):
            return np.dtype(f"U{leaf.max_length}"), ()
        if not is_numeric(leaf):
            raise InputError(
                f"Actions of the space {leaf} cannot be recorded. Wrap the environment so that it takes Box, "
                "Discrete, MultiDiscrete, MultiBinary or Text actions, or a Dict or Tuple of them."
            )
        return super()._storage(leaf)

    @functools.cached_property
    def wide_dtype(self) -> np.dtype[Any]:
        """With float64 for every float, as `make_vec` passes such actions on."""
        if not self.nested:
            return np.dtype(np.float64) if self.dtype.kind == "f" else self.dtype
        pairs = zip(self.leaves, self._leaf_layouts, strict=True)
        return np.dtype([(path, leaf.wide_dtype, leaf.shape) for path, leaf in pairs], align=True)

    def random(self, count: int, seed: int) -> Array:
        """A batch of the space's own samples."""
        space, batch = copy.deepcopy(self.space), self.blank(count)
        space.seed(seed)
        for row in range(count):
            self.put(batch, row, space.sample())
        return batch

    def pack_unrounded(self, actions: object, active: Array) -> Array:
        """Like `pack`, but in `wide_dtype` if any were given as float64: rounding would change the episodes."""
        packed = self.pack(actions, active)
        if packed is actions or self.wide_dtype == self.dtype:
            return packed
        given = list(map(as_array, self._given_parts(actions)))
        pairs = zip(given, self.columns(packed), strict=True)
        if not any(part.dtype == np.float64 and column.dtype in NARROW_FLOATS for part, column in pairs):
            return packed
        wide = packed.astype(self.wide_dtype)
        for part, column in zip(given, self.columns(wide), strict=True):
            if column.dtype.kind == "f":
                column[:] = part.reshape(column.shape)
        return wide

    def _given_parts(self, actions: object) -> Sequence[Any]:
        """A batch for each leaf, from a batch of the space or from a list of single actions."""
        try:
            if self.nested and isinstance(actions, list) and all(isinstance(row, Mapping | tuple) for row in actions):
                return list(zip(*map(self.parts, actions), strict=True))
            return self.parts(actions)
        except (LookupError, TypeError) as error:
            raise MisfitError(f"The policy's action lacks a part of {self.space} ({error!r}).") from None

    def pack(self, actions: object, active: Array) -> Array:
        """Check a batch of actions and cast it to the space's type. Idle rows may hold anything."""
        if type(actions) is np.ndarray and actions.dtype == self.dtype and actions.shape == active.shape + self.shape:
            # The common cases, at a fraction of the cost. A sum of squares is finite only if all its terms are.
            if self._choices and self._choices.issuperset(actions.tolist()):
                return actions
            if self._is_float_box and math.isfinite(np.vdot(actions, actions)):
                return actions
        if not self.nested:
            return self._checked(actions, active)
        batch, parts = np.zeros(len(active), self.dtype), self._given_parts(actions)
        for path, layout, part in zip(self.leaves, self._leaf_layouts, parts, strict=True):
            batch[path] = layout.pack(part, active)
        return batch

    def pack_chunk(self, actions: Any) -> Array:
        """The same for one row's actions over several steps. It shares no memory with them."""
        try:
            count = len(self.parts(actions)[0] if self.nested and not isinstance(actions, list) else actions)
        except (LookupError, TypeError):
            count = 0
        is_one_action = count > 1 and not self.nested and getattr(actions, "shape", None) == self.shape
        if not count or is_one_action:
            raise MisfitError(
                f"A chunk must be a sequence of one or more actions of {self.space}, not {actions!r:.80}."
            )
        return self.pack(actions, np.ones(count, bool)).copy()

    def _checked(self, actions: object, active: Array) -> Array:
        leaf = self.space
        if hasattr(actions, "log_prob"):
            raise MisfitError("A batched act() returned a distribution. Return its .mode or its .sample().")
        try:
            batch = as_array(actions)
        except (ValueError, TypeError, RuntimeError) as error:
            raise MisfitError(f"The policy's actions are not an array that fits {leaf}: {error}") from None
        kind, shape = batch.dtype.kind, (len(active), *(leaf.shape or ()))
        if batch.shape != shape:
            if batch.size != len(active) or batch.size != np.prod(shape):
                raise MisfitError(
                    f"The policy's actions have shape {batch.shape}, but {len(active)} row(s) of {leaf} need {shape}. "
                    "Is it a policy for another environment?"
                )
            batch = batch.reshape(shape)
        if isinstance(leaf, spaces.Text):
            _refuse(np.array([value not in leaf for value in batch.tolist()]), batch, active, leaf, MisfitError)
            return batch.astype(f"U{leaf.max_length}")
        if kind not in "biuf":
            given = actions if isinstance(actions, list) else batch
            rows = tuple(row for row, each in enumerate(given) if np.asarray(each).dtype.kind not in "biuf")
            raise MisfitError(
                f"The policy's action {given[min(rows, default=0)]!r} does not fit {leaf}: return numbers.", rows
            )
        if kind == "f" and not np.isfinite(batch).all():
            _refuse(~np.isfinite(batch), batch, active, leaf, NotFiniteError)
            batch = np.nan_to_num(batch, posinf=0, neginf=0)
        cast = batch.astype(leaf.dtype, copy=False)
        if kind == "f" and cast.dtype.kind != "f":
            _refuse(batch != np.rint(batch), batch, active, leaf, ContinuousActionError)
        if not isinstance(leaf, spaces.Box):
            size = leaf.nvec if isinstance(leaf, spaces.MultiDiscrete) else 2
            size = leaf.n if isinstance(leaf, spaces.Discrete) else size
            offset = cast - getattr(leaf, "start", 0)
            _refuse((cast != batch) | (offset < 0) | (offset >= size), batch, active, leaf, MisfitError)
        elif cast.dtype.kind != "f":  # it would wrap around
            _refuse(cast != batch, batch, active, leaf, MisfitError)
        return cast


_REFUSALS: dict[type[MisfitError], str] = {
    NotFiniteError: "it holds NaN or infinity",
    ContinuousActionError: "it is not a whole number. Is this a policy for continuous actions? If not, return an int",
}


def _refuse(bad: Array, batch: Array, active: Array, leaf: Space[Any], error: type[MisfitError]) -> None:
    rows = np.flatnonzero(bad.reshape(len(active), -1).any(axis=1) & active).tolist()
    if rows:
        reason = _REFUSALS.get(error, "return an action that this space contains")
        raise error(f"The policy's action {batch[rows[0]]} does not fit {leaf}: {reason}.", tuple(rows))
