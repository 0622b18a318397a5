"""The recorder's side of the ledger."""

import contextlib
import io
import itertools
import json
import sqlite3
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.data.records import UNKNOWN, Array, ErrorRow, Rows, Span, Traces
from rollcast.recording.formats import (
    BITS,
    EPISODE_COLUMNS,
    OBSERVATION_FILE,
    OPTIONAL_COLUMNS,
    REQUEST_COLUMNS,
    SCHEMA,
    TABLES,
    stored_values,
)
from rollcast.recording.ledger import Ledger

ROWS_AT_ONCE = 50  # in one statement
MAY_BE_UNKNOWN = ("seed", "success")


def interleaved(columns: Sequence[Array]) -> list[Any]:
    """The columns' values, row after row."""
    values: list[Any] = [None] * (len(columns) * len(columns[0]))
    for place, column in enumerate(columns):
        values[place :: len(columns)] = column.tolist()
    return values


def insert_episodes(db: sqlite3.Connection, shared: Mapping[str, object], columns: Mapping[str, Array]) -> None:
    """`shared` has the values that are the same in all rows. The first of the columns is the episode's number."""
    once = dict(shared)
    expressions = dict.fromkeys(shared, "?")
    passed = dict[str, Array]()
    for name, column in columns.items():
        if passed and column.dtype.kind == "i" and (column == column[0]).all():
            expression, once[name] = "?", int(column[0])
        elif name == "index" and ((shifts := columns["episode"] - column) == shifts[0]).all():
            expression = f"{expressions['episode']} - ?"
            once[name] = int(shifts[0])
        elif name == "score" and (column == columns["return"]).all():
            expression = expressions["return"]
        else:
            passed[name] = column
            expression = f"column{len(passed)}"
        expressions[name] = f"nullif({expression}, {UNKNOWN})" if name in MAY_BE_UNKNOWN else expression
    names = ", ".join(f'"{name}"' for name in expressions)
    row = f"({', '.join('?' * len(passed))})"
    head = f"INSERT OR ROLLBACK INTO episodes ({names}) SELECT {', '.join(expressions.values())} FROM"
    values = interleaved(list(passed.values()))
    constants = list(once.values())
    done = 0
    for rows in (ROWS_AT_ONCE, 1):
        starts = range(done, len(values) - rows * len(passed) + 1, rows * len(passed))
        db.executemany(
            f"{head} (VALUES {', '.join([row] * rows)})",
            (constants + values[start : start + starts.step] for start in starts),
        )
        done += len(starts) * starts.step


def _blob(array: Array | None) -> bytes | None:
    if array is None:
        return None
    np.save(blob := io.BytesIO(), array, allow_pickle=False)
    return blob.getvalue()


