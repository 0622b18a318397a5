"""One encoder for each video format. All write as they go, so that memory stays flat."""

import io
import zipfile
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rollcast.core.records import Array

BT601 = 6  # FFmpeg's name for the colour matrix that OpenCV's conversion uses
GIF_TICKS, GIF_FASTEST = 100, 50  # a second: the format counts hundredths, and browsers slow anything faster


class Encoder(Protocol):
    def write(self, picture: Array) -> None:
        """All have the first one's size."""

    def close(self) -> None: ...


class _Stream:
    """PyAV is slow to import, and most actors never render."""

    def __init__(self, path: Path, container: str, codec: str, rate: Fraction, size: Any, **options: str) -> None:
        import av

        self._frame = av.VideoFrame.from_ndarray
        self._container = av.open(str(path), "w", container, options=options)
        stream: Any = self._container.add_stream(codec, rate=rate)
        stream.height, stream.width = size
        stream.codec_context.thread_count = 1
        self._stream = stream

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())


class Mp4(_Stream):
    def __init__(self, path: Path, rate: Fraction, size: tuple[int, ...]) -> None:
        self._padding = (0, size[0] % 2), (0, size[1] % 2), (0, 0)  # H.264 in yuv420p needs even sizes
        super().__init__(path, "mp4", "libx264", rate, [side + side % 2 for side in size], movflags="faststart")
        self._stream.pix_fmt, self._stream.options = "yuv420p", {"preset": "superfast", "crf": "20", "bf": "0"}
        self._stream.codec_context.colorspace = BT601

    def write(self, picture: Array) -> None:
        import cv2

        even = np.pad(picture, self._padding, "edge") if np.any(self._padding) else picture
        planes: Array = cv2.cvtColor(even, cv2.COLOR_RGB2YUV_I420)
        self._container.mux(self._stream.encode(self._frame(planes, format="yuv420p")))


class Avi(_Stream):
    def __init__(self, path: Path, rate: Fraction, size: tuple[int, ...]) -> None:
        super().__init__(path, "avi", "mjpeg", rate, size)
        self._stream.pix_fmt, self._stream.options = "yuvj420p", {"qmin": "2", "qmax": "3"}

    def write(self, picture: Array) -> None:
        self._container.mux(self._stream.encode(self._frame(picture, format="rgb24")))


class Gif(_Stream):
    """Each frame has its own palette. Above 50 frames a second, some are left out so that the speed stays true."""

    def __init__(self, path: Path, rate: Fraction, size: tuple[int, ...]) -> None:
        self._rate, self._shown_rate = rate, min(rate, Fraction(GIF_FASTEST))
        last = str(min(65535, round(GIF_TICKS / self._shown_rate)))
        super().__init__(path, "gif", "gif", self._shown_rate, size, loop="0", final_delay=last)
        self._stream.pix_fmt, self._stream.codec_context.time_base = "pal8", Fraction(1, GIF_TICKS)
        self._stream.options = {"global_palette": "0"}
        self._count = self._place = 0
        self._held: Array | None = None  # until its time is over, so that the last picture is never left out

    def write(self, picture: Array) -> None:
        place = int(self._count * self._shown_rate / self._rate)
        if place != self._place:
            self._emit()
        if self._count == 0 or place:  # nor the first
            self._held = picture.copy()
        self._count, self._place = self._count + 1, place

    def _emit(self) -> None:
        from PIL import Image

        if self._held is not None:
            image = Image.fromarray(self._held).quantize(256, Image.Quantize.FASTOCTREE)
            colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
            palette = np.full((256, 4), 255, np.uint8)  # alpha first
            palette[: len(colours), 1:] = colours
            pair: Any = np.asarray(image), palette
            frame = self._frame(pair, format="pal8")
            frame.pts, frame.time_base = round(self._place * GIF_TICKS / self._shown_rate), Fraction(1, GIF_TICKS)
            self._container.mux(self._stream.encode(frame))
        self._held = None

    def close(self) -> None:
        self._emit()
        super().close()


class Pngs:
    """A zip of numbered files, which travels like any video and is unpacked where it is stored."""

    def __init__(self, path: Path, rate: Fraction, size: tuple[int, ...]) -> None:
        self._archive = zipfile.ZipFile(path, "w")

    def write(self, picture: Array) -> None:
        from PIL import Image

        Image.fromarray(picture).save(data := io.BytesIO(), "png", compress_level=3)
        self._archive.writestr(f"{len(self._archive.filelist):06}.png", data.getvalue())

    def close(self) -> None:
        self._archive.close()


ENCODERS: dict[str, type[Mp4 | Avi | Gif | Pngs]] = {"mp4": Mp4, "avi": Avi, "gif": Gif, "png": Pngs}
