"""Keeps batch steps as a block of (time, slot) columns, and notes where each episode lies in it."""

import time
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rollcast.actors.batches.interface import EpisodeEnd
from rollcast.actors.collectors.columns import Columns
from rollcast.actors.collectors.splitting import EpisodeBatch, EpisodeSplitter, join_batches
from rollcast.core.jobs import Job
from rollcast.core.records import Array, blank_table

# The numbers that are noted of each episode: those known at its start, and then those known at its end.
START_FIELDS = ("episode", "index", "seed", "slot", "first_version", "start")
END_FIELDS = ("batch_steps", "length", "terminated", "truncated", "last_version", "is_dropped")
NOTE = np.dtype([(name, np.int64) for name in (*START_FIELDS, *END_FIELDS)])


class StepBuffer:
    """Buffers a sampler's steps. They are split into episodes only when the block is full, or in `take_finished`."""

    def __init__(self, width: int) -> None:
        self.batch_steps = 0
        self.finished_steps = 0
        self._width, self._splitter = width, EpisodeSplitter(width)
        self.columns = Columns(width)
        self._starts: dict[int, tuple[int, ...]] = {}  # START_FIELDS, by slot in play
        self._began = [0] * width  # the batch step of each slot's start, moved on by those in which it waited
        self._finished: list[EpisodeBatch] = []
        self._clear_block()

    def _clear_block(self) -> None:
        self._notes: list[int] = []
        self._waits: list[tuple[int, int]] = []  # each a row and a slot
        # Of the episodes that finished, and were not dropped:
        self._end_times: list[float] = []
        self._finals: list[Array] = []

    def begin(self, jobs: Mapping[int, Job], version: int) -> None:
        now = self.batch_steps
        for slot, job in jobs.items():
            self._starts[slot], self._began[slot] = (*job, slot, version, now), now

    def episode(self, slot: int) -> int:
        """The number of the slot's episode in play."""
        return self._starts[slot][0]

    def length(self, slot: int) -> int:
        return self.batch_steps - self._began[slot]

    def advance(self, ends: Sequence[EpisodeEnd], finals: Array, version: int, waiting: Collection[int] = ()) -> None:
        """Completes a batch step, in which the `waiting` slots stood still. `finals` has a row for each of `ends`."""
        for slot in waiting:
            self._waits.append((self.columns.row, slot))
            self._began[slot] += 1
        self.columns.row += 1
        self.batch_steps = now = self.batch_steps + 1
        if ends:
            notes, starts, began = self._notes, self._starts, self._began
            for slot, terminated, truncated, _ in ends:
                notes += starts.pop(slot)
                notes += (now, now - began[slot], terminated, truncated, version, False)
                self.finished_steps += now - began[slot]
            self._end_times += [time.time()] * len(ends)
            self._finals.append(finals)
        if self.columns.row == self.columns.rows:
            self._split_block()

    def drop(self, slot: int) -> None:
        """Forgets the slot's episode in play."""
        self._notes += (*self._starts.pop(slot), self.batch_steps, self.length(slot), False, False, 0, True)

    def take_finished(self) -> EpisodeBatch | None:
        """Removes the finished episodes from the buffer, and gives them."""
        if not self.finished_steps:
            return None
        self._split_block()
        finished, self._finished, self.finished_steps = self._finished, [], 0
        return join_batches(finished)

    def _split_block(self) -> None:
        notes = np.fromiter(self._notes, np.int64, len(self._notes)).view(NOTE)
        by_slot = notes[np.argsort(notes["slot"], kind="stable")]
        columns = self._splitter.split(self.columns.written(), self._stepped(notes), by_slot)
        if self._finals:
            notes = notes[notes["is_dropped"] == 0]
            if len(notes) < len(by_slot):
                is_kept = np.repeat(by_slot["is_dropped"] == 0, by_slot["length"])
                columns = {name: column[is_kept] for name, column in columns.items()}
            table, order = blank_table(len(notes)), np.argsort(notes["slot"], kind="stable")
            for name in {*START_FIELDS, *END_FIELDS} - {"start", "is_dropped"}:
                table[name] = notes[name]
            table["time"] = self._end_times
            self._finished.append(EpisodeBatch(table.take(order), np.concatenate(self._finals)[order], columns))
        self.columns.clear()
        self._clear_block()

    def _stepped(self, notes: Array) -> Array:
        """Which places of the block hold a step of an episode, be it over or in play."""
        first = self.batch_steps - self.columns.row
        changes = np.zeros((self.columns.row + 1, self._width), np.int8)
        np.add.at(changes, (np.maximum(notes["start"] - first, 0), notes["slot"]), np.int8(1))
        np.add.at(changes, (notes["batch_steps"] - first, notes["slot"]), np.int8(-1))
        for slot, (*_, start) in self._starts.items():
            changes[max(start - first, 0), slot] += 1
        stepped: Array = changes[:-1].cumsum(axis=0, dtype=np.int8) > 0
        if self._waits:
            stepped[tuple(np.transpose(self._waits))] = False
        return stepped