class LedgerWriter(Ledger):
    """Writes a ledger. Each call is one transaction, on the disk when it returns. Existing rows are kept."""

    def _connect(self, path: Path) -> sqlite3.Connection:
        db = sqlite3.connect(path, timeout=30, check_same_thread=False)
        db.execute("PRAGMA page_size = 16384")  # for a new file. Larger pages take fewer writes
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.executescript(SCHEMA)
        for table, optional in OPTIONAL_COLUMNS.items():
            present = {column[1] for column in db.execute(f"PRAGMA table_info({table})")}
            for name in optional:
                if name not in present:
                    db.execute(f"ALTER TABLE {table} ADD COLUMN {name} {optional[name]}")
        return db

    def close(self) -> None:
        # One plain file opens from anywhere. With a reader attached or a full disk the log stays, which is valid too.
        with contextlib.suppress(sqlite3.Error):
            self._db.execute("PRAGMA busy_timeout = 200")
            self._db.execute("PRAGMA journal_mode = DELETE")
        super().close()

    def note_changes(self) -> None:
        """The table `changes` then lists each row that is written or removed, so that only those are uploaded."""
        self._db.execute("CREATE TABLE IF NOT EXISTS changes (id INTEGER PRIMARY KEY, name, key, is_removed)")
        for table, (event, row) in itertools.product(TABLES, [("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old")]):
            self._db.execute(
                f"""CREATE TEMP TRIGGER {table}_{event} AFTER {event} ON {table} BEGIN
                INSERT INTO changes VALUES (NULL, '{table}', {row}.rowid, {event == "DELETE"}); END"""
            )

    def _insert_row(self, table: str, row: dict[str, Any]) -> int | None:
        """Unless the table has that key already. Gives the new row's id."""
        names = ", ".join(f'"{name}"' for name in row)
        marks = ", ".join("?" * len(row))
        return self._db.execute(f"INSERT OR IGNORE INTO {table} ({names}) VALUES ({marks})", [*row.values()]).lastrowid

    def plan(self, groups: list[dict[str, Any]], spans: list[Span]) -> None:
        """The groups are in their stored form, which holds none of the user's objects."""
        described = [(group["number"], json.dumps(group)) for group in groups]
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO groups (number, description) VALUES (?, ?)", described)
            for span in spans:
                self._insert_row("spans", stored_values(span))

    def add(self, reports: Sequence[Rows]) -> list[Rows]:
        """Writes the reports' rows, and gives those that are new."""
        try:
            with self._db:
                return list(map(self._insert, reports))
        except sqlite3.IntegrityError:
            with self._db:
                return [self._insert(rows.without(self._recorded(rows.table["episode"]))) for rows in reports]

    def _recorded(self, episodes: Array) -> list[int]:
        query = "SELECT episode FROM episodes WHERE episode IN (SELECT value FROM json_each(?))"
        return [episode for (episode,) in self._db.execute(query, (json.dumps(episodes.tolist()),))]

    def _insert(self, rows: Rows) -> Rows:
        if not len(rows):
            return rows
        order, table = np.argsort(rows.table["episode"]), rows.table
        shared = {"worker": rows.worker, "trace": self._insert_traces(rows.traces)}
        columns = {name: table[name][order] for name in EPISODE_COLUMNS} | {"group": rows.groups[order]}
        columns |= {name: table[name][order] for name in BITS if table[name].any()}
        episodes = columns["episode"].tolist() if rows.info or rows.requests or rows.observations else []
        if rows.info:
            columns["info"] = np.array([json.dumps(rows.info.get(episode, {})) for episode in episodes], object)
        if rows.requests:
            for name in REQUEST_COLUMNS:
                values = [getattr(rows.requests.get(episode), name, None) for episode in episodes]
                columns[name] = np.array(values, object)
        if rows.observations:
            names: dict[int, str] = {}
            for file in rows.observations:
                names |= dict.fromkeys(file.episodes.tolist(), file.name)
            columns[OBSERVATION_FILE] = np.array([names[episode] for episode in episodes], object)
        insert_episodes(self._db, shared, columns)
        return rows

    def _insert_traces(self, traces: Traces | None) -> int | None:
        if traces is None:
            return None
        arrays = stored_values(traces)
        return self._insert_row("traces", {name: _blob(array) for name, array in arrays.items()})

    def add_errors(self, errors: list[ErrorRow], time: float) -> None:
        with self._db:
            for error in errors:
                self._insert_row("episodes", stored_values(error) | {"time": time})

    def keep_traces(self, traces: Traces, kept: set[int], dropped: set[int]) -> None:
        """Store and remove the actions of single episodes, for a run that keeps only ranked ones."""
        with self._db:
            for episode in dropped:
                query = "SELECT id, traces.episodes FROM episodes JOIN traces ON id = trace WHERE episode = ?"
                for trace, held in self._db.execute(query, (episode,)).fetchall():
                    # A row of several episodes is from a time when the run kept all actions, and it stays.
                    if len(np.load(io.BytesIO(held))) == 1:
                        self._db.execute("DELETE FROM traces WHERE id = ?", (trace,))
                        self._db.execute("UPDATE episodes SET trace = NULL WHERE episode = ?", (episode,))
            for episode in kept:
                if self.count("episode = ? AND trace IS NULL", [episode]):
                    trace = self._insert_traces(traces.select(traces.episodes == episode))
                    self._db.execute("UPDATE episodes SET trace = ? WHERE episode = ?", (trace, episode))

    def keep_maps(self, maps: dict[int, Array], dropped: set[int]) -> None:
        packed = [(episode, zlib.compress(_blob(levels) or b"", 1)) for episode, levels in maps.items()]
        with self._db:
            self._db.executemany("DELETE FROM maps WHERE episode = ?", [(episode,) for episode in dropped])
            self._db.executemany("INSERT OR IGNORE INTO maps (episode, levels) VALUES (?, ?)", packed)

    def keep_states(self, states: Mapping[int, bytes], dropped: Collection[int]) -> None:
        with self._db:
            self._db.executemany("DELETE FROM states WHERE episode = ?", [(episode,) for episode in dropped])
            self._db.executemany("INSERT OR IGNORE INTO states (episode, states) VALUES (?, ?)", states.items())
