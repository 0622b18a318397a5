"""Frames taken while episodes play: for those that cannot be replayed, for clips, and for a window."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.camera import Camera, EpisodeProgress
from rollcast.actors.video_capture import VideoCapture
from rollcast.core.records import Array, Clip, Video


class FrameSink(Protocol):
    """Wants frames by the batch step, whichever episodes they are of."""

    def tick(self) -> None:
        """A batch step begins."""

    def offer(self, row: int, env: Any, frame: Callable[[], Array]) -> None:
        """Nothing is rendered unless `frame` is called."""

    def take(self) -> list[Clip]: ...


class LiveCapture:
    """A state is shot once the policy has seen it, so that its map can be drawn on it."""

    def __init__(self, slots: SingleEnvBatch, camera: Camera, audience: FrameSink | None) -> None:
        self._slots, self._camera, self._audience = slots, camera, audience
        self._progress: dict[int, EpisodeProgress] = {}  # by row
        self._takes: dict[int, VideoCapture] = {}
        self._finished: dict[int, Video] = {}  # by episode

    def begin(self, row: int, episode: int, filmed: bool) -> None:
        self._finished.pop(episode, None)
        self._progress[row] = EpisodeProgress(episode)
        if filmed:
            self._takes[row] = VideoCapture(self._camera, self._slots.env(row))

    def before_step(self, rows: Iterable[int], maps: Array | None) -> None:
        if self._audience:
            self._audience.tick()
        for row in rows:
            self._progress[row].map = None if maps is None else maps[row]
            self._shoot(row, final=False)

    def after_step(self, rows: Iterable[int], rewards: list[float]) -> None:
        for row in rows:
            self._progress[row].advance(rewards[row], self._slots.infos[row])

    def _shoot(self, row: int, final: bool) -> None:
        progress, made = self._progress[row], list[Array]()

        def frame() -> Array:
            made[:] = made or [self._camera.frame(self._slots, row, progress, final)]
            return made[0]

        if row in self._takes and (final or progress.step % self._camera.options.frame_every == 0):
            self._takes[row].add(frame)
        if self._audience:
            self._audience.offer(row, self._slots.env(row), frame)

    def end(self, row: int) -> None:
        self._shoot(row, final=True)
        if row in self._takes:
            progress = self._progress[row]
            self._finished[progress.episode] = self._takes.pop(row).finish(progress.episode, progress.blank)

    def drop(self, row: int) -> None:
        if row in self._takes:
            self._takes.pop(row).discard()

    def take(self, wanted: set[int]) -> dict[int, Video]:
        finished, self._finished = self._finished, {}
        return {episode: finished[episode] for episode in wanted & finished.keys()}
