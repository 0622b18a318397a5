"""What a run's page tells, gathered from its folder in a time that hardly grows with the run."""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from rollcast.analysis.counting import Counting
from rollcast.analysis.results import Summary
from rollcast.analysis.summary import estimates
from rollcast.data.entries import Stage
from rollcast.data.groups import GENERATION, STAGES, Group
from rollcast.data.milestones import kind_of_failure
from rollcast.data.records import UNLIMITED, Array
from rollcast.data.variation import Variation
from rollcast.recording import run_folder as files
from rollcast.recording.evaluations import read_progress
from rollcast.recording.formats import Description, Status
from rollcast.recording.ledger import Ledger, reading
from rollcast.recording.videos import episode_videos, montages
from rollcast.report import charts
from rollcast.report import episode_table as table
from rollcast.report import groups as by_group
from rollcast.report.command import command_for
from rollcast.report.groups import ResultRow, ResultTable, generation_name
from rollcast.report.sections import failures_section, varied_section, verdicts
from rollcast.report.sentences import branch_cards, verification_section

MOST_VIDEOS, MOST_OF_A_KIND = 300, 12
SAMPLE = 20_000
SILENT_SECONDS = 15  # after which a run that wrote no summary is taken to have been killed


class VideoList(TypedDict):
    """The videos of the whole run, or of one case, policy or stage."""

    key: str
    name: str
    results: ResultRow | None
    videos: list[dict[str, Any]]  # episodes' videos, or clips and grids
    folder: str  # the way from the page to their run folder


def video_lists(
    folder: Path, ledger: Ledger, listed: Sequence[Group], table: ResultTable | None, prefix: str = ""
) -> list[VideoList]:
    """The whole run's come first, and the others in the order of `listed`. `table` has those groups' results.

    `prefix` leads from the page to the folder.
    """
    kinds = itertools.groupby(episode_videos(folder), lambda place: (place.subfolder, place.kind))
    places = [place for _, same in kinds for place in itertools.islice(same, MOST_OF_A_KIND)]
    subfolders = dict.fromkeys(itertools.chain([""], *(group.subfolders for group in listed)))
    order = {subfolder: place for place, subfolder in enumerate(subfolders)}
    places.sort(key=lambda place: order.get(place.subfolder, len(order)))
    places = places[:MOST_VIDEOS]
    found = defaultdict[str, list[dict[str, Any]]](list)
    rows = {row["episode"]: row for row in ledger.chosen([place.episode for place in places])}
    for place in places:
        if place.episode not in rows:
            continue
        facts = {"return": rows[place.episode]["return"], "path": prefix + place.path.as_posix()}
        facts["group"] = "" if place.subfolder else rows[place.episode]["group"]  # other lists are named after theirs
        found[place.subfolder].append(place.describe() | facts | kind_of_failure(rows[place.episode]))
    for kind, paths in montages(folder).items():
        found[kind] += [
            {"path": prefix + path, "label": path.removeprefix("videos/")} for path in paths[-MOST_OF_A_KIND:]
        ]
    by_number = {row["group"]: row for row in table["rows"]} if table else {}
    is_stages = bool(table and table["column"] == "Stage")
    results = {
        each.subfolders[-1]: by_number.get(each.number) for each in listed if is_stages or each.individual is None
    }
    policies = {each.subfolders[1]: each.policy_label for each in listed if each.policy_label}
    return [
        {
            "key": prefix + subfolder,
            "name": row["name"] if (row := results.get(subfolder)) else policies.get(subfolder) or _name_of(subfolder),
            "results": row,
            "videos": videos,
            "folder": prefix,
        }
        for subfolder, videos in found.items()
        if videos
    ]


def _name_of(subfolder: str) -> str:
    if subfolder.removeprefix(GENERATION).isdecimal():
        return generation_name(subfolder)
    return subfolder.removeprefix("checkpoints/").removeprefix("cases/").removeprefix(STAGES)


def state_of(summary: Summary, status: Status) -> str:
    if summary:
        return str(summary["status"])
    return "running" if time.time() - status.get("time", 0) < SILENT_SECONDS else "unfinished"


