"""Inserts many rows of episodes. Passing values to SQLite is most of the cost, so as few as possible are passed."""

import sqlite3
from collections.abc import Mapping, Sequence
from typing import Any

from rollcast.core.records import UNKNOWN, Array

ROWS_AT_ONCE = 50  # in one statement
MAY_BE_UNKNOWN = ("seed", "success")


def interleaved(columns: Sequence[Array]) -> list[Any]:
    """The columns' values, row after row."""
    values: list[Any] = [None] * (len(columns) * len(columns[0]))
    for place, column in enumerate(columns):
        values[place :: len(columns)] = column.tolist()
    return values


def insert_episodes(db: sqlite3.Connection, shared: Mapping[str, Any], columns: Mapping[str, Array]) -> None:
    """`shared` has the values that are the same in all rows. The first of the columns is the episode's number."""
    once, expressions, passed = dict(shared), dict.fromkeys(shared, "?"), dict[str, Array]()
    for name, column in columns.items():
        if passed and column.dtype.kind == "i" and (column == column[0]).all():
            expression, once[name] = "?", int(column[0])
        elif name == "index" and ((shifts := columns["episode"] - column) == shifts[0]).all():
            expression, once[name] = f"{expressions['episode']} - ?", int(shifts[0])
        elif name == "score" and (column == columns["return"]).all():
            expression = expressions["return"]
        else:
            passed[name] = column
            expression = f"column{len(passed)}"
        expressions[name] = f"nullif({expression}, {UNKNOWN})" if name in MAY_BE_UNKNOWN else expression
    names, row = ", ".join(f'"{name}"' for name in expressions), f"({', '.join('?' * len(passed))})"
    head = f"INSERT OR ROLLBACK INTO episodes ({names}) SELECT {', '.join(expressions.values())} FROM"
    values, constants, done = interleaved(list(passed.values())), list(once.values()), 0
    for rows in (ROWS_AT_ONCE, 1):
        starts = range(done, len(values) - rows * len(passed) + 1, rows * len(passed))
        db.executemany(
            f"{head} (VALUES {', '.join([row] * rows)})",
            (constants + values[start : start + starts.step] for start in starts),
        )
        done += len(starts) * starts.step
