"""One video while its frames are being added."""

import time
from collections.abc import Callable

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.camera import Camera
from rollcast.core.errors import brief
from rollcast.core.records import Array, Video
from rollcast.media.frames import resized
from rollcast.media.video import VideoWriter

TINY, ENLARGED = 32, 256  # pixels along the longer side


def _enlarged_if_tiny(image: Array) -> Array:
    """These formats keep one colour for four pixels, and in a tiny image each pixel is an object."""
    side = max(image.shape[:2])
    return resized(image, image.shape[1] * 2 * (ENLARGED // side // 2)) if side < TINY else image


class VideoCapture:
    """Encodes frames into a video. It never raises: a failure becomes its `problem`, and the episode goes on."""

    def __init__(self, camera: Camera, batch: EnvBatch, slot: int) -> None:
        self._writer = VideoWriter(camera.rate(batch, slot), camera.options.video_format)
        self._may_enlarge = camera.options.video_format in ("mp4", "avi") and not camera.options.size
        self.problem, self.seconds = "", 0.0

    @property
    def frames(self) -> int:
        return self._writer.frames

    def add(self, frame: Callable[[], Array]) -> None:
        if not self.problem:
            began = time.perf_counter()
            try:
                self._writer.add(_enlarged_if_tiny(frame()) if self._may_enlarge else frame())
            except Exception as error:
                self.problem = brief(error)
            self.seconds += time.perf_counter() - began

    def finish(self, episode: int = 0, blank: bool = False) -> Video:
        try:
            if not self.problem:
                return Video(episode, self._writer.finish(), frames=self.frames, seconds=self.seconds, blank=blank)
        except Exception as error:
            self.problem = brief(error)
        finally:
            self.discard()
        return Video(episode, problem=self.problem)

    def discard(self) -> None:
        self._writer.discard()
