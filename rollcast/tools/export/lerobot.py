"""Whole episodes as a LeRobotDataset v3: one Parquet file of steps, and an MP4 file for each episode and camera."""

import contextlib
import json
import logging
import re
from collections.abc import Collection
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollcast import usercode
from rollcast.data.agents import JOINT_KEYS, agents_in
from rollcast.data.entries import Row
from rollcast.data.groups import fill
from rollcast.data.layout import Layout
from rollcast.data.normaliser import Moments
from rollcast.data.records import Array
from rollcast.data.transitions import EpisodeArrays
from rollcast.errors import InputError
from rollcast.media.video import Mp4
from rollcast.tools.export.formats import column_types, value_columns
from rollcast.tools.export.interface import Export, ExportFormat

SMALLEST_SIDE = 16  # of what is taken for an image
MOST_IDS = 32  # in a grid or a mask
LARGEST_STATE_PART = 1024  # a larger array of several dimensions, such as a depth map, is a feature of its own
LEAST_SAMPLES, MOST_SAMPLES, MOST_SAMPLED_NUMBERS = 100, 100_000, 2**24  # kept for quantiles
SAMPLED_PIXELS = 16  # along each side of an image
QUANTILES = (1, 10, 50, 90, 99)
log = logging.getLogger("rollcast")
PURPOSE = "A LeRobot data set"
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_IN_CHUNK, DEFAULT_FPS = 1000, 30
KEYFRAME_EVERY = 2  # training reads frames at random


class Feature(NamedTuple):
    """A value for each step of an episode."""

    values: Array  # (T, ...)
    names: list[str] | None = None  # of a vector's elements
    is_video: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[1:] or (1,)

    def describe(self) -> dict[str, Any]:
        """As in meta/info.json."""
        if self.is_video:
            return {"dtype": "video", "shape": self.shape, "names": ["height", "width", "channels"]}
        dtype = "string" if self.values.dtype == object else self.values.dtype.name
        return {"dtype": dtype, "shape": self.shape, "names": self.names}


def features_of(row: Row, arrays: EpisodeArrays, known: Collection[str]) -> dict[str, Feature]:
    """Each frame has an observation and the action that was taken on it, so the final observation is left out.

    `known` are the features of the episodes before this one.
    """
    features, state = {}, {}
    outcomes = JOINT_KEYS - {"observations"} if agents_in(arrays.observation_layout.space) else ()
    for name, column in _parts(arrays.observation_layout, arrays.observations[:-1]).items():
        video = f"observation.images.{name or 'pixels'}"
        if _is_image(column) and (video in known if known else not _holds_ids(column)):
            features[video] = Feature(_even_rgb(column), is_video=True)
        elif name in outcomes:  # a policy that is trained on the state must not see them
            features[f"agents.{name}"] = Feature(column)
        elif column.dtype == object and not isinstance(column[0], str):
            raise InputError(f"LeRobot cannot hold the observation's {column[0]!r:.60}. Wrap the environment.")
        elif column.dtype == object or (column.ndim > 2 and column[0].size > LARGEST_STATE_PART):
            features[f"observation.{name or 'value'}"] = Feature(column)
        else:
            state[name or "state"] = column
    if state:
        if "observation.state" in features:
            features["observation.own_state"] = features["observation.state"]
        features["observation.state"] = _vector(state, np.float32)
    actions = {name or "action": each for name, each in _parts(arrays.action_layout, arrays.actions).items()}
    kinds = {each.dtype.kind for each in actions.values()}
    if "U" in kinds:
        raise InputError("LeRobot's actions are numbers, and this run's are text. Export --to npz or --to minari.")
    features["action"] = _vector(actions, np.float32 if "f" in kinds else np.int64)
    is_last = np.arange(len(arrays.rewards)) == len(arrays.rewards) - 1
    features["next.reward"] = Feature(arrays.rewards.astype(np.float32))
    features["next.done"] = Feature(is_last)
    if row["success"] is not None:
        at_end = is_last & bool(row["success"])  # a return or a function judges only the whole episode
        features["next.success"] = Feature(at_end if arrays.successes is None else arrays.successes)
    return features


def _parts(layout: Layout, batch: Array) -> dict[str, Array]:
    """By names that are also safe as folders. That of a space with no parts is empty."""
    names = [re.sub(r"[^\w-]+", "_", path.strip("/")) for path in layout.leaves]
    if len(set(names)) < len(names):
        raise InputError(f"Two of {', '.join(layout.leaves)} get one name in LeRobot. Rename one of them.")
    return dict(zip(names, layout.columns(batch), strict=True))


def _is_image(column: Array) -> bool:
    has_channels = column.dtype == np.uint8 and column.ndim == 4 and column.shape[3] in (1, 3)
    return has_channels and min(column.shape[1:3]) >= SMALLEST_SIDE


def _holds_ids(images: Array) -> bool:
    """Whether these are grids or masks, which a video would blur."""
    return bool(images.max() < MOST_IDS) or (images.shape[3] == 1 and len(np.unique(images)) <= MOST_IDS)


def _even_rgb(images: Array) -> Array:
    """H.264 needs even sides."""
    padding = (0, 0), (0, images.shape[1] % 2), (0, images.shape[2] % 2), (0, 3 - images.shape[3])
    return np.pad(images, padding, "edge") if np.any(padding) else images


