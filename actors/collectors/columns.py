"""Arrays of (time, slot, ...) that are written one batch step at a time."""

from typing import Any

import numpy as np

from rollcast.core.arrays import widened
from rollcast.core.records import Array

COLUMN_BYTES, FEWEST_ROWS, MOST_ROWS = 2**24, 16, 2048


def rows_that_fit(row_bytes: int) -> int:
    return min(MOST_ROWS, max(FEWEST_ROWS, COLUMN_BYTES // max(1, row_bytes)))


class Columns:
    """Named arrays with a row for each batch step.

    The writer adds 1 to `row` after each batch step, and calls `clear` at the latest when that reaches `rows`.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._arrays: dict[str, Array] = {}
        self.row, self.rows = 0, MOST_ROWS

    def write(self, name: str, values: Any) -> None:
        """Sets a column's value for every slot. The column widens if the values need that."""
        column = self._arrays.get(name)
        if column is None:
            column = self._arrays[name] = self._new_column(np.asarray(values))
        elif type(values) is np.ndarray and values.dtype != column.dtype:
            column = self._arrays[name] = widened(column, values)
        column[self.row] = values

    def _new_column(self, values: Array) -> Array:
        self.rows = min(self.rows, max(self.row + 1, rows_that_fit(values.nbytes)))
        return np.zeros((self.rows, self._width, *values.shape[1:]), values.dtype)

    def written(self) -> dict[str, Array]:
        """The rows written so far, as views that are valid until `clear`."""
        return {name: column[: self.row] for name, column in self._arrays.items()}

    def clear(self) -> None:
        for column in self.written().values():
            if column.dtype == object:
                column.fill(None)  # frees the images that it refers to
        self.row = 0
