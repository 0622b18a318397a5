"""Frames taken while episodes play: for those that cannot be replayed, for clips, and for a window."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from rollcast.actors.camera import Camera, Moment
from rollcast.actors.slots import Slots
from rollcast.actors.take import Take
from rollcast.core.records import Array, Clip, Video


class Audience(Protocol):
    """Wants frames by the batch step, whichever episodes they are of."""

    def tick(self) -> None:
        """A batch step begins."""

    def offer(self, row: int, env: Any, frame: Callable[[], Array]) -> None:
        """Nothing is rendered unless `frame` is called."""

    def take(self) -> list[Clip]: ...


class LiveCapture:
    """A state is shot once the policy has seen it, so that its map can be drawn on it."""

    def __init__(self, slots: Slots, camera: Camera, audience: Audience | None) -> None:
        self._slots, self._camera, self._audience = slots, camera, audience
        self._moments: dict[int, Moment] = {}  # by row
        self._takes: dict[int, Take] = {}
        self._finished: dict[int, Video] = {}  # by episode

    def begin(self, row: int, episode: int, filmed: bool) -> None:
        self._finished.pop(episode, None)
        self._moments[row] = Moment(episode)
        if filmed:
            self._takes[row] = Take(self._camera, self._slots.env(row))

    def before_step(self, rows: Iterable[int], maps: Array | None) -> None:
        if self._audience:
            self._audience.tick()
        for row in rows:
            self._moments[row].map = None if maps is None else maps[row]
            self._shoot(row, final=False)

    def after_step(self, rows: Iterable[int], rewards: list[float]) -> None:
        for row in rows:
            self._moments[row].advance(rewards[row], self._slots.infos[row])

    def _shoot(self, row: int, final: bool) -> None:
        moment, made = self._moments[row], list[Array]()

        def frame() -> Array:
            made[:] = made or [self._camera.frame(self._slots, row, moment, final)]
            return made[0]

        if row in self._takes and (final or moment.step % self._camera.look.frame_every == 0):
            self._takes[row].add(frame)
        if self._audience:
            self._audience.offer(row, self._slots.env(row), frame)

    def end(self, row: int) -> None:
        self._shoot(row, final=True)
        if row in self._takes:
            moment = self._moments[row]
            self._finished[moment.episode] = self._takes.pop(row).finish(moment.episode, moment.blank)

    def drop(self, row: int) -> None:
        if row in self._takes:
            self._takes.pop(row).discard()

    def take(self, wanted: set[int]) -> dict[int, Video]:
        finished, self._finished = self._finished, {}
        return {episode: finished[episode] for episode in wanted & finished.keys()}
