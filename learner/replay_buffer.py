"""A replay buffer of bounded size."""

import functools
from collections import defaultdict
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

NONE = EPISODES = -1  # for no place; and for the chain of whole episodes, where a slot's has its number
_whole = functools.partial(whole_number, has_flag=False)


@dataclass
class _Chain:
    """Steps that follow each other: those of one slot through its fragments, or those of whole episodes."""

    held: int = 0
    last: int = 0  # the number of its latest step, among all that were ever added
    episode: int = NONE  # that step's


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
        self.capacity = _whole("capacity", capacity, 1, 2**40)
        self._min_size = _whole("min_size", min_size, 1, capacity)
        self._ratio = real_number("samples_per_insert", samples_per_insert, low=0, has_flag=False)
        self._rng = np.random.default_rng(seed)
        self._store: dict[str, Any] = {}
        self._added, self._allowance = 0, 0.0
        self._chains = defaultdict[int, _Chain](_Chain)
        self._last_fragment: tuple[int, int | None] | None = None  # its stream and its number
        # For each place: that of the next step in its chain, and which chain that is.
        self._following = np.zeros(self.capacity, np.int64)
        self._owners = np.zeros(self.capacity, np.int32)

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, item: Episode | Fragment) -> None:
        """Store the steps of an episode or a fragment. A fragment's columns go on from those of the last one.

        An extra is zero in the steps that came without it.
        """
        if not isinstance(item, Episode | Fragment):
            raise InputError(f"Add one episode or fragment at a time, not a {type(item).__name__}.")
        if isinstance(item, Fragment):
            return self._add_fragment(item)
        last = np.arange(item.length) == item.length - 1
        steps = {
            "observations": each_array(lambda array: array[:-1], item.observations),
            "next_observations": each_array(lambda array: array[1:], item.observations),
            "terminated": last & item.terminated,
            "truncated": last & item.truncated,
            "first": last[::-1],
        }
        steps |= {name: getattr(item, name) for name in ("actions", "rewards", "extras")}
        return self._write(steps, {EPISODES: item.length})

    def _add_fragment(self, fragment: Fragment) -> None:
        follows = fragment.number is None or (fragment.stream, fragment.number - 1) == self._last_fragment
        first = fragment.first.copy()
        counts = fragment.active.sum(axis=0)
        self._last_fragment = fragment.stream, fragment.number
        for slot in np.flatnonzero(counts).tolist():
            chain = self._chains[slot]
            times = np.flatnonzero(fragment.active[:, slot])
            if not (follows and chain.episode == fragment.episodes[times[0], slot]):
                first[times[0], slot] = True
                if chain.held:  # its episode was lost or left, so a learner must bootstrap there
                    place = chain.last % self.capacity
                    self._store["truncated"][place] |= ~self._store["terminated"][place]
            chain.episode = fragment.episodes[times[-1], slot]
        steps = {name: getattr(fragment, name) for name in Sample.__annotations__} | {"first": first}
        by_slot = {slot: count for slot, count in enumerate(counts.tolist()) if count}
        self._write(each_array(lambda array: array.swapaxes(0, 1)[fragment.active.T], steps), by_slot)

    def _link(self, counts: Mapping[int, int]) -> None:
        """For steps that are about to be stored, chain after chain."""
        for key, count in counts.items():
            chain = self._chains[key]
            numbers = np.arange(self._added, self._added + count)[-self.capacity :]
            places = numbers % self.capacity
            replaced = min(self._added + count - self.capacity, self._added)
            old = np.arange(max(0, self._added - self.capacity), max(0, replaced)) % self.capacity
            for owner, lost in zip(*np.unique(self._owners[old], return_counts=True), strict=True):
                self._chains[owner].held -= lost
            if chain.held:
                self._following[chain.last % self.capacity] = places[0]
            self._following[places] = np.append(places[1:], NONE)
            self._owners[places] = key
            chain.last, chain.held, self._added = numbers[-1], chain.held + len(places), self._added + count

    def _write(self, steps: dict[str, Any], counts: Mapping[int, int]) -> None:
        self._store = self._store or each_array(
            lambda array: np.zeros((self.capacity, *array.shape[1:]), array.dtype), steps
        )
        stored, count = self._store["extras"], len(steps["rewards"])
        blanks = {name: np.zeros((count, *column.shape[1:]), column.dtype) for name, column in stored.items()}
        steps = steps | {"extras": blanks | steps["extras"]}
        for name, values in steps["extras"].items():
            if name not in stored:
                stored[name] = np.zeros((self.capacity, *values.shape[1:]), values.dtype)
            stored[name] = widened(stored[name], values)
        before = self._added
        self._link(counts)
        places = np.arange(max(before, self._added - self.capacity), self._added) % self.capacity
        for column, values in _pairs(self._store, steps):
            column[places] = values[len(values) - len(places) :]
        self._allowance += self._ratio * max(0, self._added - max(before, self._min_size - 1))

    def _longest(self) -> int:
        return max((chain.held for chain in self._chains.values()), default=0)

    def sample(self, size: int, length: int | None = None) -> Sample:
        """Draw `size` transitions, or sequences of `length` steps, uniformly and with replacement.

        The result has `observations`, `actions`, `rewards`, `next_observations`, `terminated`, `truncated`, `first` and
        `extras`. A sequence goes into another episode only after a step that is `terminated` or `truncated`, and
        `first` marks where.
        """
        span = _whole("length", length or 1, 1, self.capacity)
        if self._longest() < span:
            raise InputError(f"The buffer holds {self._longest()} steps in a row, too few to sample {span}. Add more.")
        size = _whole("size", size, 1, 2**31)
        places = np.zeros((0, span), np.int64)
        while len(places) < size:  # those that run into the end of what is stored are drawn again
            drawn = [self._rng.integers(self._added - len(self), self._added, size) % self.capacity]
            for _ in range(span - 1):
                drawn.append(np.where(drawn[-1] == NONE, NONE, self._following[drawn[-1]]))
            places = np.concatenate([places, np.stack(drawn, axis=1)[drawn[-1] != NONE]])[:size]
        places = places[:, 0] if length is None else places
        return Sample(**each_array(lambda column: column[places], self._store))

    def batches(self, size: int, length: int | None = None) -> Iterator[Sample]:
        """Yield as many samples as `samples_per_insert` now allows, once `min_size` steps are stored."""
        cost = _whole("size", size, 1, 2**31) * (length or 1)
        while self._allowance >= cost and self._longest() >= (length or 1):
            self._allowance -= cost
            yield self.sample(size, length)
