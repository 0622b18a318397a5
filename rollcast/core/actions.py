"""Checks the actions that a policy gives against the action space."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollcast.core.arrays import as_array
from rollcast.core.errors import InputError
from rollcast.core.layout import Layout, LossyCastError, is_numeric
from rollcast.core.records import Array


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

    def random(self, count: int, seed: int) -> Array:
        """A batch of the space's own samples."""
        space, batch = copy.deepcopy(self.space), self.blank(count)
        space.seed(seed)
        for row in range(count):
            self.put(batch, row, space.sample())
        return batch

    def pack(self, actions: Any, active: Array) -> Array:
        """Check a batch of actions and cast it to the space's type. Idle rows may hold anything."""
        if type(actions) is np.ndarray and actions.dtype == self.dtype and actions.shape == active.shape + self.shape:
            # The common cases, at a fraction of the cost. A sum of squares is finite only if all its terms are.
            if self._choices and self._choices.issuperset(actions.tolist()):
                return actions
            if self._is_float_box and math.isfinite(np.vdot(actions, actions)):
                return actions
        if not self.nested:
            return self._checked(actions, active)
        try:
            by_row = isinstance(actions, list) and all(isinstance(row, Mapping | tuple) for row in actions)
            parts = list(zip(*map(self.parts, actions), strict=True)) if by_row else self.parts(actions)
        except (LookupError, TypeError) as error:
            raise MisfitError(f"The policy's action lacks a part of {self.space} ({error!r}).") from None
        batch = np.zeros(len(active), self.dtype)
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

    def _checked(self, actions: Any, active: Array) -> Array:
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
