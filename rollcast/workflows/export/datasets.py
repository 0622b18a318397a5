"""Whole episodes as a Minari data set, or as one .npz file each."""

import dataclasses
import os
import re
import string
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

from rollcast import usercode
from rollcast.core.episode_arrays import EpisodeArrays
from rollcast.core.errors import InputError
from rollcast.core.groups import Group
from rollcast.core.layout import space_like
from rollcast.core.records import Array
from rollcast.core.storable import as_json, as_typed_json, is_nameless
from rollcast.core.templates import uses_index
from rollcast.core.trees import each_array
from rollcast.workflows.export.interface import Episodes, Export, ExportFormat
from rollcast.workflows.export.interface import BATCH_BYTES, BATCH_STEPS
from rollcast.workflows.export.tables import value_columns


def _ends(row: dict[str, Any], name: str) -> Array:
    return np.array([False] * (row["length"] - 1) + [row[name]])


def _values(row: dict[str, Any]) -> dict[str, Any]:
    """The episode's values in types that NumPy and HDF5 can store, each as values/NAME."""
    values = {
        f"values/{name.removeprefix('values/').replace('/', '.')}": value for name, value in value_columns(row).items()
    }
    too_large = {name: str(value) for name, value in values.items() if isinstance(value, int) and abs(value) >= 2**63}
    return {name: value for name, value in values.items() if value is not None} | too_large


def write_npz(export: Export, folder: Path) -> None:
    folder.mkdir()
    for row, arrays in export.arrays:
        facts = ("episode", "seed", "group", "return", "terminated", "truncated", "success")
        named = arrays.by_name() | {name: row[name] for name in facts if row[name] is not None}
        named |= _values(row)
        np.savez_compressed(folder / f"episode-{row['episode']}.npz", **named)


def dataset_id(name: str) -> str:
    name = re.sub(r"[^\w/-]+", "-", name, flags=re.ASCII).strip("-/") or "run"
    return name if re.search(r"-v\d+$", name) else f"{name}-v0"


def write_minari(export: Export, path: Path) -> None:
    """With added images, the environment alone would give other observations, so Minari is not told how to make it."""
    name, description, root = export.name, export.description, path.parents[len(Path(export.name).parts) - 1]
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
            steps = {"terminations": _ends(row, "terminated"), "truncations": _ends(row, "truncated")}
            steps["rewards"] = arrays.rewards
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


def _batched(episodes: Episodes) -> Iterator[list[tuple[dict[str, Any], EpisodeArrays]]]:
    """Episodes in batches, since Minari opens its file anew for each addition."""
    batch, steps, size = [], 0, 0
    for row, arrays in episodes:
        batch.append((row, arrays))
        steps, size = steps + row["length"], size + arrays.observations.nbytes
        if steps >= BATCH_STEPS or size >= BATCH_BYTES:
            yield batch
            batch, steps, size = [], 0, 0
    if batch:
        yield batch


def _observation_space(arrays: EpisodeArrays) -> Any:
    """With Text in place of a space of the environment's own that holds text, such as MiniGrid's missions."""
    layout, leaves = arrays.observation_layout, []
    for (_, leaf), column in zip(layout.leaves.values(), layout.columns(arrays.observations), strict=True):
        foreign = column.dtype == object and not isinstance(leaf, gym.spaces.Text)
        if foreign and not isinstance(column[0], str):
            raise InputError(f"Minari cannot hold observations of {leaf}. Export --to npz, or wrap the environment.")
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
