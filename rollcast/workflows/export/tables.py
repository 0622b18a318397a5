"""The ledger as CSV, as Parquet, and as monitor records."""

import csv
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollcast import usercode
from rollcast.recording.ledger import PAGE
from rollcast.recording.tables import as_csv_cell
from rollcast.workflows.export.interface import Export, ExportFormat

COLUMNS: dict[str, type] = {"episode": int, "group": str, "index": int, "seed": int, "return": float, "length": int}
COLUMNS |= {"terminated": bool, "truncated": bool, "success": bool, "score": float, "error": str, "worker": int}
COLUMNS |= {"slot": int, "batch_steps": int, "time": float, "first_version": int, "last_version": int}
OPTIONAL_COLUMNS: dict[str, type] = {"requests": int, "latency": float}
MONITOR = np.dtype(
    [("env", "i4"), ("clocktime", "f8"), ("episode", "i8"), ("frame", "i8"), ("length", "i8"), ("score", "f8")]
)


def value_columns(row: dict[str, Any]) -> dict[str, Any]:
    """The episode's values, with a list or a dict as JSON. One that has a column's name is called values/NAME."""
    columns = {}
    for name, value in row.get("values", {}).items():
        is_taken = name in COLUMNS or name in OPTIONAL_COLUMNS or name.startswith("info/")
        columns[f"values/{name}" if is_taken else name] = json.dumps(value) if isinstance(value, list | dict) else value
    return columns


def flat(row: dict[str, Any]) -> dict[str, Any]:
    """With a column for each of its values, and for each recorded one."""
    columns = {name: row[name] for name in COLUMNS | OPTIONAL_COLUMNS if name in row}
    return columns | _own_columns(row)


def _own_columns(row: dict[str, Any]) -> dict[str, Any]:
    return value_columns(row) | {f"info/{name}": value for name, value in row["info"].items()}


def column_types(rows: Iterable[dict[str, Any]]) -> dict[str, type]:
    """For each column, one type that holds all its values."""
    seen = defaultdict[str, set[type]](set)
    for row in rows:
        for name, value in row.items():
            seen[name].add(float if type(value) is int and abs(value) >= 2**63 else type(value))
    return {name: next((kind for kind in (str, float, int, bool) if kind in seen[name]), str) for name in seen}


def _columns(export: Export) -> dict[str, type]:
    ledger = export.ledger
    has_own = ledger.count("info IS NOT NULL") or any(group.values_at(0) for group in ledger.groups().values())
    columns = COLUMNS | OPTIONAL_COLUMNS if ledger.request_totals()[0] else COLUMNS
    return columns | column_types(map(_own_columns, export.rows() if has_own else ()))


def write_csv(export: Export, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.DictWriter(file, list(_columns(export)))
        writer.writerow({name: as_csv_cell(name) for name in writer.fieldnames})
        writer.writerows({name: as_csv_cell(value) for name, value in flat(row).items()} for row in export.rows())


def write_parquet(export: Export, path: Path) -> None:
    arrow, parquet = (usercode.require(name, "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    types = {bool: arrow.bool_(), int: arrow.int64(), float: arrow.float64(), str: arrow.string()}
    columns, rows = _columns(export), map(flat, export.rows())
    schema = arrow.schema({name: types[kind] for name, kind in columns.items()})

    def column(page: list[dict[str, Any]], name: str) -> Iterator[Any]:
        return (None if (value := row.get(name)) is None else columns[name](value) for row in page)

    with parquet.ParquetWriter(path, schema) as writer:
        while page := list(itertools.islice(rows, 5 * PAGE)):
            writer.write_table(arrow.table({name: list(column(page, name)) for name in columns}, schema))


def write_monitors(export: Export, folder: Path) -> None:
    """In the order of finishing. A slot's episodes are counted before any are left out."""
    pages = export.ledger.pages("worker, slot, time, batch_steps, length, return", "error IS NULL")
    table = np.concatenate([np.empty((0, 7)), *map(np.array, pages)])
    wanted, counts, records = set(export.numbers), Counter[tuple[float, float]](), defaultdict(list)
    for episode, worker, slot, time, frame, length, score in map(
        np.ndarray.tolist, table[np.argsort(table[:, 3], kind="stable")]
    ):
        if episode in wanted:
            records[int(worker)].append(
                (slot, time - export.description["started"], counts[worker, slot], frame, length, score)
            )
        counts[worker, slot] += 1
    folder.mkdir()
    for worker, rows in records.items():
        np.save(folder / f"monitor-worker-{worker}.npy", np.array(rows, MONITOR), allow_pickle=False)


CSV = ExportFormat(write_csv, ".csv", holds_errors=True)
PARQUET = ExportFormat(write_parquet, ".parquet", holds_errors=True)
NPY = ExportFormat(write_monitors)
