"""Videos as bytes: an encoder for each format, which writes as it goes, and reading and joining them.

imageio and PyAV are imported on first use, since they are slow to import and most actors never render.
"""

import contextlib
import io
import itertools
import math
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.data.records import Array
from rollcast.media.frames import captioned, read_image, resized, tiled

BT601 = 6  # FFmpeg's name for the colour matrix that it converts RGB with. A player must be told of it
GIF_TICKS, GIF_FASTEST = 100, 50  # a second: the format counts hundredths, and browsers slow anything faster
DEFAULT_FPS = 30
MP4_OPTIONS = {"movflags": "faststart"}
WIDEST_GRID = 3840


def open_video(source: Any, mode: Any, **options: Any) -> Any:
    import imageio.v3 as iio

    from rollcast.private.imageio import VideoPlugin

    return iio.imopen(source, mode, plugin=VideoPlugin, **options)


class Mp4:
    """H.264, as browsers play it."""

    def __init__(self, path: Path, rate: Fraction, size: tuple[int, ...], keyframe_every: int = 250) -> None:
        self._padding = (0, size[0] % 2), (0, size[1] % 2), (0, 0)  # H.264 in yuv420p needs even sizes
        self._file = open_video(path, "w", extension=".mp4", container="mp4", options=dict(MP4_OPTIONS))
        self._file.init_video_stream("libx264", fps=float(rate), pixel_format="yuv420p")
        self._file.tune_encoder({"preset": "superfast", "crf": "20", "bf": "0", "g": str(keyframe_every)}, BT601)

    def write(self, image: Array) -> None:
        self._file.write_frame(np.pad(image, self._padding, "edge") if np.any(self._padding) else image)

    def close(self) -> None:
        self._file.close()


class Avi:
    """Motion JPEG."""

    def __init__(self, path: Path, rate: Fraction, size: tuple[int, ...]) -> None:
        self._file = open_video(path, "w", extension=".avi", container="avi")
        self._file.init_video_stream("mjpeg", fps=float(rate), pixel_format="yuvj420p")
        self._file.tune_encoder({"qmin": "2", "qmax": "3"}, None)

    def write(self, image: Array) -> None:
        self._file.write_frame(image)

    def close(self) -> None:
        self._file.close()


class Gif:
    """Each frame has its own palette. Above 50 frames a second, some are left out so that the speed stays true.

    It calls PyAV directly: imageio's PyAV plugin cannot pass a palette, and its Pillow plugin keeps every frame.
    """

    def __init__(self, path: Path, rate: Fraction, size: tuple[int, ...]) -> None:
        import av

        self._rate, self._shown_rate = rate, min(rate, Fraction(GIF_FASTEST))
        last_delay = str(min(65535, round(GIF_TICKS / self._shown_rate)))
        self._container = av.open(str(path), "w", "gif", options={"loop": "0", "final_delay": last_delay})
        self._stream: Any = self._container.add_stream("gif", self._shown_rate, {"global_palette": "0"})
        codec = self._stream.codec_context
        codec.height, codec.width = size
        codec.pix_fmt, codec.time_base = "pal8", Fraction(1, GIF_TICKS)
        self._count = self._place = 0
        self._held: Array | None = None  # until its time is over, so that the last image is never left out

    def write(self, image: Array) -> None:
        place = int(self._count * self._shown_rate / self._rate)
        if place != self._place:
            self._emit()
        if self._count == 0 or place:  # the first image is never replaced either
            self._held = image.copy()
        self._count, self._place = self._count + 1, place

    def _emit(self) -> None:
        import av
        from PIL import Image

        if self._held is not None:
            image = Image.fromarray(self._held).quantize(256, Image.Quantize.FASTOCTREE)
            colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
            palette = np.full((256, 4), 255, np.uint8)  # alpha first
            palette[: len(colours), 1:] = colours
            pair: Any = np.asarray(image), palette
            frame = av.VideoFrame.from_ndarray(pair, format="pal8")
            frame.pts, frame.time_base = round(self._place * GIF_TICKS / self._shown_rate), Fraction(1, GIF_TICKS)
            self._container.mux(self._stream.encode(frame))
        self._held = None

    def close(self) -> None:
        with self._container:
            self._emit()
            self._container.mux(self._stream.encode())


