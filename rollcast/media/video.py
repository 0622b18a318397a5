"""Videos as bytes: writing them frame by frame, reading them, and putting several together."""

import contextlib
import io
import itertools
import math
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path

from rollcast.core.records import Array
from rollcast.media.encoders import ENCODERS, Encoder, open_video
from rollcast.media.frames import read_image, resized, tiled
from rollcast.media.overlays import captioned

DEFAULT_FPS = 30
WIDEST_GRID = 3840


class VideoWriter:
    """Writes to a scratch file. `finish` gives the bytes; either it or `discard` removes the file."""

    def __init__(self, fps: float | None, video_format: str = "mp4") -> None:
        self.frames = 0
        self._rate = max(Fraction(fps or DEFAULT_FPS).limit_denominator(1000), Fraction(1, 100))
        self._format = video_format
        self._folder = tempfile.TemporaryDirectory(prefix="rollcast-video-")
        self._path = Path(self._folder.name, "video")
        self._encoder: Encoder | None = None

    def add(self, image: Array) -> None:
        if self._encoder is None:
            self._size = image.shape[:2]
            self._encoder = ENCODERS[self._format](self._path, self._rate, self._size)
        self._encoder.write(resized(image, self._size[1], self._size[0]))
        self.frames += 1

    def finish(self) -> bytes:
        with self._folder:
            self._close()
            return self._path.read_bytes()

    def discard(self) -> None:
        with self._folder, contextlib.suppress(Exception):  # it may be the encoder that failed
            self._close()

    def _close(self) -> None:
        encoder, self._encoder = self._encoder, None
        if encoder:
            encoder.close()


def encode(images: Iterable[Array], fps: float | None, video_format: str = "mp4") -> bytes:
    writer = VideoWriter(fps, video_format)
    try:
        for image in images:
            writer.add(image)
        return writer.finish()
    finally:
        writer.discard()


def decode(data: bytes) -> tuple[float, int, Iterator[Array]]:
    """The frame rate, the number of frames, and the images one at a time."""
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        return DEFAULT_FPS, len(archive.namelist()), (read_image(archive.read(name)) for name in archive.namelist())
    with open_video(data, "r") as file:
        count, seconds = file.properties().n_images, file.metadata().get("duration")

    def images() -> Iterator[Array]:
        with open_video(data, "r") as file:
            yield from file.iter(thread_count=1)

    return count / seconds if count and seconds else DEFAULT_FPS, count, images()


def converted(data: bytes, video_format: str) -> bytes:
    rate, _, images = decode(data)
    return encode(images, rate, video_format)


def together(videos: Sequence[bytes], labels: Sequence[str], video_format: str = "mp4", row: bool = False) -> bytes:
    """The videos in a near-square grid, or in one row. One that ends early holds its last frame."""
    rates, _, streams = zip(*map(decode, videos), strict=True)
    columns = len(videos) if row else math.ceil(math.sqrt(len(videos)))

    def tile(image: Array, label: str) -> Array:
        image = resized(image, min(image.shape[1], WIDEST_GRID // columns))
        return captioned(image, label, bottom=True) if label else image

    def grids() -> Iterator[Array]:
        shown: dict[int, Array] = {}
        for images in itertools.zip_longest(*streams):
            shown |= {n: tile(image, labels[n]) for n, image in enumerate(images) if image is not None}
            yield tiled(list(shown.values()), columns)

    return encode(grids(), rates[0], video_format)
