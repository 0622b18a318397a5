"""TensorBoard's event files: the usual curves, and the best videos."""

import contextlib
import heapq
import itertools
import shutil
import struct
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from rollcast.core.records import Array, blank_table, join_tables
from rollcast.media.frames import resized
from rollcast.media.video import decode, encode
from rollcast.recording.ledger import Ledger
from rollcast.recording.run_folder import TENSORBOARD, safe_name
from rollcast.recording.video_files import read_video
from rollcast.recording.video_store import VideoPath, episode_videos

WINDOW = 100  # episodes in a mean, as in Stable-Baselines3
GIF_WIDTH, GIF_FRAMES, LONGEST = 240, 100, 3000  # the last in frames of the original
RANKS, VIDEOS_AT_ONCE = 3, 12


class EventFile:
    """One event file, which is created at its first event. TensorBoard joins the files of a folder.

    The events are TensorBoard's own. Its writer is slow to import, and tensorboardX imports PyTorch.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None

    def write(self, step: int, values: list[dict[str, Any]]) -> None:
        if self._file is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = (self._folder / f"events.out.tfevents.{int(time.time())}.rollcast.{time.time_ns()}").open("xb")
            self._file.write(_record(file_version="brain.Event:2"))
        self._file.write(_record(step=step, summary={"value": values}))

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        self.write(step, [{"tag": tag, "simple_value": value} for tag, value in scalars.items()])

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported already
            if self._file:
                self._file.close()


def _record(**fields: Any) -> bytes:
    """A TFRecord: the length and the event, each followed by its masked checksum."""
    from crc32c import crc32c
    from tensorboard.compat.proto.event_pb2 import Event

    def checked(part: bytes) -> bytes:
        crc = crc32c(part)
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    return checked(struct.pack("<Q", len(event))) + checked(event)


class InOrderOfNumber:
    """Holds episodes back until all before them have ended, and gives whole batches, since short ones end first."""

    def __init__(self, ledger: Ledger) -> None:
        played = ledger.played()
        self._next = int((played["episode"] == np.arange(len(played))).sum())
        self._held: list[tuple[int, Array]] = []  # a heap, by each table's first episode
        self.later = blank_table(len(played) - self._next)  # those that an earlier process held back
        for name in ("episode", "return", "length", "success"):
            self.later[name] = played[name][self._next :]
        self._hold(self.later)

    def _hold(self, table: Array) -> None:
        if len(table):
            heapq.heappush(self._held, (int(table["episode"].min()), table))

    def add(self, table: Array, width: int) -> Array:
        self._hold(table)
        near, reach = [table[:0]], self._next
        while self._held and self._held[0][0] <= reach:
            near.append(heapq.heappop(self._held)[1])
            reach += len(near[-1])
        table = join_tables(near)
        table = table[np.argsort(table["episode"])]
        count = int((table["episode"] == self._next + np.arange(len(table))).sum())
        count = max(0, count - (self._next + count) % width)
        self._next += count
        self._hold(table[count:])
        return table[:count]


class Curves:
    """Writes running means: a point whenever the episodes have grown by 1%, and one at the end of each `add`."""

    def __init__(self, folder: Path, ledger: Ledger, is_planned: bool) -> None:
        """A stream's numbers have gaps, so its episodes come in the order in which they end."""
        self._file, totals = EventFile(folder / TENSORBOARD), ledger.totals()
        self._episodes, self._steps = totals.episodes, totals.steps
        self._by_number = InOrderOfNumber(ledger) if is_planned else None
        self._steps -= int(self._by_number.later["length"].sum()) if self._by_number else 0
        self._recent = np.empty((0, 3))
        self._has_signal, self._has_errors = False, bool(totals.errors)
        self._first: tuple[float, int] | None = None  # the time and the steps, at this process's first episode

    def add(self, unordered: Array, width: int) -> None:
        """An error has the length 0. It counts as a failure, and the means leave it out."""
        if self._by_number:
            unordered = self._by_number.add(unordered, width)
        if not len(unordered):
            return
        order = np.lexsort((unordered["episode"], unordered["episode" if self._by_number else "time"]))
        table = {name: unordered[name][order] for name in ("time", "return", "length", "success")}
        steps, kept = self._steps + np.cumsum(table["length"]), len(self._recent)
        values = np.concatenate([self._recent, np.stack([table[name] for name in ("return", "length", "success")], 1)])
        self._first = self._first or (table["time"][0] or time.time(), steps[0])
        place = -1
        while place < len(order) - 1:
            place = min(len(order) - 1, place + 1 + (self._episodes + place + 1) // 100)
            returns, lengths, successes = values[max(0, kept + place + 1 - WINDOW) : kept + place + 1].T
            is_finished, scalars = lengths > 0, {}
            if is_finished.any():
                scalars["rollout/ep_rew_mean"] = returns[is_finished].mean()
                scalars["rollout/ep_len_mean"] = lengths[is_finished].mean()
            self._has_signal |= bool(successes.max() >= 0)
            self._has_errors |= not is_finished.all()
            if self._has_errors:
                scalars["rollout/error_rate"] = 1 - is_finished.mean()
            if self._has_signal:
                scalars["rollout/success_rate"] = (successes == 1).mean()
            if place == len(order) - 1 and (seconds := table["time"][place] - self._first[0]) > 0:
                scalars["time/fps"] = (steps[place] - self._first[1]) / seconds
            self._file.write_scalars(int(steps[place]), scalars)
        self._file.flush()
        self._episodes, self._steps, self._recent = self._episodes + len(order), int(steps[-1]), values[-WINDOW:]

    def close(self) -> None:
        self._file.close()


def write_learning_curves(folder: Path, curves: Sequence[Mapping[str, Any]]) -> None:
    """Each algorithm is a run of TensorBoard's, so that those of one task share a chart. Older files are replaced."""
    top, has_several_tasks = folder / TENSORBOARD / "curves", len({curve["task"] for curve in curves}) > 1
    shutil.rmtree(top, ignore_errors=True)
    names = set[str]()
    for algorithm in dict.fromkeys(curve["algorithm"] for curve in curves):
        name = safe_name(algorithm)
        names.add(name := f"{name}~{len(names)}" if name in names else name)
        with contextlib.closing(EventFile(top / name)) as file:
            for curve in (each for each in curves if each["algorithm"] == algorithm):
                tag = f"{curve['task']}/" if has_several_tasks else "eval/"
                tag += "success_rate" if curve["measure"] == "success" else "mean_reward"
                for steps, mean, low, high in zip(
                    *(curve[key] for key in ("steps", "mean", "low", "high")), strict=True
                ):
                    file.write_scalars(steps, {tag: mean, f"{tag}_low": low, f"{tag}_high": high})


class BestVideos:
    """Writes the best videos to TensorBoard as small GIFs, the only kind of video that it plays."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: set[VideoPath] = set()

    def update(self, steps: int) -> None:
        best = [place for place in episode_videos(self._folder) if place.kind == "best"]
        new = [
            place for place in best if place.rank <= (1 if place.subfolder else RANKS) and place not in self._written
        ]
        # TensorBoard follows only the newest file while it grows, so these must not lie beside the curves.
        with contextlib.closing(EventFile(self._folder / TENSORBOARD / "videos")) as file:
            for place in new[:VIDEOS_AT_ONCE]:
                with contextlib.suppress(FileNotFoundError):  # it has just been displaced
                    tag = "/".join(filter(None, ("videos", place.subfolder, f"best-{place.rank}")))
                    file.write(steps, [{"tag": tag, "image": _gif(read_video(self._folder / place.path))}])
                    self._written.add(place)


def _gif(video: bytes) -> dict[str, Any]:
    rate, count, images = decode(video)
    stride = -(-min(count, LONGEST) // GIF_FRAMES)
    small = [resized(each, min(GIF_WIDTH, each.shape[1])) for each in itertools.islice(images, 0, LONGEST, stride)]
    height, width, _ = small[0].shape
    return {
        "height": height,
        "width": width,
        "colorspace": 3,
        "encoded_image_string": encode(small, rate / stride, "gif"),
    }
