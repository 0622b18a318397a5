"""TensorBoard's event files: running means over a run's episodes, learning curves, and the best videos."""

import contextlib
import heapq
import itertools
import shutil
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from rollcast.analysis.counting import groups_with_signal, is_error, unbroken_count
from rollcast.data.entries import Curve
from rollcast.data.groups import Group
from rollcast.data.records import Array, Span, join_tables
from rollcast.media.frames import resized
from rollcast.media.video import decode, encode
from rollcast.options.stored import stored_settings
from rollcast.recording.formats import Description
from rollcast.recording.ledger import Ledger
from rollcast.recording.run_folder import TENSORBOARD, safe_name
from rollcast.recording.videos import VideoPath, episode_videos, read_video

GIF_WIDTH, GIF_FRAMES, LONGEST = 240, 100, 3000  # the last in frames of the original
RANKS, VIDEOS_AT_ONCE = 3, 12
WINDOW = 100  # episodes in a mean, as in Stable-Baselines3
MOST_HELD_BATCHES = 1000  # after which a stream's first batch is taken to have a gap for good
_OUTCOME = [("episode", "i8"), ("return", "f8"), ("length", "i8"), ("success", "i1"), ("success_flags", "i1")]
POINT = np.dtype([*_OUTCOME, ("group", "i4"), ("time", "f8")])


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
            self._file = (self._folder / _file_name()).open("xb")
            self._file.write(_header())
        self._file.write(_record(step=step, summary={"value": values}))

    def write_scalars(self, step: int, scalars: Mapping[str, object]) -> None:
        self.write(step, [{"tag": tag, "simple_value": value} for tag, value in scalars.items()])

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported already
            if self._file:
                self._file.close()


def _record(**fields: object) -> bytes:
    """A TFRecord: the length and the event, each followed by its masked checksum."""
    from crc32c import crc32c
    from tensorboard.compat.proto.event_pb2 import Event

    def checked(part: bytes) -> bytes:
        crc = crc32c(part)
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    return checked(struct.pack("<Q", len(event))) + checked(event)


class ScalarReader:
    """Reads event files as they grow."""

    def __init__(self) -> None:
        self._offsets: dict[Path, int] = {}

    def read(self, folder: Path) -> Iterator[tuple[str, int, float]]:
        """The tag, the step and the value of each that is new."""
        from tensorboard.compat.proto.event_pb2 import Event

        for path in sorted(folder.glob("events.*")):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                while len(head := file.read(12)) == 12:
                    (size,) = struct.unpack("<Q", head[:8])
                    if len(record := file.read(size + 4)) < size + 4:
                        break
                    self._offsets[path], event = file.tell(), Event.FromString(record[:size])
                    yield from ((each.tag, event.step, each.simple_value) for each in event.summary.value)


def write_learning_curves(folder: Path, curves: Sequence[Curve]) -> None:
    """Each algorithm is a run of TensorBoard's, so that those of one task share a chart. Older files are replaced."""
    top = folder / TENSORBOARD / "curves"
    has_several_tasks = len({curve["task"] for curve in curves}) > 1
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
                    curve["steps"], curve["mean"], curve["low"], curve["high"], strict=True
                ):
                    file.write_scalars(int(steps), {tag: mean, f"{tag}_low": low, f"{tag}_high": high})


