"""Whole episodes as a LeRobotDataset v3: one Parquet file of steps, and an MP4 file for each episode and camera."""

import contextlib
import json
import logging
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from rollcast import usercode
from rollcast.core.errors import InputError
from rollcast.core.records import Array
from rollcast.core.templates import fill
from rollcast.media.encoders import Mp4
from rollcast.workflows.export.interface import Export, ExportFormat
from rollcast.workflows.export.lerobot_features import Feature, FeatureStatistics, features_of
from rollcast.workflows.export.tables import column_types, value_columns

log = logging.getLogger("rollcast")
PURPOSE = "A LeRobot data set"
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_IN_CHUNK, DEFAULT_FPS = 1000, 30
KEYFRAME_EVERY = 2  # training reads frames at random


def write_lerobot(export: Export, folder: Path) -> None:
    by_name = {group.name: group for group in export.ledger.groups().values()}
    with contextlib.closing(_Writer(folder)) as writer:
        for row, arrays in export.arrays:
            group = by_name[row["group"]]
            task = fill(group.fields.get("prompt") or group.case or group.env.rpartition(":")[2], row["index"])
            writer.add(row, features_of(row, arrays), str(task), arrays.frame_rate or DEFAULT_FPS)
        writer.write_metadata()


class _Writer:
    """Writes each episode's steps and videos as it comes, and the metadata at the end."""

    def __init__(self, folder: Path) -> None:
        self._pandas, self._arrow = usercode.require("pandas", PURPOSE), usercode.require("pyarrow", PURPOSE)
        self._parquet = usercode.require("pyarrow.parquet", PURPOSE)
        self._folder, self._frames, self._frame_rate = folder, 0, 0.0
        self._steps_file: Any = None
        self._described: dict[str, Any] = {}
        self._statistics: dict[str, FeatureStatistics] = {}
        self._tasks: dict[str, int] = {}
        self._episodes: list[dict[str, Any]] = []
        self._values: list[dict[str, Any]] = []  # of each episode

    @property
    def _fps(self) -> int:
        return max(1, round(self._frame_rate))

    def _new_file(self, name: str) -> Path:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def add(self, row: dict[str, Any], features: dict[str, Feature], task: str, frame_rate: float) -> None:
        number, length, steps = len(self._episodes), row["length"], np.arange(row["length"])
        self._frame_rate = self._frame_rate or frame_rate
        features |= {
            "timestamp": Feature((steps / self._fps).astype(np.float32)),
            "frame_index": Feature(steps),
            "episode_index": Feature(np.full(length, number)),
            "index": Feature(self._frames + steps),
            "task_index": Feature(np.full(length, self._tasks.setdefault(task, len(self._tasks)))),
        }
        self._check_like_the_first(row["episode"], features, frame_rate)
        entry = {"episode_index": number, "tasks": [task], "length": length}
        entry |= {"dataset_from_index": self._frames, "dataset_to_index": self._frames + length}
        entry |= {f"{kind}/{part}_index": 0 for kind in ("data", "meta/episodes") for part in ("chunk", "file")}
        entry |= {f"rollcast/{name}": row[name] for name in ("episode", "seed", "group", "success")}
        for name, feature in features.items():
            if feature.is_video:
                entry |= self._write_video(name, number, feature.values)
            if feature.values.dtype != object:
                self._statistics.setdefault(name, FeatureStatistics(feature.is_video)).add(feature.values)
        self._write_steps({name: feature for name, feature in features.items() if not feature.is_video})
        self._episodes.append(entry)
        self._values.append(value_columns(row))
        self._frames += length

    def _check_like_the_first(self, episode: int, features: dict[str, Feature], frame_rate: float) -> None:
        described = {name: feature.describe() for name, feature in features.items()}
        first = self._described = self._described or described
        differing = sorted(name for name in first | described if first.get(name) != described.get(name))
        if differing or frame_rate != self._frame_rate:
            raise InputError(
                f"A LeRobot data set has one set of features, and episode {episode} differs from the first in "
                f"{', '.join(differing) or 'its frame rate'}. Export one --group."
            )

    def _write_video(self, name: str, number: int, images: Array) -> dict[str, Any]:
        place = dict(zip(("chunk_index", "file_index"), divmod(number, FILES_IN_CHUNK), strict=True))
        path = self._new_file(VIDEO_PATH.format(video_key=name, **place))
        with contextlib.closing(Mp4(path, Fraction(self._fps), images.shape[1:3], KEYFRAME_EVERY)) as video:
            for image in images:
                video.write(np.ascontiguousarray(image))
        where = {**place, "from_timestamp": 0.0, "to_timestamp": len(images) / self._fps}
        return {f"videos/{name}/{key}": value for key, value in where.items()}

    def _write_steps(self, features: dict[str, Feature]) -> None:
        columns = {}
        for name, feature in features.items():
            column = self._arrow.array(feature.values.ravel())
            for size in reversed(feature.shape) if feature.shape != (1,) else ():  # LeRobot stores those as scalars
                column = self._arrow.ListArray.from_arrays(np.arange(0, len(column) + 1, size, dtype=np.int32), column)
            columns[name] = column
        table = self._arrow.table(columns)
        if self._steps_file is None:
            path = self._new_file(DATA_PATH.format(chunk_index=0, file_index=0))
            self._steps_file = self._parquet.ParquetWriter(path, table.schema)
        self._steps_file.write_table(table)

    def write_metadata(self) -> None:
        if abs(self._fps / self._frame_rate - 1) > 1e-3:
            log.warning(f"LeRobot needs a whole frame rate, so timestamps count {self._fps}, not {self._frame_rate:g}.")
        videos = [feature for feature in self._described.values() if feature["dtype"] == "video"]
        for feature in videos:
            found = dict(zip(feature["names"], feature["shape"], strict=True))
            found |= {"codec": "h264", "pix_fmt": "yuv420p", "is_depth_map": False, "fps": self._fps}
            feature["info"] = {f"video.{key}": value for key, value in found.items()} | {"has_audio": False}
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": len(self._episodes),
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_IN_CHUNK,
            "fps": self._fps,
            "splits": {"train": f"0:{len(self._episodes)}"},
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH if videos else None,
            "features": self._described,
        }
        statistics = {name: each.describe() for name, each in self._statistics.items()}
        self._new_file("meta/info.json").write_text(json.dumps(info, indent=2))
        self._new_file("meta/stats.json").write_text(json.dumps(statistics))
        index = self._pandas.Index(list(self._tasks), dtype=object, name="task")
        tasks = self._pandas.DataFrame({"task_index": list(self._tasks.values())}, index)
        tasks.to_parquet(self._new_file("meta/tasks.parquet"))
        episodes = self._arrow.Table.from_pylist(self._episodes)
        for name, kind in column_types(self._values).items():
            column = [None if each.get(name) is None else kind(each[name]) for each in self._values]
            episodes = episodes.append_column(f"rollcast/{name}", self._arrow.array(column))
        self._parquet.write_table(episodes, self._new_file("meta/episodes/chunk-000/file-000.parquet"))

    def close(self) -> None:
        if self._steps_file:
            self._steps_file.close()


LEROBOT = ExportFormat(write_lerobot, holds_observations=True)
