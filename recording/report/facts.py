"""What a run's page tells, gathered from its folder in a time that hardly grows with the run."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.core.groups import Group
from rollcast.core.records import Array
from rollcast.recording import run_folder as files
from rollcast.recording.evaluations import read_evaluations
from rollcast.recording.ledger import Ledger, reading
from rollcast.recording.montage import montages
from rollcast.recording.report import charts, table
from rollcast.recording.report.branches import branch_cards
from rollcast.recording.report.command import command_for
from rollcast.recording.report.varied import varied_section
from rollcast.recording.report.verdicts import verdicts
from rollcast.recording.report.verification import verification_section
from rollcast.recording.summary import estimates, plots
from rollcast.recording.video_store import episode_videos

SAMPLE, MOST_VIDEOS, MOST_OF_A_KIND, MOST_GROUPS = 20_000, 300, 12, 200
SILENT_SECONDS = 15  # after which a run that wrote no summary is taken to have been killed


def state_of(summary: dict[str, Any], status: dict[str, Any]) -> str:
    if summary:
        return str(summary["status"])
    return "running" if time.time() - status.get("time", 0) < SILENT_SECONDS else "unfinished"


def gather(folder: Path, served: bool) -> dict[str, Any]:
    description = files.read_description(folder)
    summary, status = files.read_json(folder / files.SUMMARY), files.read_json(folder / files.STATUS)
    state, estimated = state_of(summary, status), False
    with reading(folder) as ledger:
        sample, groups = ledger.sample(SAMPLE), ledger.groups().values()
        if summary:
            means = [(each["shelf"], each["return"]["mean"]) for each in summary["groups"] if each["episodes"]]
        else:
            totals, means = ledger.totals(), _mean_returns(groups, sample)
            summary = estimates(ledger, groups, sample, totals.errors, description, MOST_GROUPS)
            summary |= {"episodes": totals.episodes, "steps": totals.steps}
            estimated = totals.episodes > SAMPLE
        subfolders = _shelves(folder, ledger, groups)
        with_video = {
            each["episode"]: each["path"]
            for subfolder in subfolders
            for each in subfolder["videos"]
            if "episode" in each
        }
        rows = None if served else table.embedded(ledger, list(with_video))
    stages = summary["evaluations"] = read_evaluations(folder)
    if evaluated := files.holds_run(folder / files.EVALUATION):  # of a training run
        subfolders += _stage_shelves(folder / files.EVALUATION, stages)
    has_several_policies = len({group.policy_label for group in groups}) > 1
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
        "group_count": sum(bool(group.name) for group in groups),
        "subfolders": subfolders,
        "evaluated": evaluated,
        "verdicts": verdicts(summary),
        "varied": varied_section(summary.get("varied")),
        "is_varied": any(group.varied for group in groups),
        "branches": branch_cards(folder),
        "verification": verification_section(folder),
        "now": time.time(),
        "learning": "goal" not in description,
        "plots": [(path, (folder / path).stat().st_mtime_ns) for path in plots(folder)[::-1][:4]],
        "charts": _charts(sample[:0] if has_several_policies else sample, summary["episodes"], means, status),
        "command": command_for(description, groups),
        "data": {
            "name": folder.resolve().name,
            "served": served,
            "state": state,
            "rows": rows,
            "total": total,
            "with_video": with_video,
        },
    }


def _mean_returns(groups: Collection[Group], sample: Array) -> list[tuple[str, float]]:
    """For each group that has episodes in the sample: the subfolder of its videos, and its mean return."""
    counts, sums = np.bincount(sample["group"]), np.bincount(sample["group"], sample["return"])
    means = {int(number): float(sums[number] / counts[number]) for number in np.flatnonzero(counts)}
    return [(group.subfolders[-1], means[group.number]) for group in groups if group.number in means]


def _progress(summary: dict[str, Any], status: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
    goal = description.get("goal", {})
    if wanted := status.get("wanted_steps") or goal.get("steps"):
        return {"done": summary["steps"], "wanted": wanted, "unit": "steps"}
    wanted = status.get("wanted_episodes") or goal.get("episodes")
    return {"done": summary["episodes"] + summary["errors"], "wanted": wanted, "unit": "episodes"}


def _shelves(folder: Path, ledger: Ledger, groups: Collection[Group], prefix: str = "") -> list[dict[str, Any]]:
    """The videos by case, checkpoint or generation: the run's own first, then the latest generations."""
    kinds = itertools.groupby(episode_videos(folder), lambda place: (place.subfolder, place.kind))
    places = [place for _, same in kinds for place in itertools.islice(same, MOST_OF_A_KIND)]
    generations = {group.subfolders[-1]: group.number for group in groups if group.individual is not None}
    places.sort(key=lambda place: generations.get(place.subfolder, math.inf), reverse=True)
    places, found = places[:MOST_VIDEOS], defaultdict[str, list[dict[str, Any]]](list)
    rows = {row["episode"]: row for row in ledger.chosen([place.episode for place in places])}
    for place in (place for place in places if place.episode in rows):
        facts = {name: rows[place.episode][name] for name in ("return", "length")}
        found[place.subfolder].append(place.describe() | facts | {"path": prefix + place.path.as_posix()})
    for kind, paths in montages(folder).items():
        found[kind] += [
            {"path": prefix + path, "label": path.removeprefix("videos/")} for path in paths[-MOST_OF_A_KIND:]
        ]
    names = {group.subfolders[-1]: group.name for group in groups if group.individual is None}
    return [
        {"name": names.get(subfolder) or subfolder.removeprefix("checkpoints/"), "videos": videos, "own": not prefix}
        for subfolder, videos in found.items()
        if videos
    ]


def _stage_shelves(folder: Path, stages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The videos of a training run's evaluations, the latest first."""
    with reading(folder) as ledger:
        groups = [group for group in ledger.groups().values() if group.individual is not None]
        shelves = _shelves(folder, ledger, groups, f"{files.EVALUATION}/")
    numbers = {group.subfolders[-1]: number for number, group in enumerate(groups)}
    names = {
        each["generation"]: label if isinstance(label := each.get("label"), str) else f"After {each['steps']:,} steps"
        for each in stages
    }
    shelves.sort(key=lambda shelf: -numbers.get(shelf["name"], -1))
    return [shelf | {"name": names.get(numbers.get(shelf["name"]), shelf["name"])} for shelf in shelves]


def _charts(sample: Array, episodes: int, means: list[tuple[str, float]], status: dict[str, Any]) -> dict[str, Any]:
    drawn = {}
    if len(sample):
        scale = max(1.0, episodes / len(sample))
        counts, edges = charts.bins(sample["return"])
        drawn["returns"] = charts.histogram([count * scale for count in counts], edges, "return")
        drawn["curve"] = charts.learning_curve(sample["return"], scale)
    generations = defaultdict(list)
    for subfolder, mean in means:
        if subfolder.startswith("generation-"):
            generations[int(subfolder.rpartition("-")[2])].append(mean)
    if generations:
        series = [list(map(each, generations.values())) for each in (np.mean, max, min)]
        drawn["generations"] = charts.lines(list(generations), series, "generation", "mean return")
    if len(history := np.array(status.get("history", []), float)) > 2:
        seconds, steps = history.T
        rates = np.diff(steps) / np.maximum(np.diff(seconds), 1e-3)
        drawn["pace"] = charts.lines(seconds[1:], [rates], "seconds", "steps/s", range=(0, max(1.0, rates.max())))
    return drawn
