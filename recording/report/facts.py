"""What a run's page tells, gathered from its folder in a time that hardly grows with the run."""

import itertools
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.core.records import Array
from rollcast.recording import folder as files
from rollcast.recording.gallery import filled_places
from rollcast.recording.ledger import Ledger, reading
from rollcast.recording.montage import montages
from rollcast.recording.report import charts, table
from rollcast.recording.report.command import command_for
from rollcast.recording.summary import estimates, plots

SAMPLE, MOST_VIDEOS, MOST_OF_A_KIND, MOST_GROUPS = 20_000, 300, 12, 200
SILENT_SECONDS = 15  # after which a run that wrote no summary is taken to have been killed


def state_of(summary: dict[str, Any], status: dict[str, Any]) -> str:
    if summary:
        return str(summary["status"])
    return "running" if time.time() - status.get("time", 0) < SILENT_SECONDS else "stopped"


def gather(folder: Path, served: bool) -> dict[str, Any]:
    description = files.read_description(folder)
    summary, status = files.read_json(folder / files.SUMMARY), files.read_json(folder / files.STATUS)
    state, estimated = state_of(summary, status), False
    with reading(folder) as ledger:
        sample, groups = ledger.sample(SAMPLE), ledger.groups().values()
        if not summary:
            totals = ledger.totals()
            summary = estimates(ledger, sample, totals.errors) | {"episodes": totals.episodes, "steps": totals.steps}
            estimated = totals.episodes > SAMPLE
        shelves = _shelves(folder, ledger)
        filmed = {each["episode"]: each["path"] for shelf in shelves for each in shelf["videos"] if "episode" in each}
        rows = None if served else table.embedded(ledger, list(filmed))
    if evaluated := files.holds_run(folder / "evaluation"):  # of a training run
        with reading(folder / "evaluation") as ledger:
            shelves += _shelves(folder / "evaluation", ledger, "evaluation/")
    total = summary["episodes"] + summary["errors"]
    return {
        "name": folder.resolve().name,
        "description": description,
        "summary": summary,
        "status": status,
        "state": state,
        "progress": _progress(summary, status, description),
        "sampled": len(sample) if summary["episodes"] > SAMPLE else None,
        "estimated": estimated,
        "groups": summary["groups"][-MOST_GROUPS:],
        "shelves": shelves,
        "evaluated": evaluated,
        "learning": "goal" not in description or any(group.policy_label for group in groups),
        "plots": [(path, (folder / path).stat().st_mtime_ns) for path in plots(folder)[::-1][:4]],
        "charts": _charts(sample, summary, status),
        "command": command_for(description, len({group.policy_label for group in groups})),
        "data": {"served": served, "state": state, "rows": rows, "total": total, "filmed": filmed},
    }


def _progress(summary: dict[str, Any], status: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
    goal = description.get("goal", {})
    if wanted := status.get("wanted_steps") or goal.get("steps"):
        return {"done": summary["steps"], "wanted": wanted, "unit": "steps"}
    wanted = status.get("wanted_episodes") or goal.get("episodes")
    return {"done": summary["episodes"] + summary["errors"], "wanted": wanted, "unit": "episodes"}


def _shelves(folder: Path, ledger: Ledger, prefix: str = "") -> list[dict[str, Any]]:
    """The videos by case, checkpoint or generation: the run's own first, then the latest generations."""
    kinds = itertools.groupby(filled_places(folder), lambda place: (place.shelf, place.kind))
    places = [place for _, same in kinds for place in itertools.islice(same, MOST_OF_A_KIND)]
    places.sort(key=lambda place: place.shelf if place.shelf.startswith("generation-") else "~", reverse=True)
    places, found = places[:MOST_VIDEOS], defaultdict[str, list[dict[str, Any]]](list)
    rows = {row["episode"]: row for row in ledger.chosen([place.episode for place in places])}
    for place in (place for place in places if place.episode in rows):
        facts = {name: rows[place.episode][name] for name in ("return", "length")}
        found[place.shelf].append(place.describe() | facts | {"path": prefix + place.path.as_posix()})
    for kind, paths in montages(folder).items():
        found[kind] += [
            {"path": prefix + path, "label": path.removeprefix("videos/")} for path in paths[-MOST_OF_A_KIND:]
        ]
    names = {group.shelves[-1]: group.name for group in ledger.groups().values() if group.individual is None}
    return [
        {"name": prefix + (names.get(shelf) or shelf.removeprefix("checkpoints/")), "videos": videos, "own": not prefix}
        for shelf, videos in found.items()
        if videos
    ]


def _charts(sample: Array, summary: dict[str, Any], status: dict[str, Any]) -> dict[str, Any]:
    drawn = {}
    if len(sample):
        scale = max(1.0, summary["episodes"] / len(sample))
        counts, edges = charts.bins(sample["return"])
        drawn["returns"] = charts.histogram([count * scale for count in counts], edges, "return")
        drawn["curve"] = charts.learning_curve(sample["return"], scale)
    if len(history := np.array(status.get("history", []), float)) > 2:
        seconds, steps = history.T
        rates = np.diff(steps) / np.maximum(np.diff(seconds), 1e-3)
        drawn["pace"] = charts.lines(seconds[1:], [rates], "seconds", "steps/s", range=(0, max(1.0, rates.max())))
    return drawn
