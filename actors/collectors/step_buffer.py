"""Turns batch steps into whole episodes, with a few array operations for each step and none for each slot."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from rollcast.core.arrays import widened
from rollcast.core.jobs import Job
from rollcast.core.records import ROW, UNKNOWN, Array


@dataclass(frozen=True)
class EpisodeBatch:
    """Finished episodes, end to end. One of T steps takes T + 1 places in each column."""

    table: Array  # (n,) of ROW
    finals: Array  # (n, ...): the final observations
    columns: dict[str, Array]

    @property
    def ends(self) -> Array:
        """Each episode's last place, which is for its final observation."""
        ends: Array = np.cumsum(self.table["length"] + 1) - 1
        return ends

    def steps(self, name: str) -> Array:
        return np.delete(self.columns[name], self.ends, axis=0)


class StepBuffer:
    """Each slot has its own stretch of every column: its finished episodes, then the one in play."""

    def __init__(self, width: int) -> None:
        self.batch_steps = 0
        self.finished_steps = 0
        self._width, self._capacity = width, 64
        self._room = 0  # batch steps that surely fit
        self._columns: dict[str, Array] = {}
        self._bases = np.arange(width) * self._capacity
        self._cursors = self._bases.copy()
        self._advance = np.zeros(width, np.int64)  # 1 for slots in play
        self._filled = [0] * width  # places taken by finished episodes
        self._heads: list[tuple[int, ...]] = [()] * width  # the first fields of each slot's next ledger row
        self._began = [0] * width
        self._ledger_rows: list[list[tuple[Any, ...]]] = [[] for _ in range(width)]
        self._finals: list[list[Array]] = [[] for _ in range(width)]

    def begin(self, slot: int, job: Job, version: int) -> None:
        self._heads[slot] = (*job, slot, version)
        self._began[slot] = self.batch_steps
        self._advance[slot] = 1

    def episode(self, slot: int) -> int:
        """The number of the slot's episode in play."""
        return self._heads[slot][0]

    def length(self, slot: int) -> int:
        return self.batch_steps - self._began[slot]

    def write(self, name: str, values: Any) -> None:
        """Sets a column's value for every slot at this batch step. The column widens if the values need that."""
        column = self._columns.get(name)
        if column is None:
            sample = np.asarray(values)
            column = self._columns[name] = np.zeros((self._width * self._capacity, *sample.shape[1:]), sample.dtype)
        elif type(values) is np.ndarray and values.dtype != column.dtype:
            column = self._columns[name] = widened(column, values)
        column[self._cursors] = values

    def advance(self, waiting: Collection[int] = ()) -> None:
        """The `waiting` slots took no step, so their values are written again at the next one."""
        if self._room <= 0:
            self._make_room()
        self._cursors += self._advance
        for slot in waiting:
            self._cursors[slot] -= 1
            self._began[slot] += 1
        self._room -= 1
        self.batch_steps += 1

    def end(self, slot: int, terminated: bool, truncated: bool, version: int, final: Array) -> None:
        length = self.batch_steps - self._began[slot]
        tail = (version, length, terminated, truncated, self.batch_steps, time.time(), 0.0, UNKNOWN, 0.0)
        self._ledger_rows[slot].append(self._heads[slot] + tail)
        self._finals[slot].append(final)
        self._filled[slot] += length + 1
        self.finished_steps += length
        self.drop(slot)

    def drop(self, slot: int) -> None:
        """Forgets the slot's episode in play."""
        self._cursors[slot] = slot * self._capacity + self._filled[slot]
        self._advance[slot] = 0

    def take_finished(self) -> EpisodeBatch | None:
        """Removes the finished episodes from the buffer, and gives them."""
        if not self.finished_steps:
            return None
        stretches = list(zip(self._bases.tolist(), self._filled, self._cursors.tolist(), strict=True))
        columns = {}
        for name, column in self._columns.items():
            columns[name] = np.concatenate([column[base : base + filled] for base, filled, _ in stretches])
            for base, filled, cursor in stretches:
                if filled:
                    column[base : cursor - filled] = column[base + filled : cursor]
                    if column.dtype == object:
                        column[cursor - filled : cursor] = None  # frees the images that it refers to
        table = np.array(list(chain(*self._ledger_rows)), ROW)
        finished = EpisodeBatch(table, np.concatenate(list(chain(*self._finals))), columns)
        self._cursors -= self._filled
        self._filled, self.finished_steps = [0] * self._width, 0
        self._ledger_rows, self._finals = [[] for _ in self._ledger_rows], [[] for _ in self._finals]
        return finished

    def _make_room(self) -> None:
        used = self._cursors - self._bases
        if used.max() > self._capacity * 3 // 4:
            self._capacity *= 2
            bases = np.arange(self._width) * self._capacity
            for name, old in self._columns.items():
                new = self._columns[name] = np.zeros((len(old) * 2, *old.shape[1:]), old.dtype)
                for source, target, count in zip(self._bases, bases, used, strict=True):
                    new[target : target + count + 1] = old[source : source + count + 1]
            self._bases, self._cursors = bases, bases + used
        self._room = (self._capacity - int(used.max())) // 2 - 1  # a last step takes two places
