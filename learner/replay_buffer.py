"""A replay buffer of bounded size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast.data.agents import each_array
from rollcast.data.arrays import widened
from rollcast.data.records import Array, Episode
from rollcast.data.transitions import Fragment
from rollcast.errors import InputError
from rollcast.options.checks import real_number, whole_number


@dataclass(eq=False)
class Sample:
    """Arrays of (size, ...) for transitions, or (size, length, ...) for sequences."""

    observations: Any
    actions: Any
    rewards: Array
    next_observations: Any
    terminated: Array
    truncated: Array
    first: Array  # nothing before this step leads to it
    extras: dict[str, Array]


def _pairs(store: Any, values: Any) -> Iterator[tuple[Array, Array]]:
    if isinstance(store, Mapping | tuple):
        for key in store if isinstance(store, Mapping) else range(len(store)):
            yield from _pairs(store[key], values[key])
    else:
        yield store, values


class ReplayBuffer:
    """Holds the latest `capacity` steps. When it is full, each new step replaces the oldest.

    With `samples_per_insert`, `batches` yields only so many steps for each that was added. Since
    a rollout waits for its consumer, that ties the pace of acting to that of learning.
    """

    def __init__(self, capacity: int, *, samples_per_insert: float = 1.0, min_size: int = 1, seed: int = 0) -> None:
        self.capacity = whole_number("capacity", capacity, 1, 2**40)
        self._min_size = whole_number("min_size", min_size, 1, capacity)
        self._ratio = real_number("samples_per_insert", samples_per_insert, low=0)
        self._rng = np.random.default_rng(seed)
        self._store: dict[str, Any] = {}
        self._added, self._allowance = 0, 0.0

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, item: Episode | Fragment) -> None:
        """Store the steps of an episode or a fragment."""
        if not isinstance(item, Episode | Fragment):
            raise InputError(f"Add one episode or fragment at a time, not a {type(item).__name__}.")
        if isinstance(item, Episode):
            last = np.arange(item.length) == item.length - 1
            steps = {
                "observations": each_array(lambda array: array[:-1], item.observations),
                "next_observations": each_array(lambda array: array[1:], item.observations),
                "terminated": last & item.terminated,
                "truncated": last & item.truncated,
                "first": last[::-1],
            }
            self._write(steps | {name: getattr(item, name) for name in ("actions", "rewards", "extras")})
        else:
            # Column after column. Each starts anew, since the step stored before it is another slot's.
            steps = {name: getattr(item, name) for name in Sample.__annotations__}
            steps["first"] = item.first | (np.arange(len(item.first)) == 0)[:, None]
            self._write(each_array(lambda array: array.swapaxes(0, 1)[item.active.T], steps))

    def _write(self, steps: dict[str, Any]) -> None:
        self._store = self._store or each_array(
            lambda array: np.zeros((self.capacity, *array.shape[1:]), array.dtype), steps
        )
        for name, values in steps["extras"].items():
            if name in (stored := self._store["extras"]):
                stored[name] = widened(stored[name], values)
        before, self._added = self._added, self._added + len(steps["rewards"])
        places = np.arange(max(before, self._added - self.capacity), self._added) % self.capacity
        for column, values in _pairs(self._store, steps):
            column[places] = values[len(values) - len(places) :]
        self._allowance += self._ratio * max(0, self._added - max(before, self._min_size - 1))

    def sample(self, size: int, length: int | None = None) -> Sample:
        """Draw `size` transitions, or sequences of `length` steps, uniformly and with replacement.

        The result has `observations`, `actions`, `rewards`, `next_observations`, `terminated`, `truncated`, `first` and
        `extras`. A sequence may cross from one episode or fragment into another, and `first` marks where.
        """
        span = whole_number("length", length or 1, 1, self.capacity)
        if len(self) < span:
            raise InputError(f"The buffer holds {len(self)} steps, too few to sample {span}. Add episodes first.")
        starts = self._rng.integers(
            self._added - len(self), self._added - span + 1, whole_number("size", size, 1, 2**31)
        )
        places = (starts if length is None else starts[:, None] + np.arange(length)) % self.capacity
        return Sample(**each_array(lambda column: column[places], self._store))

    def batches(self, size: int, length: int | None = None) -> Iterator[Sample]:
        """Yield as many samples as `samples_per_insert` now allows, once `min_size` steps are stored."""
        cost = whole_number("size", size, 1, 2**31) * (length or 1)
        while self._allowance >= cost and len(self) >= (length or 1):
            self._allowance -= cost
            yield self.sample(size, length)
