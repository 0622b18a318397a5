"""Splits blocks of steps into whole episodes, with no Python work for each episode."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rollcast.core.records import Array, join_tables


@dataclass(frozen=True)
class EpisodeBatch:
    """Finished episodes. Each column has their steps end to end."""

    table: Array  # (n,) of ROW
    finals: Array  # (n, ...): the final observations
    columns: dict[str, Array]

    def select(self, keep: Array) -> "EpisodeBatch":
        if keep.all():
            return self
        steps = np.repeat(keep, self.table["length"])
        columns = {name: column[steps] for name, column in self.columns.items()}
        return EpisodeBatch(self.table[keep], self.finals[keep], columns)


def join_batches(batches: Sequence[EpisodeBatch]) -> EpisodeBatch:
    if len(batches) == 1:
        return batches[0]
    columns = {name: _joined([batch.columns[name] for batch in batches]) for name in batches[-1].columns}
    table, finals = join_tables([batch.table for batch in batches]), _joined([batch.finals for batch in batches])
    return EpisodeBatch(table, finals, columns)


def _joined(pieces: Sequence[Array]) -> Array:
    """A column's type only ever widens, so the last piece has the one that fits all."""
    return np.concatenate(pieces, dtype=pieces[-1].dtype, casting="unsafe")


class EpisodeSplitter:
    """Holds the steps of each slot's unfinished episode from one block to the next."""

    def __init__(self, width: int) -> None:
        self._held: dict[str, list[list[Array]]] = defaultdict(lambda: [[] for _ in range(width)])  # by column and slot
        self.held_steps = np.zeros(width, np.int64)

    def drop(self, slot: int) -> None:
        """Forgets the steps that the slot has from earlier blocks."""
        self.held_steps[slot] = 0
        for by_slot in self._held.values():
            by_slot[slot].clear()

    def split(self, block: Mapping[str, Array], stepped: Array, table: Array) -> dict[str, Array]:
        """Gives the steps of the table's episodes, which ended in this block and are in order of slot, then of time.

        The block's columns are (time, slot, ...), and `stepped` says which of their places hold a step.
        """
        stepped = np.ascontiguousarray(stepped.T)
        new_steps = stepped.sum(axis=1)
        wanted = np.bincount(table["slot"], table["length"], len(new_steps)).astype(np.int64)
        stops = np.cumsum(new_steps)
        starts = stops - new_steps
        cuts = starts + np.maximum(0, wanted - self.held_steps)  # where each slot's unfinished episode begins
        self.held_steps += new_steps - wanted
        bounds = list(zip(wanted.tolist(), starts.tolist(), cuts.tolist(), stops.tolist(), strict=True))
        columns = {}
        for name, column in block.items():
            by_slot, pieces = column.swapaxes(0, 1).reshape(stepped.size, *column.shape[2:]), list[Array]()
            by_slot = by_slot if stops[-1] == stepped.size else by_slot.compress(stepped.ravel(), axis=0)
            for held, (has_ended, start, cut, stop) in zip(self._held[name], bounds, strict=True):
                if has_ended:
                    pieces += (*held, by_slot[start:cut])
                    held.clear()
                if cut < stop:
                    held.append(by_slot[cut:stop].copy())
            columns[name] = _joined([*pieces, by_slot[:0]])
        return columns
