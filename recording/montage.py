"""Videos that are made of others: clips of several slots, and each ranking as one grid."""

import itertools
from pathlib import Path

from rollcast.core.records import Clip
from rollcast.media.video import together
from rollcast.options.settings import Settings
from rollcast.recording.run_folder import VIDEOS
from rollcast.recording.video_files import read_video, write_video
from rollcast.recording.video_store import GRID, episode_videos, stored_videos

CLIPS = "clips"
MOST_TILES = 256


def write_clip(folder: Path, clip: Clip, settings: Settings) -> list[Path]:
    videos = {slot: video.data for slot, video in sorted(clip.videos.items()) if not video.problem}
    named = {f"-slot-{slot}": data for slot, data in videos.items()}
    if settings.videos.grid and videos:
        tiles = list(videos.values())[:MOST_TILES]
        named = {"": together(tiles, [""] * len(tiles), settings.frames.video_format)}
    paths = []
    for name, data in named.items():
        # Steps count from 0 again after a resume, or an actor's death.
        first = f"step-{clip.step}{name}"
        stems = (first if count == 1 else f"{first}~{count}" for count in itertools.count(1))
        candidates = (folder / VIDEOS / CLIPS / (stem + settings.frames.suffix) for stem in stems)
        paths.append(next(path for path in candidates if not path.exists()))
        write_video(paths[-1], data)
    return paths


def write_grids(folder: Path, settings: Settings, within: str = "") -> None:
    ranked = [place for place in episode_videos(folder, within) if place.rank]
    for _, ranking in itertools.groupby(ranked, lambda place: (place.subfolder, place.kind)):
        places = list(ranking)[:MOST_TILES]
        paths = [folder / place.path for place in places]
        grid = paths[0].with_name(GRID + settings.frames.suffix)
        if not grid.exists() or grid.stat().st_mtime_ns <= max(path.stat().st_ctime_ns for path in paths):
            labels = [f"{place.rank}: episode {place.episode}" for place in places]
            write_video(grid, together(list(map(read_video, paths)), labels, settings.frames.video_format))


def montages(folder: Path) -> dict[str, list[str]]:
    """The paths of the clips and of the grids."""
    paths = [Path(path) for path in stored_videos(folder) if CLIPS in path or GRID in path]
    paths.sort(key=lambda path: (len(path.name), path))
    return {
        "clips": [(VIDEOS / path).as_posix() for path in paths if path.parent == Path(CLIPS)],
        "grids": [(VIDEOS / path).as_posix() for path in paths if path.stem == GRID],
    }