class BestVideos:
    """Gives the best videos to TensorBoard as small GIFs, the only kind of video that it plays."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: set[VideoPath] = set()

    def new_file(self, steps: int) -> dict[str, bytes]:
        """An event file with those that are new, by its path in the run folder."""
        best = [place for place in episode_videos(self._folder) if place.kind == "best" and place.rank]
        new = [
            place for place in best if place.rank <= (1 if place.subfolder else RANKS) and place not in self._written
        ]
        events = []
        for place in new[:VIDEOS_AT_ONCE]:
            with contextlib.suppress(FileNotFoundError):  # it has just been displaced
                tag = "/".join(filter(None, ("videos", place.subfolder, f"best-{place.rank}")))
                image = _gif(read_video(self._folder / place.path))
                events.append(_record(step=steps, summary={"value": [{"tag": tag, "image": image}]}))
                self._written.add(place)
        # TensorBoard follows only the newest file while it grows, so these must not lie beside the curves.
        return {f"{TENSORBOARD}/videos/{_file_name()}": _header() + b"".join(events)} if events else {}


def _file_name() -> str:
    return f"events.out.tfevents.{int(time.time())}.rollcast.{time.time_ns()}"


def _header() -> bytes:
    return _record(file_version="brain.Event:2")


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


def _points(table: Array, group: object, times: object) -> Array:
    points = np.empty(len(table), POINT)
    for name, _ in _OUTCOME:
        points[name] = table[name]
    points["group"], points["time"] = group, times
    return points


class _Held:
    """Holds episodes back until all before them have ended, and gives whole batches, since short ones end first."""

    def __init__(self, start: int) -> None:
        self.next, self.count = start, 0
        self._tables: list[tuple[int, Array]] = []  # a heap, by each table's first episode

    def add(self, table: Array) -> None:
        if len(table):
            heapq.heappush(self._tables, (int(table["episode"].min()), table))
            self.count += len(table)

    def take(self, width: int) -> Array:
        near, reach = [np.empty(0, POINT)], self.next
        while self._tables and self._tables[0][0] <= reach:
            near.append(heapq.heappop(self._tables)[1])
            reach += len(near[-1])
        table = join_tables(near)
        table = table[np.argsort(table["episode"])]
        count = unbroken_count(table["episode"], self.next)
        count = max(0, count - (self.next + count) % width)
        self.next, self.count = self.next + count, self.count - len(table)
        self.add(table[count:])
        return table[:count]

    def rest(self) -> Array:
        return join_tables([np.empty(0, POINT), *(table for _, table in self._tables)])


class Curves:
    """Writes a point whenever the episodes have grown by 1%, and one at the end of each `add`.

    Episodes come in the order of their numbers, since short ones end first and failed ones are tried again later.
    The numbers of fragments and of `make_vec` have gaps, so only their first batch does. After that, their long
    episodes end at their true rate, and come in the order in which they end.
    """

    def __init__(self, folder: Path, ledger: Ledger, description: Description) -> None:
        self._folder = folder / TENSORBOARD
        self._settings = stored_settings(description)
        self._file: EventFile | None = EventFile(self._folder)
        self._is_stream = "goal" not in description
        self.groups = ledger.groups()
        totals = ledger.totals()
        self._episodes = totals.episodes
        self._steps = totals.steps
        self._has_errors = bool(totals.errors)
        self._held: _Held | None = None  # for a stream, until its first episode shows the batch
        self._first_unplayed, self._is_steady = ledger.next_number(), False
        self._spans: Sequence[Span] = ()  # those that a stream of whole episodes is playing
        self._recent, self._signals = np.empty(0, POINT), np.empty(0, POINT)
        self._first: tuple[float, int] | None = None  # the time and the steps, at this process's first episode
        if not self._is_stream:
            played = ledger.played()
            start = unbroken_count(played["episode"], 0) if any(self._folder.glob("events.*")) else 0
            self._held = _Held(start)
            self._episodes = start
            self._steps = int(played["length"][:start].sum())
            self._note_signals(points := _points(played, played["group"], 0))
            self._held.add(points[start:])

    def begin_stream(self, spans: Sequence[Span]) -> None:
        """`spans` are the episodes that it plays, or none for fragments. The last stream may have been broken off."""
        if self._is_stream and (spans or self._spans):
            self._skip(self._held.rest() if self._held else self._recent[:0])
            self._spans, self._held, self._is_steady = spans, _Held(0) if spans else None, not spans

    def end_stream(self) -> None:
        if self._spans:
            self.finish()

    def _places_in_stream(self, episodes: Array) -> Array:
        starts, counts = np.array([(span.episode, span.count) for span in self._spans]).T
        spans = np.searchsorted(starts, episodes, "right") - 1
        places: Array = episodes - starts[spans] + (np.cumsum(counts) - counts)[spans]
        return places

    def add(self, table: Array, group: Group, drawn: Array | None = None) -> None:
        """An error has the length 0. It counts as a failure, and the means leave it out. `drawn` is as in `Rows`."""
        points = _points(table, group.number if drawn is None else drawn, table["time"])
        self.groups[group.number] = group
        self._note_signals(points)
        if self._spans:
            points["episode"] = self._places_in_stream(points["episode"])
        if self._is_steady:
            self._write(points[np.lexsort((points["episode"], points["time"]))])
        elif self._is_stream and not self._spans:
            self._add_to_first_batch(points, group.width)
        elif self._held:
            self._held.add(points)
            self._write(self._held.take(group.width))

    def _add_to_first_batch(self, points: Array, width: int) -> None:
        # A resumed stream goes on somewhere within a batch of its last episode.
        start = self._first_unplayed and (self._first_unplayed // width + 2) * width
        held = self._held = self._held or _Held(start)
        held.add(points[points["episode"] >= start])
        self._skip(points[points["episode"] < start])
        first = held.take(width)
        if len(first) or held.count > MOST_HELD_BATCHES * width:
            self._write(first)
            self._skip(held.rest())
            self._held, self._is_steady = None, True

    def _skip(self, points: Array) -> None:
        self._episodes, self._steps = self._episodes + len(points), self._steps + int(points["length"].sum())

    def _note_signals(self, points: Array) -> None:
        """Keeps one episode of each kind that bears on whether a group has a success rate."""
        seen = join_tables([self._signals, points])
        kinds = ((seen["group"].astype(int) * 4 + seen["success"] + 1) * 256 + seen["success_flags"]) * 2
        self._signals = seen[np.unique(kinds + is_error(seen), return_index=True)[1]]

    def _write(self, points: Array) -> None:
        if not (len(points) and self._file):
            return
        steps = self._steps + np.cumsum(points["length"])
        kept = len(self._recent)
        values = join_tables([self._recent, points])
        rated = groups_with_signal(self._signals, self.groups.values(), self._settings)
        has_rate = np.isin(values["group"], list(rated))
        has_ended = ~is_error(values)
        self._first = self._first or (points["time"][0] or time.time(), steps[0])
        place = -1
        while place < len(points) - 1:
            place = min(len(points) - 1, place + 1 + (self._episodes + place + 1) // 100)
            window = slice(max(0, kept + place + 1 - WINDOW), kept + place + 1)
            scalars = self._means(values[window], has_ended[window], has_rate[window])
            if place == len(points) - 1 and (seconds := points["time"][place] - self._first[0]) > 0:
                scalars["time/fps"] = (steps[place] - self._first[1]) / seconds
            self._file.write_scalars(int(steps[place]), scalars)
        self._file.flush()
        self._episodes, self._steps, self._recent = self._episodes + len(points), int(steps[-1]), values[-WINDOW:]

    def _means(self, points: Array, has_ended: Array, has_rate: Array) -> dict[str, float]:
        scalars = {}
        if has_ended.any():
            scalars["rollout/ep_rew_mean"] = points["return"][has_ended].mean()
            scalars["rollout/ep_len_mean"] = points["length"][has_ended].mean()
        self._has_errors |= not has_ended.all()
        if self._has_errors:
            scalars["rollout/error_rate"] = 1 - has_ended.mean()
        if has_rate.any():
            scalars["rollout/success_rate"] = (points["success"][has_rate] == 1).mean()
        return scalars

    def finish(self) -> None:
        """For a run or a stream that has finished, whose last batch may be a small one."""
        if self._held:
            self._write(self._held.take(1))

    def withdraw(self) -> None:
        """A refused run has no results. If it goes on after all, its curves are written again from the start."""
        self.close()
        for path in self._folder.glob("events.*"):
            path.unlink()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
