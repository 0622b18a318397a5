"""The videos folder: its files, which follow the rankings, and the clips and grids that are made of several."""

import contextlib
import io
import itertools
import math
import os
import re
import shutil
import zipfile
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rollcast.data.entries import MissingVideo, VideoPlace, VideosToCome
from rollcast.data.groups import Group
from rollcast.data.ranking import Ranking, rankings
from rollcast.data.records import Array, Clip, Video
from rollcast.media.video import together
from rollcast.options.settings import VIDEO_SUFFIXES, Settings
from rollcast.recording.run_folder import VIDEOS, numbered, partial_for, replacing

FORMATS = {suffix: name for name, suffix in VIDEO_SUFFIXES.items()}
PNG_ENDING, GIF_ENDING = b"IEND\xaeB`\x82", b"\0;"
GRID = "grid"
KINDS = ("best", "worst", "failed", "every")
NAME = re.compile(rf"(?:(.+)/)?({'|'.join(KINDS)})/(?:(\d+)-)?episode-(\d+)(\.\w+)")
CLIPS = "clips"
MOST_TILES, MOST_LISTED = 256, 10


def write_video(path: Path, data: bytes) -> None:
    """It appears whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != VIDEO_SUFFIXES["png"]:
        with replacing(path) as file:
            file.write(data)
        return
    partial = partial_for(path)
    try:
        zipfile.ZipFile(io.BytesIO(data)).extractall(partial)
        for frame in path.glob("[0-9]" * 6 + "*.png"):
            frame.unlink()
        partial.replace(path)  # fails if the folder holds anything else
    finally:
        remove(partial)


def read_video(path: Path) -> bytes:
    if not path.is_dir():
        return path.read_bytes()
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for frame in sorted(path.glob("*.png"), key=lambda frame: (len(frame.name), frame.name)):
            archive.writestr(frame.name, frame.read_bytes())
    return data.getvalue()


def is_whole(path: Path) -> bool:
    """False for a video that was cut off, as by an interrupted copy. It reads the packets, and decodes none."""
    if path.is_dir():
        frames = list(path.glob("*.png"))
        has_last = (path / f"{len(frames) - 1:06}.png").exists()
        return has_last and all(frame.read_bytes().endswith(PNG_ENDING) for frame in frames)
    if path.suffix == VIDEO_SUFFIXES["gif"] and not path.read_bytes().endswith(GIF_ENDING):
        return False
    if path.suffix == VIDEO_SUFFIXES["avi"]:  # its header gives its size, and a player needs the index at its end
        with path.open("rb") as file:
            if 8 + int.from_bytes(file.read(8)[4:], "little") > path.stat().st_size:
                return False
    import av

    try:
        with av.open(str(path)) as container:
            packets = [packet.is_corrupt for packet in container.demux(video=0) if packet.size]
            return len(packets) >= max(1, container.streams.video[0].frames) and not any(packets)
    except (av.FFmpegError, IndexError):
        return False


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class VideoPath(NamedTuple):
    """A place in the videos folder. One episode may hold several, such as in its case and in the whole run."""

    subfolder: str
    kind: str
    rank: int  # 0 for the kind "every", and for a video that has lost its rank and waits for its replacement
    episode: int
    suffix: str

    @property
    def path(self) -> Path:
        rank = f"{self.rank}-" if self.rank else ""
        return Path(VIDEOS, self.subfolder, self.kind, f"{rank}episode-{self.episode}{self.suffix}")

    def describe(self) -> VideoPlace:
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
    places = [place for place in places if not (place.kind == "every" and place.rank)]
    return sorted(
        places, key=lambda each: (each.subfolder, KINDS.index(each.kind), each.rank or math.inf, each.episode)
    )


class VideoStore:
    """Ranks the episodes that it is offered, says which lack a video, and renames files as ranks change.

    A video that loses its rank stays, with no rank in its name, until its ranking has enough others on the disk.
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._rankings: dict[str, list[Ranking]] = defaultdict(self._new_rankings)  # by subfolder
        self._ranked_places: dict[str, set[VideoPath]] = defaultdict(set)  # by subfolder, as last arranged
        self._places: dict[int, set[VideoPath]] = {}  # by episode: where its video belongs
        self._filled: dict[int, set[VideoPath]] = defaultdict(set)  # by episode: where it is
        self._displaced: dict[tuple[str, str], list[VideoPath]] = defaultdict(list)  # by ranking, the latest last
        # The kinds that are not asked for, but have videos from before, with how many. They get and lose none.
        self._only_kept = Counter[str]()
        for place in episode_videos(folder):
            if place.suffix != settings.frames.suffix:
                continue
            if place.rank or place.kind == "every":
                self._filled[place.episode].add(place)
            else:
                self._displaced[place.subfolder, place.kind].append(place)
            if place.rank and not getattr(settings.videos, place.kind):
                self._only_kept[place.kind] = max(self._only_kept[place.kind], place.rank)
        self._may_have_replaced = set(self._displaced)
        # `arrange` looks only at these, so that its cost does not grow with the run.
        self._changed_subfolders: set[str] = set()
        self._changed_episodes = set(self._filled)
        self._wanted: OrderedDict[int, None] = OrderedDict()  # ranked episodes with no video yet
        self._problems: dict[int, str] = {}

    def _new_rankings(self) -> list[Ranking]:
        return rankings(replace(self._settings.videos, **self._only_kept))  # type: ignore[arg-type]

    @property
    def has_work(self) -> bool:
        return self._settings.videos.wants_episode_videos or bool(self._only_kept)

    def is_ranked(self, episode: int) -> bool:
        return episode in self._places

    def is_wanted(self, episode: int) -> bool:
        return episode in self._wanted

    def to_come(self) -> VideosToCome:
        first = sorted(min(self._places[episode]) for episode in itertools.islice(self._wanted, MOST_LISTED))
        return {"count": len(self._wanted), "first": [place.describe() for place in first]}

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
                if ranking.kind not in self._only_kept or self._has_video(episode, subfolder, ranking.kind)
            }
            for place in before - now:
                self._places[place.episode].remove(place)
                self._changed_episodes.add(place.episode)
            for place in now - before:
                self._add_place(place)
        changed, self._changed_episodes = self._changed_episodes, set()
        displaced = {episode for episode in changed if not self._places.get(episode)}
        for episode in sorted(
            displaced, key=lambda episode: -min((each.rank for each in self._filled.get(episode, ())), default=0)
        ):
            self._move_files(episode, set())
            for by_episode in (self._places, self._wanted, self._problems):
                by_episode.pop(episode, None)
        for episode in sorted(changed - displaced, key=lambda episode: min(self._places[episode])):
            self._move_files(episode, self._places[episode])
            if episode not in self._problems and self._places[episode] - self._filled.get(episode, set()):
                self._wanted[episode] = None
        return displaced

    def _has_video(self, episode: int, subfolder: str, kind: str) -> bool:
        return any(place[:2] == (subfolder, kind) for place in self._filled.get(episode, ()))

    def _move_files(self, episode: int, places: set[VideoPath]) -> None:
        filled = self._filled[episode]
        for place in places - filled:
            waiting = self._displaced.get(place[:2], [])
            own = [each for each in (*(filled - places), *waiting) if each._replace(rank=place.rank) == place]
            with contextlib.suppress(FileNotFoundError):  # the user took it: it is rendered again
                if own:
                    (filled if own[0].rank else waiting).remove(own[0])
                    (self._folder / own[0].path).replace(self._folder / place.path)
                    filled.add(place)
                elif filled:
                    self._write(place, read_video(self._folder / min(filled).path))
            self._may_have_replaced.add(place[:2])
        for place in [place for place in filled - places if place.rank]:
            filled.remove(place)
            remove((self._folder / place.path).with_stem(GRID))  # it would go on showing this episode
            with contextlib.suppress(FileNotFoundError):
                (self._folder / place.path).replace(self._folder / (unranked := place._replace(rank=0)).path)
                self._displaced[place[:2]].append(unranked)
                self._may_have_replaced.add(place[:2])
        if not filled:
            del self._filled[episode]

    def remove_replaced(self) -> None:
        """Each ranking keeps as many displaced videos as it has places with no video."""
        while self._may_have_replaced:
            subfolder, kind = ranking = self._may_have_replaced.pop()
            if (waiting := self._displaced.get(ranking)) and getattr(self._settings.videos, kind):
                places = (place for place in self._ranked_places[subfolder] if place.kind == kind)
                empty = sum(place not in self._filled.get(place.episode, ()) for place in places)
                while len(waiting) > empty:
                    remove(self._folder / waiting.pop(0).path)

    def store(self, video: Video) -> None:
        if video.episode in self._wanted:
            if video.problem:
                self._problems[video.episode] = video.problem
            else:
                for place in self._places[video.episode]:
                    self._write(place, video.data)
                    self._may_have_replaced.add(place[:2])
            del self._wanted[video.episode]

    def missing(self, otherwise: str) -> list[MissingVideo]:
        """The places with no video, each with the reason."""
        empty = [place for episode, each in self._places.items() for place in each - self._filled.get(episode, set())]
        return [{**place.describe(), "reason": self._problems.get(place.episode, otherwise)} for place in sorted(empty)]

    def _write(self, place: VideoPath, data: bytes) -> None:
        write_video(self._folder / place.path, data)
        self._filled[place.episode].add(place)


