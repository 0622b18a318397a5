"""Whole episodes as a Minari data set, or as one .npz file each."""

import dataclasses
import os
import re
import string
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

from rollcast import usercode
from rollcast.actors.replay import Replayed
from rollcast.core.errors import InputError
from rollcast.core.groups import Group
from rollcast.core.layout import Layout, each_array, space_like
from rollcast.core.records import Array, ReplayJob
from rollcast.core.storable import as_json, as_typed_json, is_nameless
from rollcast.core.templates import uses_index
from rollcast.recording.ledger import Ledger

Batches = Iterable[list[tuple[ReplayJob, Replayed]]]


def _ends(row: dict[str, Any], name: str) -> Array:
    return np.array([False] * (row["length"] - 1) + [row[name]])


def _named(name: str, layout: Layout, batch: Array) -> dict[str, Array]:
    columns = (each.astype(str) if each.dtype == object else each for each in layout.columns(batch))
    return {f"{name}{path}".rstrip("/"): column for path, column in zip(layout.leaves, columns, strict=True)}


def write_npz(ledger: Ledger, batches: Batches, folder: Path) -> None:
    folder.mkdir()
    for batch in batches:
        for (replay_job, replayed), row in zip(batch, ledger.chosen([each.episode for each, _ in batch]), strict=True):
            arrays: dict[str, Any] = _named("observations", replayed.observation_layout, replayed.observations)
            arrays |= _named("actions", replayed.action_layout, replayed.actions)
            arrays["rewards"] = replay_job.trace.rewards.astype(np.float64)
            facts = ("episode", "seed", "group", "return", "terminated", "truncated", "success")
            arrays |= {name: row[name] for name in facts if row[name] is not None}
            np.savez_compressed(folder / f"episode-{replay_job.episode}.npz", **arrays)


def dataset_id(name: str) -> str:
    name = re.sub(r"[^\w/-]+", "-", name, flags=re.ASCII).strip("-/") or "run"
    return name if re.search(r"-v\d+$", name) else f"{name}-v0"


def write_minari(ledger: Ledger, batches: Batches, root: Path, name: str, description: dict[str, Any]) -> None:
    minari, dataset = usercode.require("minari", "A Minari data set"), None
    usercode.require("h5py", "A Minari data set")
    buffer = usercode.require("minari.data_collector", "A Minari data set").EpisodeBuffer
    for batch in batches:
        first, buffers, rows = batch[0][1], [], list(ledger.chosen([each.episode for each, _ in batch]))
        spaces = {"observation_space": _observation_space(first), "action_space": first.action_layout.space}
        if dataset is not None and any(getattr(dataset, kind) != space for kind, space in spaces.items()):
            raise InputError("A Minari data set has one pair of spaces, and this run's differ. Export one --group.")
        for (replay_job, replayed), row in zip(batch, rows, strict=True):
            observations = each_array(_texts_as_list, replayed.observation_layout.tree(replayed.observations))
            actions = each_array(_texts_as_list, replayed.action_layout.tree(replayed.actions))
            steps = {"terminations": _ends(row, "terminated"), "truncations": _ends(row, "truncated")}
            steps["rewards"] = replay_job.trace.rewards.astype(np.float64)
            buffers.append(buffer(seed=row["seed"], observations=observations, actions=actions, infos={}, **steps))
        if dataset is None:
            about = {"algorithm_name": description["policy"], "description": f"Episodes of {description['env']}"}
            # Minari has no other way to be told where to write, and warns of each optional field.
            with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(root)), warnings.catch_warnings(action="ignore"):
                spec = _spec(list(ledger.groups().values()))
                dataset = minari.create_dataset_from_buffers(name, [], spec, jpeg_encoding=False, **spaces, **about)
        dataset.update_dataset_from_buffer(buffers)
        origins = [{key: row[key] for key in ("episode", "group", "success") if row[key] is not None} for row in rows]
        dataset.storage.update_episode_metadata(
            origins, range(dataset.total_episodes - len(rows), dataset.total_episodes)
        )


def _observation_space(replayed: Replayed) -> Any:
    """With Text in place of a space of the environment's own that holds text, such as MiniGrid's missions."""
    layout, leaves = replayed.observation_layout, []
    for (_, leaf), column in zip(layout.leaves.values(), layout.columns(replayed.observations), strict=True):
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
    if group.env not in gym.registry or group.wrappers or any(each != built_from[0] for each in built_from):
        return None
    spec = gym.spec(group.env)
    plain = repr(as_json(group.env_args)) == repr(group.env_args) and not is_nameless(group.env_args)
    if not (isinstance(spec.entry_point, str) and plain) or uses_index(group.env_args):
        return None
    limit = group.max_steps or spec.max_episode_steps
    return dataclasses.replace(spec, kwargs=spec.kwargs | group.env_args, max_episode_steps=limit)