def gather(folder: Path, served: bool, may_leave_folder: bool = True) -> dict[str, Any]:
    """`may_leave_folder` lets the evaluations of a training run read that run's folder, which is the one above."""
    description = files.read_description(folder)
    summary = Summary(files.read_json(folder / files.SUMMARY))
    status = files.read_status(folder)
    state, estimated = state_of(summary, status), False
    stages = by_group.own_stages(folder, may_leave_folder)
    with reading(folder) as ledger:
        sample, groups = ledger.sample(SAMPLE), ledger.groups().values()
        envs = ledger.envs_of_cases() or [description["env"]]
        if not summary:
            summary, estimated = _estimates_so_far(ledger, description)
        played = [each for each in summary["groups"] if each["episodes"] or each["errors"]]
        means = {each["name"]: by_group.means_in_results(each) for each in played}
        listed = by_group.listed_groups(groups, means)
        names = by_group.display_names(groups, stages)
        results = by_group.stage_table(groups, stages, "")
        results = results or by_group.group_table(groups, listed, summary, names)
        videos = video_lists(folder, ledger, listed, results)
        on_cards = {video["episode"]: video["path"] for each in videos for video in each["videos"] if "kind" in video}
        stored_videos = episode_videos(folder)
        with_video = {each.episode: each.path.as_posix() for each in stored_videos[:MOST_VIDEOS]} | on_cards
        rows = None if served else table.embedded(ledger, list(with_video), names, _rated_groups(groups, summary))
    training, stage_results = read_progress(folder), None
    summary["evaluations"] = stages or training.stages
    if evaluated := files.holds_run(folder / files.EVALUATION):
        stage_results, stage_videos = _evaluations(folder / files.EVALUATION, summary["evaluations"])
        videos = stage_videos + videos
    has_several_policies = bool(stages) or len({group.policy_label for group in groups}) > 1
    generations = {} if stages else _generations(groups, means)
    variation = next((group.variation for group in groups), Variation({}))
    is_evaluation = may_leave_folder and by_group.is_evaluation(folder)
    return {
        "name": folder.resolve().name,
        "training_run": folder.resolve().parent.name if is_evaluation else None,
        "description": description,
        "envs": envs,
        "summary": summary,
        "status": status,
        "state": state,
        "progress": _progress(summary, status, description),
        "sampled": len(sample) if summary["episodes"] > SAMPLE else None,
        "estimated": estimated,
        "evaluated": evaluated,
        "trained_steps": training.steps,
        "verdicts": verdicts(summary, names),
        "result_tables": list(filter(None, [stage_results, by_group.policy_table(groups, summary), results])),
        "group_column": results and results["column"],
        "weakest_case": by_group.weakest_case(groups, results),
        "video_lists": videos,
        "has_more_videos": any(each.episode not in on_cards for each in stored_videos),
        "varied": varied_section(summary.get("varied"), variation),
        "varied_keys": list(variation.by_key),
        "branches": branch_cards(folder),
        "verification": verification_section(folder),
        "failures": failures_section(folder),
        "now": time.time(),
        "learning": "goal" not in description,
        "charts": _charts(
            sample[:0] if has_several_policies or summary.get("refusal") else sample,
            summary["episodes"],
            generations,
            status,
        ),
        "command": command_for(description, groups),
        "data": {
            "identity": description["started"],
            "name": folder.resolve().name,
            "served": served,
            "state": state,
            "rows": rows,
            "total": summary["episodes"] + summary["errors"],
            "with_video": with_video,
        },
    }


def find_episodes(folder: Path, query: Mapping[str, str], may_leave_folder: bool) -> dict[str, object]:
    """For the table of a page that is served."""
    summary = Summary(files.read_json(folder / files.SUMMARY))
    with reading(folder) as ledger:
        summary = summary or _estimates_so_far(ledger, files.read_description(folder))[0]
        rated = _rated_groups(ledger.groups().values(), summary)
        return table.search(ledger, query, by_group.own_stages(folder, may_leave_folder), rated)


def _rated_groups(groups: Collection[Group], summary: Summary) -> set[int]:
    """Those that have a success rate."""
    rates = {"": summary["success_rate"]} | {each["name"]: each["success_rate"] for each in summary["groups"]}
    return {group.number for group in groups if rates.get(group.name) is not None}


def _estimates_so_far(ledger: Ledger, description: Description) -> tuple[Summary, bool]:
    """From the first episodes of each group. Also says whether there are more than those."""
    totals = ledger.totals()
    is_large = totals.episodes > SAMPLE
    first = -(-SAMPLE // len(ledger.groups())) if is_large else UNLIMITED
    found = estimates(ledger, Counting(ledger, description, below_index=first), description)
    return Summary(found | totals._asdict()), is_large


def _evaluations(folder: Path, stages: list[Stage]) -> tuple[ResultTable | None, list[VideoList]]:
    """The table and the videos of a training run's evaluations, which have a run folder of their own."""
    with reading(folder) as ledger:
        groups, prefix = ledger.groups().values(), f"{files.EVALUATION}/"
        results = by_group.stage_table(groups, stages, prefix)
        return results, video_lists(folder, ledger, by_group.listed_groups(groups, {}), results, prefix)


def _progress(summary: Summary, status: Status, description: Description) -> dict[str, object]:
    goal = description.get("goal", {})
    if wanted := status.get("wanted_steps") or goal.get("steps"):
        return {"done": summary["steps"], "wanted": wanted, "unit": "steps"}
    wanted = status.get("wanted_episodes") or goal.get("episodes")
    return {"done": summary["episodes"] + summary["errors"], "wanted": wanted, "unit": "episodes"}


def _generations(groups: Collection[Group], means: Mapping[str, by_group.Means]) -> dict[int, list[float]]:
    """By generation: the mean return of each of its individuals."""
    found = defaultdict(list)
    for group in groups:
        is_individual = group.kind == "individual"
        if is_individual and group.name in means and np.isfinite(mean := means[group.name].return_):
            found[by_group.generation_number(group.subfolders[-1])].append(mean)
    return found


def _charts(sample: Array, episodes: int, generations: Mapping[int, list[float]], status: Status) -> dict[str, object]:
    drawn = dict[str, object]()
    if len(sample):
        scale = max(1.0, episodes / len(sample))
        counts, edges = charts.bins(sample["return"])
        drawn["returns"] = charts.histogram([count * scale for count in counts], edges, "return")
        drawn["curve"] = charts.learning_curve(sample["return"], scale)
    if generations:
        series = [list(map(each, generations.values())) for each in (np.mean, max, min)]
        drawn["generations"] = charts.lines(list(generations), series, "generation", "mean return")
    if len(history := np.array(status.get("history", []), float)) > 2:
        seconds, steps = history.T
        rates = np.diff(steps) / np.maximum(np.diff(seconds), 1e-3)
        drawn["pace"] = charts.lines(seconds[1:], [rates], "seconds", "steps/s", range=(0, max(1.0, rates.max())))
    return drawn
