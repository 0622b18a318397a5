"""Keeps the videos folder in step with the rankings."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollcast.core.jobs import Group
from rollcast.core.ranking import Ranking
from rollcast.core.records import Array, Video
from rollcast.core.settings import Settings
from rollcast.recording.folder import VIDEOS, replacing

NAME = re.compile(r"(?:(.+)/)?(best|worst|failed)/(\d+)-episode-(\d+)\.mp4")
KINDS = ("best", "worst", "failed")


class Place(NamedTuple):
    shelf: str
    kind: str
    rank: int
    episode: int

    @property
    def path(self) -> Path:
        return Path(VIDEOS, self.shelf, self.kind, f"{self.rank}-episode-{self.episode}.mp4")

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "rank": self.rank, "episode": self.episode, "shelf": self.shelf}


def filled_places(folder: Path) -> list[Place]:
    """The ranked videos that a run folder holds."""
    names = (NAME.fullmatch(path.relative_to(folder / VIDEOS).as_posix()) for path in (folder / VIDEOS).rglob("*.mp4"))
    places = [Place(name[1] or "", name[2], int(name[3]), int(name[4])) for name in names if name]
    return sorted(places, key=lambda place: (place.shelf, KINDS.index(place.kind), place.rank))


class Gallery:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder = folder
        self._rankings: dict[str, list[Ranking]] = defaultdict(settings.rankings)  # by shelf
        self._filled = set(filled_places(folder))
        self._places: dict[int, list[Place]] = {}  # by episode
        self._wanted: dict[int, None] = {}  # ranked episodes with no video yet, in order
        self._problems: dict[int, str] = {}

    @property
    def ranked(self) -> set[int]:
        return set(self._places)

    def wanted(self) -> Iterator[int]:
        return iter(self._wanted)

    def offer(self, group: Group, table: Array) -> bool:
        """True if a ranking changed, so that `arrange` is due."""
        return any([ranking.offer(table) for shelf in group.shelves for ranking in self._rankings[shelf]])  # noqa: C419

    def arrange(self) -> None:
        """Rename the videos whose rank changed, and remove those that were displaced."""
        places = self._places = defaultdict(list)
        for shelf, rankings in self._rankings.items():
            for ranking in rankings:
                for rank, episode in enumerate(ranking.episodes, 1):
                    places[episode].append(Place(shelf, ranking.kind, rank, episode))
        held = defaultdict(list)
        for place in self._filled:
            held[place.episode].append(place)
        for episode, sources in held.items():
            stale = [place for place in sources if place not in places.get(episode, ())]
            for place in set(places.get(episode, ())) - self._filled:
                with contextlib.suppress(FileNotFoundError):  # the user took it: it is rendered again
                    if stale:
                        self._filled.remove(source := stale.pop())
                        (self._folder / source.path).replace(self._prepared(place))
                        self._filled.add(place)
                        sources[sources.index(source)] = place
                    else:
                        self._write(place, (self._folder / sources[0].path).read_bytes())
            for place in stale:
                (self._folder / place.path).unlink(missing_ok=True)
                self._filled.remove(place)
        self._problems = {episode: text for episode, text in self._problems.items() if episode in places}
        self._wanted = {
            episode: None
            for episode, each in places.items()
            if episode not in self._problems and not self._filled.issuperset(each)
        }

    def keep(self, video: Video) -> None:
        if video.episode in self._wanted:
            if video.problem:
                self._problems[video.episode] = video.problem
            else:
                for place in self._places[video.episode]:
                    self._write(place, video.data)
            del self._wanted[video.episode]

    def missing(self, otherwise: str) -> list[dict[str, Any]]:
        """The places with no video, each with the reason."""
        empty = sorted(place for each in self._places.values() for place in each if place not in self._filled)
        return [place.describe() | {"reason": self._problems.get(place.episode, otherwise)} for place in empty]

    def _prepared(self, place: Place) -> Path:
        path = self._folder / place.path
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write(self, place: Place, data: bytes) -> None:
        with replacing(self._prepared(place)) as file:
            file.write(data)
        self._filled.add(place)
