"""Keeps the videos folder in step with the rankings."""

import contextlib
import os
import re
from collections import OrderedDict, defaultdict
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
NAME = re.compile(rf"(?:(.+)/)?({'|'.join(KINDS)})/(?:(\d+)-)?episode-(\d+)(\.\w+)")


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


def stored_videos(folder: Path, within: str = "") -> Iterator[str]:
    """All in the videos folder, or `within` a subfolder, by relative path. They are text, as there can be thousands."""
    waiting = [f"{within}/".lstrip("/")]
    while waiting:
        subfolder = waiting.pop()
        with contextlib.suppress(OSError), os.scandir(os.path.join(folder, VIDEOS, subfolder)) as entries:
            for entry in entries:
                if os.path.splitext(entry.name)[1] in FORMATS and (  # a case may be named "a.gif"
                    entry.is_file() or os.path.exists(os.path.join(entry, "000000.png"))
                ):
                    yield subfolder + entry.name
                elif entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    waiting.append(f"{subfolder}{entry.name}/")


def episode_videos(folder: Path, within: str = "") -> list[VideoPath]:
    """The videos of single episodes that a run has made."""
    names = filter(None, map(NAME.fullmatch, stored_videos(folder, within)))
    places = [VideoPath(name[1] or "", name[2], int(name[3] or 0), int(name[4]), name[5]) for name in names]
    places = [place for place in places if (place.kind == "every") == (place.rank == 0)]
    return sorted(places, key=lambda place: (place.subfolder, KINDS.index(place.kind), place.rank, place.episode))


class VideoStore:
    """Ranks the episodes that it is offered, says which lack a video, and renames files as ranks change."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._rankings: dict[str, list[Ranking]] = defaultdict(settings.videos.rankings)  # by subfolder
        self._ranked_places: dict[str, set[VideoPath]] = defaultdict(set)  # by subfolder, as last arranged
        self._places: dict[int, set[VideoPath]] = {}  # by episode: where its video belongs
        self._filled: dict[int, set[VideoPath]] = defaultdict(set)  # by episode: where it is
        for place in episode_videos(folder):
            if place.suffix == settings.frames.suffix:
                self._filled[place.episode].add(place)
        # `arrange` looks only at these, so that its cost does not grow with the run.
        self._changed_subfolders: set[str] = set()
        self._changed_episodes = set(self._filled)
        self._wanted: OrderedDict[int, None] = OrderedDict()  # ranked episodes with no video yet
        self._problems: dict[int, str] = {}

    def is_ranked(self, episode: int) -> bool:
        return episode in self._places

    def wanted(self) -> Iterator[int]:
        return iter(self._wanted)

    def offer(self, group: Group, table: Array) -> None:
        """Takes in rows that were not offered before. Call `arrange` afterwards."""
        for subfolder in group.subfolders:
            for ranking in self._rankings[subfolder]:
                if ranking.offer(table):
                    self._changed_subfolders.add(subfolder)
        videos, suffix = self._settings.videos, self._settings.frames.suffix
        if videos.every:
            for episode in table["episode"][videos.picks(table["episode"], table["index"], group.width)].tolist():
                self._add_place(VideoPath(group.subfolders[-1], "every", 0, episode, suffix))

    def _add_place(self, place: VideoPath) -> None:
        self._places.setdefault(place.episode, set()).add(place)
        self._changed_episodes.add(place.episode)

    def arrange(self) -> set[int]:
        """Renames the videos whose rank changed. Removes those of the episodes that were displaced, and gives those."""
        while self._changed_subfolders:
            subfolder = self._changed_subfolders.pop()
            before = self._ranked_places[subfolder]
            now = self._ranked_places[subfolder] = {
                VideoPath(subfolder, ranking.kind, rank, episode, self._settings.frames.suffix)
                for ranking in self._rankings[subfolder]
                for rank, episode in enumerate(ranking.episodes, 1)
            }
            for place in before - now:
                self._places[place.episode].remove(place)
                self._changed_episodes.add(place.episode)
            for place in now - before:
                self._add_place(place)
        changed, self._changed_episodes = self._changed_episodes, set()
        displaced = {episode for episode in changed if not self._places.get(episode)}
        for episode in displaced:
            self._move_files(episode, set())
            for by_episode in (self._places, self._wanted, self._problems):
                by_episode.pop(episode, None)
        for episode in sorted(changed - displaced, key=lambda episode: min(self._places[episode])):
            self._move_files(episode, self._places[episode])
            if episode not in self._problems and self._places[episode] - self._filled.get(episode, set()):
                self._wanted[episode] = None
        return displaced

    def _move_files(self, episode: int, places: set[VideoPath]) -> None:
        if not (filled := self._filled.get(episode)):
            return
        stale = [place for place in filled - places if place.rank]
        for place in places - filled:
            with contextlib.suppress(FileNotFoundError):  # the user took it: it is rendered again
                if stale:
                    filled.remove(source := stale.pop())
                    (self._folder / source.path).replace(self._prepared(place))
                    filled.add(place)
                elif filled:
                    self._write(place, read_video(self._folder / min(filled).path))
        for place in stale:
            remove(self._folder / place.path)
            remove((self._folder / place.path).with_stem(GRID))  # it would go on showing this episode
            filled.remove(place)
        if not filled:
            del self._filled[episode]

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
        empty = [place for episode, each in self._places.items() for place in each - self._filled.get(episode, set())]
        return [place.describe() | {"reason": self._problems.get(place.episode, otherwise)} for place in sorted(empty)]

    def _prepared(self, place: VideoPath) -> Path:
        path = self._folder / place.path
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write(self, place: VideoPath, data: bytes) -> None:
        write_video(self._folder / place.path, data)
        self._filled[place.episode].add(place)
