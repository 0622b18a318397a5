"""Videos that are made of others: clips of several slots, and each ranking as one grid."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from rollcast.core.records import Clip
from rollcast.media.video import together
from rollcast.options.settings import Settings
from rollcast.recording.run_folder import VIDEOS
from rollcast.recording.video_files import read_video
from rollcast.recording.video_store import GRID, episode_videos, stored_videos

CLIPS = "clips"
MOST_TILES = 256


def clip_files(clip: Clip, settings: Settings) -> dict[str, bytes]:
    """By the stem of each file's name."""
    videos = {slot: video.data for slot, video in sorted(clip.videos.items()) if not video.problem}
    if settings.videos.grid and videos:
        tiles = list(videos.values())[:MOST_TILES]
        return {f"step-{clip.step}": together(tiles, [""] * len(tiles), settings.frames.video_format)}
    return {f"step-{clip.step}-slot-{slot}": data for slot, data in videos.items()}


def free_clip_path(folder: Path, stem: str, suffix: str) -> Path:
    """Steps count from 0 again after a resume, or an actor's death."""
    stems = (stem if count == 1 else f"{stem}~{count}" for count in itertools.count(1))
    return next(path for each in stems if not (path := folder / VIDEOS / CLIPS / (each + suffix)).exists())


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
