"""A comparison's folder: its JSON, its page, and its episodes side by side."""

import logging
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from rollcast.core.errors import InputError, RollcastError, first_few
from rollcast.media.video import together
from rollcast.recording import run_folder as files
from rollcast.recording.report.pages import write_page
from rollcast.results import Comparison
from rollcast.workflows.compare.sides import Side

log = logging.getLogger("rollcast")
VIDEO_PREFIXES = {"lost": "lost-", "gained": "gained-", "worst": ""}  # by list of pairs


def write_comparison(result: Comparison, sides: tuple[Side, Side], videos: int, out: Any) -> None:
    try:
        folder = files.new_folder("compare") if out is None else files.out_path(out)
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty. Choose another --out.")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The comparison's folder cannot be made: {error}. Choose another --out.") from None
    made: dict[int, str | None] = {}  # by B's episode, since a pair may be in two lists
    problems = defaultdict[str, list[str]](list)  # the seeds that each concerns
    for kind, prefix in VIDEO_PREFIXES.items():
        for rank, pair in enumerate(result[kind][:videos], 1):
            if pair["episode_b"] not in made:
                made[pair["episode_b"]], path = None, folder / f"{prefix}{rank}-seed-{pair['seed']}.mp4"
                try:
                    made[pair["episode_b"]] = _write_video(path, pair, sides)
                except RollcastError as error:
                    problems[str(error)].append(str(pair["seed"]))
            pair["video"] = made[pair["episode_b"]]
    for problem, seeds in problems.items():
        log.warning(f"No side-by-side video for seed {first_few(seeds, 3)}: {problem}")
    result["folder"] = str(folder)
    result["runs"] = {
        name: {
            "path": os.path.relpath(side.run.folder.resolve(), folder.resolve()),
            "started": side.run.description["started"],
            "policy": side.label,
        }
        for name, side in zip("ab", sides, strict=True)
    }
    files.write_json(folder / files.COMPARISON, result)
    write_page(folder)


def _write_video(path: Path, pair: dict[str, Any], sides: tuple[Side, Side]) -> str:
    clips = [side.run.video_bytes(pair[f"episode_{name}"]) for side, name in zip(sides, "ab", strict=True)]
    outcomes = {None: "", True: "success, ", False: "failure, "}
    labels = [f"{name.upper()}: {outcomes[pair[f'success_{name}']]}{pair[f'return_{name}']:.1f}" for name in "ab"]
    with files.replacing(path) as file:
        file.write(together(clips, labels, row=True))
    return path.name
