"""H.264 in MP4, encoded frame by frame so that memory stays flat."""

import contextlib
import io
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.core.records import Array
from rollcast.media.frames import captioned, tiled

DEFAULT_FPS = 30
BT601 = 6  # FFmpeg's name for the colour matrix that the conversion below uses


class VideoWriter:
    """Writes to a scratch file. `finish` gives the bytes; either it or `discard` removes the file."""

    def __init__(self, fps: float | None) -> None:
        import av  # slow to import, and most actors never render

        self.frames = 0
        self._rate = Fraction(fps or DEFAULT_FPS).limit_denominator(1000)
        self._folder = tempfile.TemporaryDirectory(prefix="rollcast-video-")
        self._path = Path(self._folder.name, "video.mp4")
        self._container = av.open(str(self._path), "w", options={"movflags": "faststart"})
        self._stream: Any = None

    def add(self, picture: Array) -> None:
        import av
        import cv2

        if picture.shape[0] % 2 or picture.shape[1] % 2:  # H.264 in yuv420p needs even sizes
            picture = np.pad(picture, ((0, picture.shape[0] % 2), (0, picture.shape[1] % 2), (0, 0)), "edge")
        if self._stream is None:
            self._open_stream(*picture.shape[:2])
        elif picture.shape[:2] != (self._stream.height, self._stream.width):
            picture = cv2.resize(picture, (self._stream.width, self._stream.height))
        planes: Array = cv2.cvtColor(picture, cv2.COLOR_RGB2YUV_I420)
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        self.frames += 1

    def _open_stream(self, height: int, width: int) -> None:
        options = {"preset": "superfast", "crf": "20", "bf": "0"}
        stream = self._stream = self._container.add_stream("libx264", rate=self._rate, options=options)
        stream.height, stream.width, stream.pix_fmt = height, width, "yuv420p"
        stream.codec_context.thread_count = 1
        stream.codec_context.colorspace = BT601

    def finish(self) -> bytes:
        with self._folder:
            self._container.mux(self._stream.encode())
            self._container.close()
            return self._path.read_bytes()

    def discard(self) -> None:
        with self._folder, contextlib.suppress(Exception):  # it may be the encoder that failed
            self._container.close()


def decode(data: bytes) -> tuple[float, Iterator[Array]]:
    """The frame rate, and the pictures one at a time."""
    import av

    container = av.open(io.BytesIO(data), "r")

    def pictures() -> Iterator[Array]:
        with container:
            yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))

    return float(container.streams.video[0].average_rate or DEFAULT_FPS), pictures()


def side_by_side(videos: Sequence[bytes], labels: Sequence[str], columns: int | None = None) -> bytes:
    """The videos in one row, or a grid. One that ends early holds its last frame."""
    rates, streams = zip(*map(decode, videos), strict=True)
    writer, shown = VideoWriter(rates[0]), dict[int, Array]()
    try:
        for pictures in itertools.zip_longest(*streams):
            shown |= {n: captioned(picture, labels[n]) for n, picture in enumerate(pictures) if picture is not None}
            writer.add(tiled(list(shown.values()), columns or len(videos)))
        return writer.finish()
    finally:
        writer.discard()