class Pngs:
    """A zip of numbered files, which travels like any video and is unpacked where it is stored."""

    def __init__(self, path: Path, rate: Fraction, size: tuple[int, ...]) -> None:
        self._archive = zipfile.ZipFile(path, "w")

    def write(self, image: Array) -> None:
        import imageio.v3 as iio

        data = iio.imwrite("<bytes>", image, plugin="pillow", extension=".png", compress_level=3)
        self._archive.writestr(f"{len(self._archive.filelist):06}.png", data)

    def close(self) -> None:
        self._archive.close()


Encoder = Mp4 | Avi | Gif | Pngs  # each takes frames of one size
ENCODERS: dict[str, type[Encoder]] = {"mp4": Mp4, "avi": Avi, "gif": Gif, "png": Pngs}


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


JOINED_FORMATS = ("mp4", "avi", "png")  # a GIF's frames have delays that depend on all the frames before


def concatenated(parts: Sequence[bytes], video_format: str) -> bytes:
    """Parts from encoders with the same settings, one after another. Nothing is encoded again."""
    with tempfile.TemporaryDirectory(prefix="rollcast-video-") as folder:
        path = Path(folder, "video")
        (_join_pngs if video_format == "png" else _join_packets)(parts, path, video_format)
        return path.read_bytes()


def _join_pngs(parts: Sequence[bytes], path: Path, video_format: str) -> None:
    with zipfile.ZipFile(path, "w") as whole:
        for archive in (zipfile.ZipFile(io.BytesIO(part)) for part in parts):
            for name in archive.namelist():
                whole.writestr(f"{len(whole.filelist):06}.png", archive.read(name))


def _join_packets(parts: Sequence[bytes], path: Path, video_format: str) -> None:
    """Each part begins with a key frame, and no frame refers to a later one."""
    import av

    with av.open(str(path), "w", video_format, options=MP4_OPTIONS if video_format == "mp4" else {}) as whole:
        stream: Any = None
        count = 0
        for part in parts:
            with av.open(io.BytesIO(part), "r") as source:
                own: Any = source.streams.video[0]
                if stream is None:
                    stream = whole.add_stream_from_template(own, opaque=True)
                    ticks = round(1 / (own.guessed_rate * own.time_base))
                    stream.time_base = own.time_base
                for packet in source.demux(own):
                    if not packet.size:
                        continue
                    packet.pts = packet.dts = count * ticks
                    packet.duration, packet.stream = ticks, stream
                    whole.mux(packet)
                    count += 1


def decode(data: bytes) -> tuple[float, int, Iterator[Array]]:
    """The frame rate, the number of frames, and the images one at a time."""
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        return DEFAULT_FPS, len(archive.namelist()), (read_image(archive.read(name)) for name in archive.namelist())
    with open_video(data, "r") as file:
        count = file.properties().n_images
        seconds = file.metadata().get("duration")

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

    def tile(image: Array, label: str, width: int) -> Array:
        image = resized(image, min(width, WIDEST_GRID // columns))
        return captioned(image, label, bottom=True) if label else image

    def at_the_fastest_rate(images: Iterator[Array], rate: float) -> Iterator[Array]:
        ratio = max(rates) / rate
        for place, image in enumerate(images):
            yield from [image] * (round((place + 1) * ratio) - round(place * ratio))

    def grids() -> Iterator[Array]:
        shown, width = dict[int, Array](), 0
        for images in itertools.zip_longest(*map(at_the_fastest_rate, streams, rates)):
            playing = {n: image for n, image in enumerate(images) if image is not None}
            width = width or max(image.shape[1] for image in playing.values())  # a row is compared, at one scale
            shown |= {n: tile(image, labels[n], width if row else image.shape[1]) for n, image in playing.items()}
            yield tiled(list(shown.values()), columns)

    return encode(grids(), max(rates), video_format)
