"""Whole episodes as a Minari data set, or as one .npz file each."""

import dataclasses
import os
import re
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
from rollcast.core.jobs import Group
from rollcast.core.layout import Layout, each_array
from rollcast.core.records import Array, Ticket
from rollcast.core.storable import is_nameless
from rollcast.recording.ledger import Ledger

Batches = Iterable[list[tuple[Ticket, Replayed]]]


def _ends(row: dict[str, Any], name: str) -> Array:
    return np.array([False] * (row["length"] - 1) + [row[name]])


def _named(name: str, layout: Layout, batch: Array) -> dict[str, Array]:
    columns = (each.astype(str) if each.dtype == object else each for each in layout.columns(batch))
    return {f"{name}{path}".rstrip("/"): column for path, column in zip(layout.leaves, columns, strict=True)}


def write_npz(ledger: Ledger, batches: Batches, folder: Path) -> None:
    folder.mkdir()
    for batch in batches:
        for (ticket, replayed), row in zip(batch, ledger.chosen([each.episode for each, _ in batch]), strict=True):
            arrays: dict[str, Any] = _named("observations", replayed.observation_layout, replayed.observations)
            arrays |= _named("actions", replayed.action_layout, replayed.actions)
            arrays["rewards"] = ticket.trace.rewards.astype(np.float64)
            facts = ("episode", "seed", "group", "return", "terminated", "truncated", "success")
            arrays |= {name: row[name] for name in facts if row[name] is not None}
            np.savez_compressed(folder / f"episode-{ticket.episode}.npz", **arrays)


def dataset_id(name: str) -> str:
    name = re.sub(r"[^\w/-]+", "-", name, flags=re.ASCII).strip("-/") or "run"
    return name if re.search(r"-v\d+$", name) else f"{name}-v0"


def write_minari(ledger: Ledger, batches: Batches, root: Path, name: str, description: dict[str, Any]) -> None:
    minari, dataset = usercode.require("minari", "A Minari data set"), None
    usercode.require("h5py", "A Minari data set")
    buffer = usercode.require("minari.data_collector", "A Minari data set").EpisodeBuffer
    for batch in batches:
        first, buffers = batch[0][1], []
        spaces = {"observation_space": first.observation_layout.space, "action_space": first.action_layout.space}
        if dataset is not None and any(getattr(dataset, kind) != space for kind, space in spaces.items()):
            raise InputError("A Minari data set has one pair of spaces, and this run's differ. Export one --group.")
        for (ticket, replayed), row in zip(batch, ledger.chosen([each.episode for each, _ in batch]), strict=True):
            observations = each_array(_texts_as_list, replayed.observation_layout.tree(replayed.observations))
            actions = each_array(_texts_as_list, replayed.action_layout.tree(replayed.actions))
            steps = {"terminations": _ends(row, "terminated"), "truncations": _ends(row, "truncated")}
            steps["rewards"] = ticket.trace.rewards.astype(np.float64)
            buffers.append(buffer(seed=row["seed"], observations=observations, actions=actions, infos={}, **steps))
        if dataset is not None:
            dataset.update_dataset_from_buffer(buffers)
            continue
        about = {"algorithm_name": description["policy"], "description": f"Episodes of {description['env']}"}
        # Minari has no other way to be told where to write, and warns of each optional field.
        with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(root)), warnings.catch_warnings(action="ignore"):
            spec = _spec(list(ledger.groups().values()))
            dataset = minari.create_dataset_from_buffers(name, buffers, spec, jpeg_encoding=False, **spaces, **about)


def _texts_as_list(column: Array) -> Any:
    return column.tolist() if column.dtype.kind in "OU" else column


def _spec(groups: list[Group]) -> Any:
    """For Minari's `recover_environment`, where a Gymnasium id and its arguments say it all."""
    group = groups[0]
    if (
        group.env not in gym.registry
        or group.wrappers
        or any(each.construction != group.construction for each in groups)
    ):
        return None
    spec = gym.spec(group.env)
    if not isinstance(spec.entry_point, str) or "{index" in repr(group.env_args) or is_nameless(group.env_args):
        return None
    limit = group.max_steps or spec.max_episode_steps
    return dataclasses.replace(spec, kwargs=spec.kwargs | group.env_args, max_episode_steps=limit)
