"""An episode's observations, actions and rewards, and the .npz file that holds them."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollcast.core.actions import ActionLayout
from rollcast.core.layout import Layout
from rollcast.core.records import Array, Episode
from rollcast.core.spaces import build_space
from rollcast.standalone.spaces import describe_space

ARRAY = "$array"  # marks an array in the JSON of a space


class EpisodeArrays(NamedTuple):
    """An episode of T steps, as a replay rebuilt it or as --keep-observations stored it."""

    observation_layout: Layout
    action_layout: Layout
    observations: Array  # (T + 1, ...)
    actions: Array  # (T, ...)
    rewards: Array  # (T,)
    frame_rate: float | None

    def by_name(self) -> dict[str, Any]:
        """One plain array for each part, under names such as `observations/arm/joints`."""
        arrays = {"rewards": self.rewards.astype(np.float64)}
        for kind, layout, batch in (
            ("observations", self.observation_layout, self.observations),
            ("actions", self.action_layout, self.actions),
        ):
            for path, column in zip(layout.leaves, layout.columns(batch), strict=True):
                arrays[f"{kind}{path}".rstrip("/")] = column.astype(str) if column.dtype == object else column
        return arrays

    def as_episode(self, row: Mapping[str, Any]) -> Episode:
        """With its row of the ledger."""
        one_version = row["first_version"] == row["last_version"]
        return Episode(
            number=row["episode"],
            observations=self.observation_layout.tree(self.observations),
            actions=self.action_layout.tree(self.actions),
            rewards=self.rewards,
            extras={},
            versions=np.full(row["length"], row["first_version"] if one_version else -1),
            return_=row["return"],
            **{name: row[name] for name in ("seed", "terminated", "truncated", "success", "info", "group")},
        )

    def to_npz(self) -> bytes:
        spaces = [describe_space(layout.space) for layout in (self.observation_layout, self.action_layout)]
        about = json.dumps({"spaces": spaces, "frame_rate": self.frame_rate}, default=_encode)
        np.savez_compressed(file := io.BytesIO(), about=about, **self.by_name())
        return file.getvalue()

    @classmethod
    def from_npz(cls, path: Path) -> "EpisodeArrays":
        with np.load(path, allow_pickle=False) as stored:
            about, rewards = json.loads(stored["about"].item(), object_hook=_decode), stored["rewards"]
            observed, acted = Layout(build_space(about["spaces"][0])), ActionLayout(build_space(about["spaces"][1]))

            def read(kind: str, layout: Layout, rows: int) -> Array:
                batch = layout.blank(rows)
                for leaf, column in zip(layout.leaves, layout.columns(batch), strict=True):
                    column[:] = stored[f"{kind}{leaf}".rstrip("/")]
                return batch

            observations = read("observations", observed, len(rewards) + 1)
            actions = read("actions", acted, len(rewards)) if acted.nested else stored["actions"]  # may be wider
        return cls(observed, acted, observations, actions, rewards, about["frame_rate"])


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    is_uniform = value.size and (value == value.flat[0]).all()  # as the bounds of an image are
    return {ARRAY: [value.flat[0] if is_uniform else value.tolist(), value.dtype.str, value.shape]}


def _decode(value: dict[str, Any]) -> Any:
    if ARRAY not in value:
        return value
    content, dtype, shape = value[ARRAY]
    return np.full(shape, content, dtype)
