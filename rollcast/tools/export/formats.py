"""The ledger as CSV, Parquet or monitor records, and whole episodes as a Minari data set or as .npz files."""

import csv
import dataclasses
import itertools
import json
import os
import re
import string
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

from rollcast import usercode
from rollcast.data.agents import each_array
from rollcast.data.entries import Row
from rollcast.data.groups import Group, uses_index
from rollcast.data.layout import space_like
from rollcast.data.records import Array
from rollcast.data.transitions import EpisodeArrays
from rollcast.errors import InputError
from rollcast.options.stored import as_json, as_typed_json, is_nameless
from rollcast.recording.ledger import PAGE
from rollcast.report.tables import as_csv_cell
from rollcast.tools.export.interface import BATCH_BYTES, BATCH_STEPS, Episodes, Export, ExportFormat

COLUMNS: dict[str, type] = {"episode": int, "group": str, "index": int, "seed": int, "return": float, "length": int}
COLUMNS |= {"terminated": bool, "truncated": bool, "success": bool, "score": float, "error": str, "worker": int}
COLUMNS |= {"slot": int, "batch_steps": int, "time": float, "first_version": int, "last_version": int}
OPTIONAL_COLUMNS: dict[str, type] = {"requests": int, "latency": float}
MONITOR = np.dtype(
    [("env", "i4"), ("clocktime", "f8"), ("episode", "i8"), ("frame", "i8"), ("length", "i8"), ("score", "f8")]
)


def value_columns(row: Row) -> dict[str, Any]:
    """The episode's values, with a list or a dict as JSON. One that has a column's name is called values/NAME."""
    columns = {}
    for name, value in row.get("values", {}).items():
        is_taken = name in COLUMNS or name in OPTIONAL_COLUMNS or name.startswith("info/")
        columns[f"values/{name}" if is_taken else name] = json.dumps(value) if isinstance(value, list | dict) else value
    return columns


def flat(row: Row) -> dict[str, Any]:
    """With a column for each of its values, and for each recorded one."""
    columns = {name: row.get(name) for name in COLUMNS | OPTIONAL_COLUMNS if name in row}
    return columns | _own_columns(row)


def _own_columns(row: Row) -> dict[str, Any]:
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
    wanted = set(export.numbers)
    counts = Counter[tuple[float, float]]()
    records = defaultdict(list)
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


def _ends(row: Row, name: str) -> Array:
    return np.array([False] * ((row["length"] or 1) - 1) + [row.get(name)], bool)


def _values(row: Row) -> dict[str, Any]:
    """The episode's values in types that NumPy and HDF5 can store, each as values/NAME."""
    columns = value_columns(row)
    values = {f"values/{name.removeprefix('values/').replace('/', '.')}": value for name, value in columns.items()}
    if len(values) < len(columns):
        raise InputError(f"Two of the values {', '.join(columns)} get one name in this format. Export --to parquet.")
    too_large = {name: str(value) for name, value in values.items() if isinstance(value, int) and abs(value) >= 2**63}
    return {name: value for name, value in values.items() if value is not None} | too_large


def _check_plain(arrays: EpisodeArrays, holder: str) -> None:
    layout = arrays.observation_layout
    for (_, leaf), column in zip(layout.leaves.values(), layout.columns(arrays.observations), strict=True):
        if column.dtype == object and not isinstance(column[0], str):
            raise InputError(
                f"{holder} cannot hold observations of {leaf}. Read them with rollcast.open(RUN).episode(n), or wrap "
                "the environment."
            )


def write_npz(export: Export, folder: Path) -> None:
    folder.mkdir()
    for row, arrays in export.arrays:
        facts = ("episode", "seed", "group", "return", "terminated", "truncated", "success")
        _check_plain(arrays, "An .npz file")
        named = arrays.by_name() | _values(row)
        named.update((name, row.get(name)) for name in facts if row.get(name) is not None)
        np.savez_compressed(folder / f"episode-{row['episode']}.npz", **named)


def dataset_id(name: str) -> str:
    name = re.sub(r"[^\w/-]+", "-", name, flags=re.ASCII).strip("-/") or "run"
    return name if re.search(r"-v\d+$", name) else f"{name}-v0"


