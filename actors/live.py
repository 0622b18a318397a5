"""Live capture, for episodes that cannot be replayed: film them all, and send only the contenders."""

from collections.abc import Iterable

from rollcast.actors.camera import shoot, start_video
from rollcast.actors.slots import Slots
from rollcast.core.errors import brief
from rollcast.core.ranking import Contenders, Ranking
from rollcast.core.records import Array, Video
from rollcast.media.video import VideoWriter


class LiveCapture:
    def __init__(self, slots: Slots, rankings: list[Ranking]) -> None:
        self._slots = slots
        self._contenders = [Contenders(ranking) for ranking in rankings]
        self._filming: dict[int, tuple[int, VideoWriter]] = {}  # by row
        self._finished: dict[int, Video] = {}  # by episode

    def begin(self, row: int, episode: int) -> None:
        self._finished.pop(episode, None)
        self._filming[row] = episode, start_video(self._slots, row)
        self.shoot([row])

    def shoot(self, rows: Iterable[int]) -> None:
        for row in self._filming.keys() & rows:
            episode, writer = self._filming[row]
            try:
                writer.add(shoot(self._slots, row))
            except Exception as error:  # the episode itself goes on
                self._finished[episode] = Video(episode, problem=brief(error))
                self.drop(row)

    def end(self, row: int) -> None:
        if row in self._filming:
            episode, writer = self._filming.pop(row)
            try:
                self._finished[episode] = Video(episode, writer.finish(), frames=writer.frames)
            except Exception as error:
                self._finished[episode] = Video(episode, problem=brief(error))

    def drop(self, row: int) -> None:
        if row in self._filming:
            self._filming.pop(row)[1].discard()

    def take(self, table: Array) -> dict[int, Video]:
        wanted = set().union(*(contenders.sift(table) for contenders in self._contenders))
        finished, self._finished = self._finished, {}
        return {episode: finished[episode] for episode in wanted & finished.keys()}
