"""Keeps the videos folder in step with the rankings."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollcast.core.groups import Group
from rollcast.core.ranking import Ranking
from rollcast.core.records import Array, Video
from rollcast.core.settings import Settings
from rollcast.recording.run_folder import VIDEOS
from rollcast.recording.video_files import FORMATS, read_video, remove, write_video

GRID = "grid"
KINDS = ("best", "worst", "failed", "every")
NAME = re.compile(rf"(?:(.+)/)?({'|'.join(KINDS)})/(?:(\d+)-)?episode-(\d+)\.\w+")


class VideoPath(NamedTuple):
    """A place in the videos folder. One episode may hold several, such as in its case and in the whole run."""

    subfolder: str
    kind: str
    rank: int  # 0 for the kind "every", which is no ranking
    episode: int
    suffix: str

    @property
    def path(self) -> Path:
        rank = f"{self.rank}-" if self.rank else ""
        return Path(VIDEOS, self.subfolder, self.kind, f"{rank}episode-{self.episode}{self.suffix}")

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "rank": self.rank or None, "episode": self.episode, "shelf": self.subfolder}


def stored_videos(folder: Path) -> Iterator[Path]:
    """All under the run's videos folder, relative to it."""
    for parent, folders, files in os.walk(folder / VIDEOS):
        found = [Path(parent, name) for name in (*folders, *files) if os.path.splitext(name)[1] in FORMATS]
        found = [path for path in found if path.is_file() or (path / "000000.png").exists()]  # a case may be "a.gif"
        folders[:] = [name for name in folders if not name.startswith(".") and Path(parent, name) not in found]
        yield from (path.relative_to(folder / VIDEOS) for path in found)


def episode_videos(folder: Path) -> list[VideoPath]:
    """The videos of single episodes that a run has made."""
    names = ((NAME.fullmatch(path.as_posix()), path.suffix) for path in stored_videos(folder))
    places = [
        VideoPath(name[1] or "", name[2], int(name[3] or 0), int(name[4]), suffix) for name, suffix in names if name
    ]
    places = [place for place in places if (place.kind == "every") == (place.rank == 0)]
    return sorted(places, key=lambda place: (place.subfolder, KINDS.index(place.kind), place.rank, place.episode))


class VideoStore:
    """Ranks the episodes that it is offered, says which lack a video, and renames files as ranks change."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._rankings: dict[str, list[Ranking]] = defaultdict(settings.videos.rankings)  # by subfolder
        self._filled = {place for place in episode_videos(folder) if place.suffix == settings.frames.suffix}
        self._picked: list[VideoPath] = []  # by `every`
        self._places: dict[int, list[VideoPath]] = {}  # by episode
        self._wanted: dict[int, None] = {}  # ranked episodes with no video yet, in order
        self._problems: dict[int, str] = {}

    @property
    def ranked(self) -> set[int]:
        return set(self._places)

    def wanted(self) -> Iterator[int]:
        return iter(self._wanted)

    def offer(self, group: Group, table: Array) -> bool:
        """True if a ranking changed, so that `arrange` is due."""
        changed = [ranking.offer(table) for subfolder in group.subfolders for ranking in self._rankings[subfolder]]
        if self._settings.videos.every:
            picked = table["episode"][
                self._settings.videos.picks(table["episode"], table["index"], group.width)
            ].tolist()
            self._picked += [
                VideoPath(group.subfolders[-1], "every", 0, episode, self._settings.frames.suffix) for episode in picked
            ]
            changed.append(bool(picked))
        return any(changed)

    def arrange(self) -> None:
        """Renames the videos whose rank changed, and removes those that were displaced."""
        places = self._places = defaultdict(list)
        for subfolder, rankings in self._rankings.items():
            for ranking in rankings:
                for rank, episode in enumerate(ranking.episodes, 1):
                    places[episode].append(
                        VideoPath(subfolder, ranking.kind, rank, episode, self._settings.frames.suffix)
                    )
        for place in self._picked:
            places[place.episode].append(place)
        held = defaultdict(list)
        for place in self._filled:
            held[place.episode].append(place)
        for episode, sources in held.items():
            stale = [place for place in sources if place.rank and place not in places.get(episode, ())]
            for place in set(places.get(episode, ())) - self._filled:
                with contextlib.suppress(FileNotFoundError):  # the user took it: it is rendered again
                    if stale:
                        self._filled.remove(source := stale.pop())
                        (self._folder / source.path).replace(self._prepared(place))
                        self._filled.add(place)
                        sources[sources.index(source)] = place
                    else:
                        self._write(place, read_video(self._folder / sources[0].path))
            for place in stale:
                remove(self._folder / place.path)
                remove((self._folder / place.path).with_stem(GRID))  # it would go on showing this episode
                self._filled.remove(place)
        self._problems = {episode: text for episode, text in self._problems.items() if episode in places}
        self._wanted = {
            episode: None
            for episode, each in places.items()
            if episode not in self._problems and not self._filled.issuperset(each)
        }

    def store(self, video: Video) -> None:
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

    def _prepared(self, place: VideoPath) -> Path:
        path = self._folder / place.path
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write(self, place: VideoPath, data: bytes) -> None:
        write_video(self._folder / place.path, data)
        self._filled.add(place)