def write_minari(export: Export, path: Path) -> None:
    """With added images, the environment alone would give other observations, so Minari is not told how to make it."""
    name = export.name
    description = export.description
    root = path.parents[len(Path(export.name).parts) - 1]
    minari, dataset = usercode.require("minari", "A Minari data set"), None
    usercode.require("h5py", "A Minari data set")
    buffer = usercode.require("minari.data_collector", "A Minari data set").EpisodeBuffer
    spaces: dict[str, Any] = {}
    for batch in _batched(export.arrays):
        buffers, rows = [], [row for row, _ in batch]
        for row, arrays in batch:
            own = {"observation_space": _observation_space(arrays), "action_space": arrays.action_layout.space}
            if own != (spaces := spaces or own):
                raise InputError("A Minari data set has one pair of spaces, and this run's differ. Export one --group.")
            observations = each_array(_texts_as_list, arrays.observation_layout.tree(arrays.observations))
            actions = each_array(_texts_as_list, arrays.action_layout.tree(arrays.actions))
            steps: dict[str, Any] = {"terminations": _ends(row, "terminated"), "truncations": _ends(row, "truncated")}
            steps |= {"rewards": arrays.rewards, "options": _options(export.ledger.group_of(row), row)}
            buffers.append(buffer(seed=row["seed"], observations=observations, actions=actions, infos={}, **steps))
        if dataset is None:
            about = {"algorithm_name": description["policy"], "description": f"Episodes of {description['env']}"}
            # Minari has no other way to be told where to write, and warns of each optional field.
            with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(root)), warnings.catch_warnings(action="ignore"):
                spec = None if export.adds_images else _spec(list(export.ledger.groups().values()))
                dataset = minari.create_dataset_from_buffers(name, [], spec, jpeg_encoding=False, **spaces, **about)
        dataset.update_dataset_from_buffer(buffers)
        origins = [
            {key: row[key] for key in ("episode", "group", "success") if row[key] is not None} | _values(row)
            for row in rows
        ]
        dataset.storage.update_episode_metadata(
            origins, range(dataset.total_episodes - len(rows), dataset.total_episodes)
        )


def _options(group: Group, row: Row) -> dict[str, Any] | None:
    """Those of the episode's reset, if HDF5 can hold them."""
    options = group.options_at(row["index"]) or {}
    is_plain = all(isinstance(value, int | float | str) and "/" not in key for key, value in options.items())
    fits = is_plain and all(abs(value) < 2**63 for value in options.values() if isinstance(value, int))
    return options if options and fits and not is_nameless(options) else None


def _batched(episodes: Episodes) -> Iterator[list[tuple[Row, EpisodeArrays]]]:
    """Episodes in batches, since Minari opens its file anew for each addition."""
    batch, steps, size = [], 0, 0
    for row, arrays in episodes:
        batch.append((row, arrays))
        steps += len(arrays.rewards)
        size += arrays.observations.nbytes
        if steps >= BATCH_STEPS or size >= BATCH_BYTES:
            yield batch
            batch, steps, size = [], 0, 0
    if batch:
        yield batch


def _observation_space(arrays: EpisodeArrays) -> Any:
    """With Text in place of a space of the environment's own that holds text, such as MiniGrid's missions."""
    _check_plain(arrays, "Minari")
    layout, leaves = arrays.observation_layout, []
    for keys, _ in (*layout.leaves.values(), *arrays.action_layout.leaves.values()):
        for key in (key for key in keys if "/" in str(key)):
            raise InputError(f"Minari cannot read back the key {key!r}. Export --to npz, or rename it with a wrapper.")
    for (_, leaf), column in zip(layout.leaves.values(), layout.columns(arrays.observations), strict=True):
        foreign = column.dtype == object and not isinstance(leaf, gym.spaces.Text)
        leaves.append(gym.spaces.Text(4096, min_length=0, charset=string.printable) if foreign else leaf)
    return space_like(layout.space, iter(leaves))


def _texts_as_list(column: Array) -> Any:
    return column.tolist() if column.dtype.kind in "OU" else column


def _spec(groups: list[Group]) -> Any:
    """For Minari's `recover_environment`, where a Gymnasium id and its arguments say it all."""
    group = groups[0]
    built_from = [(each.env, as_typed_json(each.env_args), each.wrappers, each.max_steps) for each in groups]
    if (
        group.env not in gym.registry
        or group.wrappers
        or group.observe
        or group.varied
        or any(each != built_from[0] for each in built_from)
    ):
        return None
    spec = gym.spec(group.env)
    plain = repr(as_json(group.env_args)) == repr(group.env_args) and not is_nameless(group.env_args)
    if not (isinstance(spec.entry_point, str) and plain) or uses_index(group.env_args):
        return None
    limit = group.max_steps or spec.max_episode_steps
    return dataclasses.replace(spec, kwargs=spec.kwargs | group.env_args, max_episode_steps=limit)


NPZ = ExportFormat(write_npz, holds_observations=True)
MINARI = ExportFormat(write_minari, holds_observations=True, names_data_sets=True)