def _vector(parts: dict[str, Array], dtype: Any) -> Feature:
    columns = [column.reshape(len(column), -1) for column in parts.values()]
    names = [f"{name}.{place}" for name, each in zip(parts, columns, strict=True) for place in range(each.shape[1])]
    return Feature(np.concatenate(columns, axis=1).astype(dtype), names)


class FeatureStatistics:
    """Of one feature over some episodes. Quantiles come from a random sample of steps, and images from some pixels."""

    def __init__(self, is_video: bool) -> None:
        self._is_video, self._rng = is_video, np.random.default_rng(0)
        self._frames, self._share = 0, 1.0  # `_share` of the rows are sampled
        self._samples: list[Array] = []
        self._sampled = 0
        self._low: Any = np.inf
        self._high: Any = -np.inf
        self._moments = Moments(0, np.zeros(()), np.zeros(()))

    def add(self, values: Array) -> None:
        self._frames += len(values)
        if self._is_video:
            down, across = (side // SAMPLED_PIXELS for side in values.shape[1:3])
            rows = values[:, ::down, ::across].reshape(-1, 3) / 255
        else:
            rows = values.astype(np.float64).reshape(len(values), *values.shape[1:] or (1,))
        self._low, self._high = np.minimum(self._low, rows.min(0)), np.maximum(self._high, rows.max(0))
        self._moments = self._moments.merged(Moments.of(rows))
        self._samples.append(rows[self._rng.random(len(rows)) < self._share])
        self._sampled += len(self._samples[-1])
        while self._sampled > min(MOST_SAMPLES, max(LEAST_SAMPLES, MOST_SAMPLED_NUMBERS // rows[0].size)):
            samples = np.concatenate(self._samples)
            self._samples, self._share = [samples[self._rng.random(len(samples)) < 0.5]], self._share / 2
            self._sampled = len(self._samples[0])

    def describe(self) -> dict[str, Any]:
        """As in meta/stats.json."""
        quantiles = np.percentile(np.concatenate(self._samples), QUANTILES, axis=0)
        found = {"min": self._low, "max": self._high, "mean": self._moments.mean, "std": self._moments.variance**0.5}
        found |= {f"q{percent:02}": each for percent, each in zip(QUANTILES, quantiles, strict=True)}
        shaped = {name: each.reshape(3, 1, 1) if self._is_video else each for name, each in found.items()}
        return {name: each.tolist() for name, each in shaped.items()} | {"count": [self._frames]}


def write_lerobot(export: Export, folder: Path) -> None:
    with contextlib.closing(_Writer(folder)) as writer:
        for row, arrays in export.arrays:
            group = export.ledger.group_of(row)
            task = fill(group.fields.get("prompt") or group.case or group.env.rpartition(":")[2], row["index"])
            task = row["info"].get("prompt", task) if group.takes_prompt_from_info else task
            writer.add(row, features_of(row, arrays, writer.described), str(task), arrays.frame_rate or DEFAULT_FPS)
        writer.write_metadata()


class _Writer:
    """Writes each episode's steps and videos as it comes, and the metadata at the end."""

    def __init__(self, folder: Path) -> None:
        self._pandas = usercode.require("pandas", PURPOSE)
        self._arrow = usercode.require("pyarrow", PURPOSE)
        self._parquet = usercode.require("pyarrow.parquet", PURPOSE)
        self._folder, self._frames, self._frame_rate = folder, 0, 0.0
        self._steps_file: Any = None
        self.described: dict[str, Any] = {}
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

    def add(self, row: Row, features: dict[str, Feature], task: str, frame_rate: float) -> None:
        number, length = len(self._episodes), row["length"] or 0
        steps = np.arange(length)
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
                own = FeatureStatistics(feature.is_video)  # LeRobot's editing tools add these up again
                for statistics in (own, self._statistics.setdefault(name, FeatureStatistics(feature.is_video))):
                    statistics.add(feature.values)
                entry |= {f"stats/{name}/{key}": value for key, value in own.describe().items()}
        self._write_steps({name: feature for name, feature in features.items() if not feature.is_video})
        self._episodes.append(entry)
        self._values.append(value_columns(row))
        self._frames += length

    def _check_like_the_first(self, episode: int, features: dict[str, Feature], frame_rate: float) -> None:
        described = {name: feature.describe() for name, feature in features.items()}
        first = self.described = self.described or described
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
            if feature.shape != (1,):  # LeRobot stores those as scalars
                for size in reversed(feature.shape):
                    offsets = np.arange(0, len(column) + 1, size, dtype=np.int32)
                    column = self._arrow.ListArray.from_arrays(offsets, column)
            columns[name] = column
        table = self._arrow.table(columns)
        if self._steps_file is None:
            path = self._new_file(DATA_PATH.format(chunk_index=0, file_index=0))
            self._steps_file = self._parquet.ParquetWriter(path, table.schema)
        self._steps_file.write_table(table)

    def write_metadata(self) -> None:
        if abs(self._fps / self._frame_rate - 1) > 1e-3:
            log.warning(f"LeRobot needs a whole frame rate, so timestamps count {self._fps}, not {self._frame_rate:g}.")
        videos = [feature for feature in self.described.values() if feature["dtype"] == "video"]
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
            "features": self.described,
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


LEROBOT = ExportFormat(write_lerobot, holds_observations=True, holds_successes=True)
