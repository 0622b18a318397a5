"""The recorder's side of the ledger."""

import contextlib
import dataclasses
import io
import json
import sqlite3
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.core.jobs import Group, Span
from rollcast.core.records import UNKNOWN, Array, ErrorRow, Rows, Traces
from rollcast.recording.ledger import SCHEMA, Ledger

TRACE_COLUMNS = [field.name for field in dataclasses.fields(Traces)]


def _blob(array: Array | None) -> bytes | None:
    if array is None:
        return None
    np.save(blob := io.BytesIO(), array, allow_pickle=False)
    return blob.getvalue()


class LedgerWriter(Ledger):
    """Each call is one transaction, on the disk when it returns. A row that is there already stays as it is."""

    def _connect(self, path: Path) -> sqlite3.Connection:
        db = sqlite3.connect(path, timeout=30, check_same_thread=False)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.executescript(SCHEMA)
        if "generators" not in (column[1] for column in db.execute("PRAGMA table_info(traces)")):  # it is optional
            db.execute("ALTER TABLE traces ADD COLUMN generators BLOB")
        return db

    def close(self) -> None:
        # One plain file opens from anywhere. With a reader attached or a full disk the log stays, which is valid too.
        with contextlib.suppress(sqlite3.Error):
            self._db.execute("PRAGMA busy_timeout = 200")
            self._db.execute("PRAGMA journal_mode = DELETE")
        super().close()

    def plan(self, groups: list[Group], spans: list[Span]) -> None:
        described = [(group.number, json.dumps(dataclasses.asdict(group))) for group in groups]
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO groups VALUES (?, ?)", described)
            self._db.executemany("INSERT OR IGNORE INTO spans VALUES (?, ?, ?, ?)", map(dataclasses.astuple, spans))

    def add(self, rows: Rows) -> Rows:
        """Write the rows, and give those that are new."""
        try:
            self._insert(rows)
        except sqlite3.IntegrityError:
            episodes = rows.table["episode"]
            query = "SELECT episode FROM episodes WHERE episode IN (SELECT value FROM json_each(?))"
            known = [episode for (episode,) in self._db.execute(query, (json.dumps(episodes.tolist()),))]
            rows = rows.select(~np.isin(episodes, known))
            self._insert(rows)
        return rows

    def _insert(self, rows: Rows) -> None:
        if not len(rows):
            return
        table = rows.table[np.argsort(rows.table["episode"])]
        with self._db:
            # Binding values is most of the cost, so a column that holds one whole number goes into the statement.
            fixed = {"group": rows.group, "worker": rows.worker, "trace": self._insert_traces(rows.traces)}
            bound: dict[str, list[Any]] = {}
            for name in table.dtype.names or ():
                column, optional = table[name], name in ("seed", "success")
                if column.dtype.kind == "i" and (column == column[0]).all() and name != "episode":
                    fixed[name] = None if optional and column[0] == UNKNOWN else int(column[0])
                else:
                    bound[name] = column.tolist()
            if rows.info:
                bound["info"] = [json.dumps(rows.info.get(episode, {})) for episode in bound["episode"]]
            names = ", ".join(f'"{name}"' for name in (*fixed, *bound))
            values = ["NULL" if value is None else str(value) for value in fixed.values()]
            values += [f"nullif(?, {UNKNOWN})" if name in ("seed", "success") else "?" for name in bound]
            query = f"INSERT INTO episodes ({names}) VALUES ({', '.join(values)})"
            self._db.executemany(query, zip(*bound.values(), strict=True))

    def _insert_traces(self, traces: Traces | None) -> int | None:
        if traces is None:
            return None
        blobs = [_blob(getattr(traces, name)) for name in TRACE_COLUMNS]
        return self._db.execute("INSERT INTO traces VALUES (NULL, ?, ?, ?, ?, ?, ?)", blobs).lastrowid

    def add_errors(self, errors: list[ErrorRow], time: float) -> None:
        query = """INSERT OR IGNORE INTO episodes (episode, "group", "index", seed, worker, error, time)
                   VALUES (?, ?, ?, ?, ?, ?, ?)"""
        with self._db:
            self._db.executemany(query, [(*dataclasses.astuple(error), time) for error in errors])

    def keep_traces(self, traces: Traces, kept: set[int], dropped: set[int]) -> None:
        """Store and remove the actions of single episodes, for a run that keeps only ranked ones."""
        with self._db:
            for episode in dropped | kept:
                self._db.execute(
                    "DELETE FROM traces WHERE id = (SELECT trace FROM episodes WHERE episode = ?)", (episode,)
                )
                trace = self._insert_traces(traces.select(traces.episodes == episode)) if episode in kept else None
                self._db.execute("UPDATE episodes SET trace = ? WHERE episode = ?", (trace, episode))

    def keep_maps(self, maps: dict[int, Array], dropped: set[int]) -> None:
        packed = [(episode, zlib.compress(_blob(levels) or b"", 1)) for episode, levels in maps.items()]
        with self._db:
            self._db.executemany("DELETE FROM maps WHERE episode = ?", [(episode,) for episode in dropped])
            self._db.executemany("INSERT OR IGNORE INTO maps VALUES (?, ?)", packed)
