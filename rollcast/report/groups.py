"""The page's tables of results: by case, policy, individual or stage of training."""

import math
from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Literal, NamedTuple, NotRequired, TypedDict

from rollcast.analysis.counting import over_how_many
from rollcast.analysis.results import Summary
from rollcast.data.entries import Interval, Results, Stage, StageResults
from rollcast.data.groups import STAGES, Group
from rollcast.recording import run_folder as files
from rollcast.recording.evaluations import listed_stages, read_evaluations
from rollcast.stats.intervals import has_too_many_errors

MOST_GROUPS = 200


class ResultRow(TypedDict):
    """One row of a table of results."""

    name: str
    group: int | None  # the number of the group whose episodes it links to
    episodes: int | None
    errors: int | None
    mean: float | None
    interval: Interval
    extent: str
    success_rate: float | None
    success_interval: Interval
    success_rates: NotRequired[dict[str, float] | None]
    folder: NotRequired[str]  # this and the next two are for a stage
    label: NotRequired[int | str | None]
    steps: NotRequired[int]


class ResultTable(TypedDict):
    """`column` is the heading over the names, and `order` says how the rows are sorted."""

    title: str
    column: str
    order: str
    rows: list[ResultRow]
    note: str


class Means(NamedTuple):
    """A group's results, in an order that sorts the weakest first. Without a signal, success is infinite."""

    success: float
    return_: float


def means_in_results(results: Results) -> Means:
    rate, mean = results["success_rate"], results["return"]["mean"]
    if mean is None:
        return Means(-math.inf, -math.inf)
    can_lead = not has_too_many_errors(results["episodes"], results["errors"])
    return Means(math.inf if rate is None else rate, mean if can_lead else -math.inf)


