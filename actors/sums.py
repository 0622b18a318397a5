"""The sums of `--record sum:`, over each slot's episode in play."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from rollcast.data.arrays import Selector
from rollcast.data.layout import nest
from rollcast.data.records import Array
from rollcast.envs.batch import EnvBatch

AS_NUMBER: dict[type, Any] = {float: float, int: int, bool: int, np.bool_: int, np.float32: float, np.float64: float}


class Sums:
    """Values of `info` are added slot by slot, and those of the observations for all slots at once."""

    def __init__(self, selectors: Sequence[Selector], batch: EnvBatch) -> None:
        self._batch, width = batch, batch.group.width
        are_columns = not batch.observation_layout.dtype.hasobject
        # Each has sums of its own, since two selectors may name the same value.
        by_slot = (each for each in selectors if not (each.observed and are_columns))
        self._by_slot = [(each, each.name, [dict[str, Any]()] * width) for each in by_slot]
        self._columns = _observed_columns([each for each in selectors if each.observed and are_columns], batch)

    def begin(self, slots: Iterable[int]) -> None:
        for slot in slots:
            for _, _, all_sums in self._by_slot:
                all_sums[slot] = {}
            for column in self._columns:
                column.sums[slot] = 0

    def add(self, slots: Collection[int]) -> None:
        batch = self._batch
        for column in self._columns:
            column.add(batch.observation_layout.columns(batch.observations), slots)
        for selector, name, all_sums in self._by_slot:
            infos = batch.infos
            key = None if selector.observed else selector.path
            for slot in slots:
                sums, value = all_sums[slot], infos[slot].get(key)
                if as_number := AS_NUMBER.get(type(value)):
                    sums[name] = sums.get(name, 0) + as_number(value)
                else:
                    for leaf, number in read_slot(selector, batch, slot).items():
                        sums[leaf] = sums.get(leaf, 0) + number

    def of(self, slot: int) -> dict[str, Any]:
        sums = {name: total for _, _, all_sums in self._by_slot for name, total in all_sums[slot].items()}
        for column in self._columns:
            sums |= dict(zip(column.names, column.sums[slot].tolist(), strict=True))
        return sums


def read_slot(selector: Selector, batch: EnvBatch, slot: int) -> dict[str, Any]:
    seen = batch.observation_layout.split(batch.observations[slot : slot + 1])[0] if selector.observed else None
    return selector.read(batch.infos[slot], seen)


class _Column:
    """The summed places in one leaf of the observation."""

    def __init__(self, leaf: int, places: dict[str, int], example: Array) -> None:
        self._leaf = leaf
        self._places = np.array([*places.values()])
        self.names = list(places)
        self.sums = np.zeros((len(example), len(places)), np.float64 if example.dtype.kind == "f" else np.int64)

    def add(self, columns: list[Array], slots: Collection[int]) -> None:
        values = columns[self._leaf].reshape(len(self.sums), -1).take(self._places, 1)
        if len(slots) == len(values):
            np.add(self.sums, values, self.sums, casting="unsafe")
        elif rows := list(slots):
            self.sums[rows] += values[rows].astype(self.sums.dtype)


def _observed_columns(selectors: list[Selector], batch: EnvBatch) -> list[_Column]:
    """It finds what the selectors choose by letting them read an observation whose values are their own places."""
    layout = batch.observation_layout
    columns = layout.columns(batch.observations) if selectors else []
    starts = np.cumsum([0, *(column[0].size for column in columns)]).tolist()
    numbered = (
        start + np.arange(each[0].size).reshape(each.shape[1:]) for start, each in zip(starts, columns, strict=False)
    )
    observation = columns and nest(layout.space, numbered)
    by_leaf = dict[int, dict[str, int]]()
    for selector in selectors:
        for name, place in selector.read({}, observation).items():
            leaf = int(np.searchsorted(starts, place, "right")) - 1
            by_leaf.setdefault(leaf, {})[name] = place - starts[leaf]
    return [_Column(leaf, places, columns[leaf]) for leaf, places in by_leaf.items()]
