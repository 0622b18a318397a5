"""The parts of a run's page that have charts: decisions, benchmarks, varied values and failures."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from rollcast.analysis.results import Summary
from rollcast.analysis.summary import agent_table, plots
from rollcast.data.entries import Band, Benchmark, Curve, Stage, Varied, VariedPolicy
from rollcast.data.variation import Variation
from rollcast.recording import run_folder as files
from rollcast.recording.evaluations import results_by_curve
from rollcast.report import charts
from rollcast.report.headline import MEASURES, decision_sentence, headline, notes
from rollcast.report.sentences import conditions, varied_sentences
from rollcast.report.tables import tables
from rollcast.report.terminal import milestone_table

MOST_CHARTS, MOST_ROWS, MOST_COLUMNS = 24, 200, 30
MOST_SENTENCES, MOST_VALUE_MAPS = 30, 12
CLEAR_EVIDENCE = 6  # in standard deviations of the chi-squared statistic
MOST_MAPS = 2


class Chart(NamedTuple):
    """A chart with a legend."""

    title: str
    note: str
    svg: Markup
    legend: dict[int, str]  # by colour


def verdicts(summary: Summary, names: Mapping[str, str]) -> dict[str, object]:
    """`names` has what the page calls each group."""
    benchmark, decision = summary.get("benchmark"), summary.get("decision")
    found = tables(benchmark) if benchmark else {}
    if agents := summary.get("agents"):
        found["Agents"] = agent_table(agents)
    if summary.get("milestones") and summary.get("policies"):
        found["Milestones"] = milestone_table(summary)
    return {
        "headline": [each._replace(note=names.get(each.note, each.note)) for each in headline(summary)],
        "decision": decision and decision_sentence(decision),
        "notes": notes(summary),
        "tables": {caption: [row[:MOST_COLUMNS] for row in rows[:MOST_ROWS]] for caption, rows in found.items()},
        "has_several_seeds": bool(benchmark and len(summary["policies"]) > len(benchmark["algorithms"])),
        "is_cut": any(len(rows) > MOST_ROWS or len(rows[0]) > MOST_COLUMNS for rows in found.values()),
        "profile": _profile(benchmark) if benchmark else [],
        "curves": _curves(summary.get("curves") or []) + _stages(summary.get("evaluations") or []),
    }


def _chart(
    title: str, note: str, curves: Mapping[str, Band], names: list[str], x: str, y: str, **options: object
) -> Chart:
    """A name has the same colour in every chart, while there are colours enough."""
    shown = list(curves)[: charts.COLOURS]
    legend = {(names if len(names) <= charts.COLOURS else shown).index(name): name for name in shown}
    if len(curves) > len(shown):
        note += f"; the first {len(shown)} of {len(curves):,}"
    return Chart(
        title, note, charts.bands({key: curves[name] for key, name in legend.items()}, x, y, **options), legend
    )


def _curves(curves: Sequence[Curve]) -> list[Chart]:
    by_task = defaultdict[str, dict[str, Curve]](dict)
    names = list(dict.fromkeys(each["algorithm"] for each in curves))
    for curve in curves:
        by_task[curve["task"]][curve["algorithm"]] = curve
    drawn = []
    for task, own in list(by_task.items())[:MOST_CHARTS]:
        bands = {
            "lowest to highest seed" if each["seeds"] > 1 else "one seed's 95% interval": 0 for each in own.values()
        }
        measure = next(iter(own.values()))["measure"]
        options = {"range": (0, 1)} if measure == "success" else {}
        note = f"mean, and {' or '.join(bands)}"
        drawn.append(_chart(task, note, own, names, "training steps", MEASURES[measure][0], **options))
    return drawn


def _stages(stages: Sequence[Stage]) -> list[Chart]:
    drawn, points = [], defaultdict[str, list[dict[str, Any]]](list)
    for stage in sorted(stages, key=lambda each: each["steps"]):
        for case, results in results_by_curve(stage).items():
            points[case or "all"].append(
                {"interval": None, "success_interval": None, **results, "steps": stage["steps"]}
            )
    for measure, keys in {"return": ("mean", "interval"), "success": ("success_rate", "success_interval")}.items():
        curves = {}
        for name, all_points in points.items():
            if own := [each for each in all_points if each.get(keys[0]) is not None]:
                curves[name] = charts.band(*([each[key] for each in own] for key in ("steps", *keys)))
        if curves:
            note = "on fixed, unseen episodes, with 95% intervals"
            axes = ("training steps", MEASURES[measure][0])
            chart = _chart("Evaluations", note, curves, list(points), *axes)
            drawn.append(chart if len(points) > 1 or "all" not in points else chart._replace(legend={}))
    return drawn


def _profile(benchmark: Benchmark) -> list[Chart]:
    curves = {}
    for each in benchmark["algorithms"]:
        if points := each["profile"]:
            values = [point["value"] for point in points]
            intervals = [point["interval"] for point in points]
            curves[each["name"]] = charts.band(benchmark["thresholds"], values, intervals)
    names = [each["name"] for each in benchmark["algorithms"]]
    note = "with 95% bootstrap intervals"
    axes = "normalised score", "share of scores above it"
    return [_chart("Performance profiles", note, curves, names, *axes, range=(0, 1))] if curves else []


def varied_section(varied: Varied | None, variation: Variation) -> dict[str, object] | None:
    if not varied:
        return None
    shown = varied["policies"][: charts.COLOURS]
    breaking = [each for each in varied["policies"] if any(region["is_clear"] for region in each["regions"])]
    return {
        "lead": next(varied_sentences({**varied, "policies": breaking or varied["policies"]}), ""),
        "sentences": list(varied_sentences(varied))[:MOST_SENTENCES],
        "charts": [_value_chart(shown, place, varied["measure"]) for place in range(len(shown[0]["curves"]))],
        "maps": list(_maps(shown, varied["measure"]))[:MOST_VALUE_MAPS],
        "regions": [region for policy in shown for region in _regions(policy, variation)],
        "hidden_policies": len(varied["policies"]) - len(shown),
    }


def _regions(policy: VariedPolicy, variation: Variation) -> Iterator[dict[str, str]]:
    """Each leaves out the episodes of those before it, as its sentence does."""
    boxes = [
        {key: variation.stretches(key, bound) for key, bound in each["where"].items()} for each in policy["regions"]
    ]
    for place, region in enumerate(policy["regions"]):
        where = conditions(region) or "all other values"
        query = {"policy": policy["name"], "inside": boxes[place], "outside": boxes[:place]}
        yield {"where": f"{policy['name']}: {where}" if policy["name"] else where, "query": json.dumps(query)}


def _value_chart(policies: Sequence[VariedPolicy], place: int, measure: str) -> Chart:
    curves, first = {}, policies[0]["curves"][place]
    for colour, policy in enumerate(policies):
        bins = {n: each for n, each in enumerate(policy["curves"][place]["bins"]) if each["episodes"]}
        middles = [(each["low"] + each["high"]) / 2 if "low" in each else n for n, each in bins.items()]
        means = [each["mean"] or 0 for each in bins.values()]
        curves[colour] = charts.band(middles, means, [each["interval"] for each in bins.values()])
    key, all_bins, words = first["key"], first["bins"], MEASURES[measure][0]
    options = {"range": (0, 1)} if measure == "success" else {}
    if "low" in all_bins[0]:
        svg = charts.bands(curves, key, words, xrange=(all_bins[0]["low"], all_bins[-1]["high"]), **options)
    else:
        svg = charts.error_bars(curves, [each["label"] for each in all_bins], key, words, **options)
    legend = {colour: policy["name"] for colour, policy in enumerate(policies) if policy["name"]}
    return Chart(key, "with 95% intervals", svg, legend)


def _maps(policies: Sequence[Mapping[str, Any]], measure: str) -> Iterator[dict[str, Any]]:
    """All have the same scale of colours. The highest row comes first, as in a plot."""
    maps = [(policy["name"], each) for policy in policies for each in policy["maps"]]
    means = [cell["mean"] for _, each in maps for row in each["cells"] for cell in row if cell["episodes"]]
    low, high = (0, 1) if measure == "success" or not means else (min(means), max(means))
    for name, each in maps:
        (across, down), columns, rows = each["keys"], each["columns"], []
        for y, (label, cells) in enumerate(zip(each["rows"], each["cells"], strict=True)):
            rows.append((label, [dict(cell) for cell in cells]))
            for x, cell in enumerate(rows[-1][1]):
                cell["share"] = ((cell["mean"] or 0) - low) / (high - low or 1)
                where = f"{across} {columns[x]}, {down} {label}"
                cell["where"] = f"{name}: {where}" if name else where
                bins = ((across, x, len(columns)), (down, y, len(each["rows"])))
                box = {key: [[place / count, (place + 1) / count]] for key, place, count in bins}
                cell["query"] = json.dumps({"policy": name, "inside": box, "outside": []})
        form = ".0%" if measure == "success" else ",.0f" if high - low > 20 else ".3g"
        yield each | {"policy": name, "rows": rows[::-1], "words": MEASURES[measure][0], "form": form}


def failures_section(folder: Path) -> dict[str, object] | None:
    """A folder of the first release has the plots only as images."""
    path, images = folder.resolve() / files.FAILURE_RATES, plots(folder)
    rates = files.read_json(path) if path.resolve() == path else {}
    if not rates:
        return {"images": images, "has_rates": False} if images else None
    values = [each for each in rates["values"] if each["name"] != "group"]  # the groups have a table
    if not (values and 0 < rates["failed"] < rates["episodes"]):
        return None
    linked = [each for each in values if each["evidence"] >= CLEAR_EVIDENCE]
    return {
        "images": images,
        "has_rates": True,
        "linked": linked,
        "unlinked": values[len(linked) :],
        "maps": [_heat_map(each) for each in rates["pairs"] if each["evidence"] >= CLEAR_EVIDENCE][:MOST_MAPS],
    }


def _heat_map(pair: Mapping[str, Any]) -> dict[str, Any]:
    """The highest row comes first, as in a plot."""
    cells = (cell | {"where": cell["label"], "share": 1 - cell.get("mean", 0)} for cell in pair["bins"])
    rows = [(label, list(itertools.islice(cells, len(pair["columns"])))) for label in pair["rows"]]
    return {**pair, "rows": rows[::-1], "words": "failure rate", "form": ".0%"}
