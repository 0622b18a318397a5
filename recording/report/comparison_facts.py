"""What a comparison's page tells, and how it leads to the two runs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rollcast.recording import run_folder as files
from rollcast.recording.report import charts
from rollcast.recording.report.table import shortened
from rollcast.recording.video_store import episode_videos

MOST_PAIRS = 50  # in each list
LISTS = {
    "lost": "Successes that became failures",
    "gained": "Failures that became successes",
    "worst": "The largest falls in return",
}


def compared_runs(folder: Path) -> dict[str, Path]:
    """The folders of runs A and B, if they are still at the paths that the comparison recorded.

    A run must also have the recorded start time. That rules out another run in the same folder, and a private run
    whose path was written into a comparison that someone sent.
    """
    found = {}
    for side, run in files.read_json(folder / files.COMPARISON).get("runs", {}).items():
        path = (folder.resolve() / run["path"]).resolve()
        if files.read_json(path / files.DESCRIPTION).get("started", "") == float(run["started"]):
            found[side] = path
    return found


def comparison_facts(folder: Path, result: Mapping[str, Any], top: Path | None) -> dict[str, Any]:
    """`top` is the folder that is served, if any."""
    runs, changes = compared_runs(folder), result.get("changes")
    links = {
        side: f"./-/{side}/"
        if top and not run.is_relative_to(top)
        else f"./{quote(os.path.relpath(run, folder.resolve()), errors='replace')}/"
        for side, run in runs.items()
    }
    stored = {
        side: {place.episode: place.path.as_posix() for place in episode_videos(run)} for side, run in runs.items()
    }
    lists = {kind: (result.get(kind) or [])[:MOST_PAIRS] for kind in LISTS}
    pairs = {pair["episode_b"]: _playable(pair, stored) for listed in lists.values() for pair in listed}
    return {
        "result": result,
        "links": links,
        "lists": [(kind, LISTS[kind], listed) for kind, listed in lists.items() if listed],
        "chart": changes and charts.histogram(changes["counts"], changes["edges"], "B's return minus A's", "pairs"),
        "data": {
            "identity": (folder / files.COMPARISON).stat().st_mtime,
            "name": folder.resolve().name,
            "served": top is not None,
            "links": links,
            "pairs": pairs,
        },
    }


def _playable(pair: Mapping[str, Any], stored: Mapping[str, Mapping[int, str]]) -> dict[str, Any]:
    sides = [
        {
            "side": side,
            "episode": pair[f"episode_{side}"],
            "return": pair[f"return_{side}"],
            "success": pair.get(f"success_{side}"),
            "video": stored.get(side, {}).get(pair[f"episode_{side}"]),
        }
        for side in "ab"
    ]
    return {"case": shortened(pair["case"]), "seed": str(pair["seed"]), "video": pair["video"], "sides": sides}