def listed_groups(groups: Collection[Group], means: Mapping[str, Means]) -> list[Group]:
    """In the page's order: the weakest case, the strongest policy or the latest generation comes first."""
    named = [group for group in groups if group.name]
    if any(group.individual is not None for group in named):
        return named[::-1][:MOST_GROUPS]
    played = sorted((group for group in named if group.name in means), key=lambda group: means[group.name])
    if len(played) > MOST_GROUPS:
        played = played[: MOST_GROUPS // 2] + played[-MOST_GROUPS // 2 :]
    if len({group.case for group in named}) == 1:
        played.sort(key=lambda group: means[group.name], reverse=True)
    return [*played, *(group for group in named if group.name not in means)][:MOST_GROUPS]


def is_evaluation(folder: Path) -> bool:
    """Whether the folder holds the evaluations of the training run above it."""
    folder = folder.resolve()
    return folder.name == files.EVALUATION and files.holds_run(folder.parent)


def own_stages(folder: Path, may_leave_folder: bool) -> list[Stage]:
    """The stages that were played into this folder. The first release listed them only in the training's checkpoint."""
    listed = listed_stages(folder)
    if not listed and may_leave_folder and is_evaluation(folder):
        return read_evaluations(folder.resolve().parent)
    return listed


def stage_name(stage: Stage) -> str:
    return label if isinstance(label := stage.get("label"), str) else f"After {stage['steps']:,} steps"


def stages_by_group(groups: Collection[Group], stages: Sequence[Stage]) -> dict[int, Stage]:
    """Each stage was played as a generation, with an individual for each case."""
    by_generation = {stage["generation"]: stage for stage in stages}
    found = {}
    generation = -1
    for group in groups:
        if group.individual is not None:
            generation += group.individual == 0
            if generation in by_generation:
                found[group.number] = by_generation[generation]
    return found


def display_names(groups: Collection[Group], stages: Sequence[Stage]) -> dict[str, str]:
    """Maps each group's stored name to the name that the page shows."""
    by_group, names = stages_by_group(groups, stages), {}
    for group in groups:
        if group.number in by_group:
            names[group.name] = ", ".join(filter(None, [stage_name(by_group[group.number]), group.case]))
        elif group.kind == "stage":  # it is still being played
            label = group.name.removeprefix(STAGES)
            names[group.name] = f"After {int(label):,} steps" if label.isdecimal() else label
        elif group.individual is not None:
            names[group.name] = f"{generation_name(group.subfolders[-1])}, individual {group.individual}"
        else:
            names[group.name] = group.name
    return names


def generation_number(subfolder: str) -> int:
    return int(subfolder.rpartition("-")[2])


def generation_name(subfolder: str) -> str:
    return f"Generation {generation_number(subfolder)}"


def _row(name: str, results: Results, group: int | None = None) -> ResultRow:
    return ResultRow(
        name=name,
        group=group,
        episodes=results["episodes"],
        errors=results["errors"],
        mean=results["return"]["mean"],
        interval=results["return"]["intervals"]["mean"],
        extent=over_how_many(results),
        success_rate=results.get("success_rate"),
        success_interval=results.get("success_interval"),
        success_rates=results.get("success_rates"),
    )


def _stage_row(stage: Stage, case: str, results: StageResults, group: int | None, folder: str) -> ResultRow:
    """A stage of the first release may have only its mean."""
    return ResultRow(
        name=", ".join(filter(None, [stage_name(stage), case])),
        group=group,
        episodes=results.get("episodes"),
        errors=results.get("errors"),
        mean=results["mean"],
        interval=results.get("interval"),
        extent=over_how_many(results),
        success_rate=results.get("success_rate"),
        success_interval=results.get("success_interval"),
        folder=folder,
        label=stage.get("label"),
        steps=stage["steps"],
    )


def group_table(
    groups: Collection[Group],
    listed: Sequence[Group],
    summary: Summary,
    names: Mapping[str, str],
) -> ResultTable | None:
    by_name = {each["name"]: each for each in summary["groups"]}
    count = sum(bool(group.name) for group in groups)
    rows = [_row(names[each.name], by_name[each.name], group=each.number) for each in listed if each.name in by_name]
    if not rows:
        return None
    has_cases, has_policies = (len({getattr(each, key) for each in groups}) > 1 for key in ("case", "policy_label"))
    part = f"The {len(rows) // 2} weakest and the {len(rows) // 2} strongest"
    if listed[0].individual is not None:
        title = "Individuals"
        column = "Individual"
        order = "the latest first"
        part = f"The latest {len(rows)}"
    elif has_policies:
        title, column = ("Policies by case", "Policy and case") if has_cases else ("Policies", "Policy")
        order = "the weakest first" if has_cases else "the strongest first"
    else:
        title, column, order = "Cases", "Case", "the weakest first"
    note = f"{part} of {count:,}. summary.json has all." if count > MOST_GROUPS else ""
    return {"title": title, "column": column, "order": order, "rows": rows, "note": note}


def policy_table(groups: Collection[Group], summary: Summary) -> ResultTable | None:
    """Each policy over all its cases, if they all played the same cases of one environment."""
    policies = summary.get("policies") or []
    cases = {each["case"] for each in summary["groups"]}
    if len(cases) < 2 or len(summary["groups"]) != len(policies) * len(cases) or len({each.env for each in groups}) > 1:
        return None
    played = sorted(
        (each for each in policies if each["episodes"] or each["errors"]), key=means_in_results, reverse=True
    )
    rows = [_row(each["name"], each) for each in played[:MOST_GROUPS]]
    return {"title": "Policies", "column": "Policy", "order": "over all cases", "rows": rows, "note": ""}


def stage_table(groups: Collection[Group], stages: Sequence[Stage], folder: str) -> ResultTable | None:
    """`groups` are those of the evaluations' run, and `folder` is the way to it from this page."""
    cases = {group.number: group.case for group in groups}
    numbers = {
        (stage["generation"], cases[number]): number for number, stage in stages_by_group(groups, stages).items()
    }
    parts = [(stage, *part) for stage in stages[::-1] for part in (stage.get("cases") or {"": stage}).items()]
    rows = [
        _stage_row(stage, case, results, numbers.get((stage["generation"], case)), folder)
        for stage, case, results in parts[:MOST_GROUPS]
    ]
    note = f"The latest {len(rows)} of {len(parts):,}. summary.json has all." if len(parts) > len(rows) else ""
    return (
        ResultTable(title="Evaluations", column="Stage", order="the latest first", rows=rows, note=note)
        if rows
        else None
    )


def weakest_case(groups: Collection[Group], table: ResultTable | None) -> ResultRow | None:
    """The weakest case's row. There is none if all cases score alike, or if their returns are of different tasks."""
    if not table or len({each.case for each in groups}) < 2 or any(each.individual is not None for each in groups):
        return None
    measure: Literal["success_rate", "mean"]
    measure = "success_rate" if any(row["success_rate"] is not None for row in table["rows"]) else "mean"
    rows = [row for row in table["rows"] if row[measure] is not None]
    if len({row[measure] for row in rows}) < 2 or (measure == "mean" and len({each.env for each in groups}) > 1):
        return None
    return min(rows, key=itemgetter(measure))