def clip_files(clip: Clip, settings: Settings) -> dict[str, bytes]:
    """By the stem of each file's name."""
    videos = {slot: video.data for slot, video in sorted(clip.videos.items()) if not video.problem}
    if settings.videos.grid and videos:
        tiles = list(videos.values())[:MOST_TILES]
        return {f"step-{clip.step}": together(tiles, [""] * len(tiles), settings.frames.video_format)}
    return {f"step-{clip.step}-slot-{slot}": data for slot, data in videos.items()}


def free_clip_path(folder: Path, stem: str, suffix: str) -> Path:
    """Steps count from 0 again after a resume, or an actor's death."""
    paths = (folder / VIDEOS / CLIPS / (each + suffix) for each in numbered(stem, "{}~{}"))
    return next(path for path in paths if not path.exists())


def outdated_grids(folder: Path, settings: Settings, within: str = "") -> Iterator[tuple[Path, bytes]]:
    """Makes each anew, and gives it with its path."""
    ranked = [place for place in episode_videos(folder, within) if place.rank]
    for _, ranking in itertools.groupby(ranked, lambda place: (place.subfolder, place.kind)):
        places = list(ranking)[:MOST_TILES]
        paths = [folder / place.path for place in places]
        grid = paths[0].with_name(GRID + settings.frames.suffix)
        if not grid.exists() or grid.stat().st_mtime_ns <= max(path.stat().st_ctime_ns for path in paths):
            labels = [f"{place.rank}: episode {place.episode}" for place in places]
            yield grid, together(list(map(read_video, paths)), labels, settings.frames.video_format)


def montages(folder: Path) -> dict[str, list[str]]:
    """The paths of the clips and of the grids."""
    paths = [Path(path) for path in stored_videos(folder) if CLIPS in path or GRID in path]
    paths.sort(key=lambda path: (len(path.name), path))
    return {
        "clips": [(VIDEOS / path).as_posix() for path in paths if path.parent == Path(CLIPS)],
        "grids": [(VIDEOS / path).as_posix() for path in paths if path.stem == GRID],
    }
