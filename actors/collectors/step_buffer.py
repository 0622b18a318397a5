"""Turns batch steps into whole episodes, with a few array operations for each step and none for each row."""

import time
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from rollcast.core.arrays import widened
from rollcast.core.records import ROW, UNKNOWN, Array


@dataclass(frozen=True)
class EpisodeBatch:
    """Finished episodes, end to end. One of T steps takes T + 1 places in each column."""

    table: Array
    finals: Array
    columns: dict[str, Array]

    @property
    def ends(self) -> Array:
        """Each episode's last place, which is for its final observation."""
        ends: Array = np.cumsum(self.table["length"] + 1) - 1
        return ends

    def steps(self, name: str) -> Array:
        return np.delete(self.columns[name], self.ends, axis=0)


class StepBuffer:
    """Each row has its own stretch of every column: its finished episodes, then the one in play."""

    def __init__(self, width: int) -> None:
        self.batch_steps = 0
        self.finished_steps = 0
        self._width, self._capacity = width, 64
        self._room = 0  # batch steps that surely fit
        self._columns: dict[str, Array] = {}
        self._bases = np.arange(width) * self._capacity
        self._cursors = self._bases.copy()
        self._advance = np.zeros(width, np.int64)  # 1 for rows in play
        self._filled = [0] * width  # places taken by finished episodes
        self._heads: list[tuple[int, ...]] = [()] * width
        self._began = [0] * width
        self._rows: list[list[tuple[Any, ...]]] = [[] for _ in range(width)]
        self._finals: list[list[Array]] = [[] for _ in range(width)]

    def open(self, row: int, episode: int, index: int, seed: int, version: int) -> None:
        self._heads[row] = (episode, index, seed, row, version)
        self._began[row] = self.batch_steps
        self._advance[row] = 1

    def index(self, row: int) -> int:
        """Of the row's episode in play."""
        return self._heads[row][1]

    def length(self, row: int) -> int:
        return self.batch_steps - self._began[row]

    def write(self, name: str, values: Any) -> None:
        """A column's value for every row, at this batch step."""
        column = self._columns.get(name)
        if column is None:
            sample = np.asarray(values)
            column = self._columns[name] = np.zeros((self._width * self._capacity, *sample.shape[1:]), sample.dtype)
        elif type(values) is np.ndarray and values.dtype != column.dtype:
            column = self._columns[name] = widened(column, values)
        column[self._cursors] = values

    def advance(self) -> None:
        if self._room <= 0:
            self._make_room()
        self._cursors += self._advance
        self._room -= 1
        self.batch_steps += 1

    def close(self, row: int, terminated: bool, truncated: bool, version: int, final: Array) -> None:
        length = self.batch_steps - self._began[row]
        tail = (version, length, terminated, truncated, self.batch_steps, time.time(), 0.0, UNKNOWN, 0.0)
        self._rows[row].append(self._heads[row] + tail)
        self._finals[row].append(final)
        self._filled[row] += length + 1
        self.finished_steps += length
        self.drop(row)

    def drop(self, row: int) -> None:
        """Forget the row's episode in play."""
        self._cursors[row] = row * self._capacity + self._filled[row]
        self._advance[row] = 0

    def cut(self) -> EpisodeBatch | None:
        """Take the finished episodes off the tape."""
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
                        column[cursor - filled : cursor] = None  # let boxed pictures go
        table = np.array(list(chain(*self._rows)), ROW)
        cut = EpisodeBatch(table, np.concatenate(list(chain(*self._finals))), columns)
        self._cursors -= self._filled
        self._filled, self.finished_steps = [0] * self._width, 0
        self._rows, self._finals = [[] for _ in self._rows], [[] for _ in self._finals]
        return cut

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
