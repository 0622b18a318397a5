"""TensorBoard's event files: their format, learning curves, and the best videos."""

import contextlib
import itertools
import shutil
import struct
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from rollcast.media.frames import resized
from rollcast.media.video import decode, encode
from rollcast.recording.run_folder import TENSORBOARD, safe_name
from rollcast.recording.video_files import read_video
from rollcast.recording.video_store import VideoPath, episode_videos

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
            self._file = (self._folder / _file_name()).open("xb")
            self._file.write(_header())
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
