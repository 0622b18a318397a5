"""The parts of a run's page that judge its policies: the decision, the tables, and the charts of seeds and stages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from markupsafe import Markup

from rollcast.recording.agent_returns import agent_table
from rollcast.recording.headline import MEASURES, decision_sentence, headline, notes
from rollcast.recording.report import charts
from rollcast.recording.tables import tables

MOST_CHARTS, MOST_ROWS, MOST_COLUMNS = 24, 200, 30


class Chart(NamedTuple):
    """A chart with a legend."""

    title: str
    note: str
    svg: Markup
    legend: dict[int, str]  # by colour


def verdicts(summary: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """`names` has what the page calls each group."""
    benchmark, decision = summary.get("benchmark"), summary.get("decision")
    found = tables(benchmark) if benchmark else {}
    if agents := summary.get("agents"):
        found["Agents"] = agent_table(agents)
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


def _chart(title: str, note: str, curves: Mapping[str, Any], names: list[str], x: str, y: str, **options: Any) -> Chart:
    """A name has the same colour in every chart, while there are colours enough."""
    shown = list(curves)[: charts.COLOURS]
    legend = {(names if len(names) <= charts.COLOURS else shown).index(name): name for name in shown}
    if len(curves) > len(shown):
        note += f"; the first {len(shown)} of {len(curves):,}"
    return Chart(
        title, note, charts.bands({key: curves[name] for key, name in legend.items()}, x, y, **options), legend
    )


def _curves(curves: Sequence[Mapping[str, Any]]) -> list[Chart]:
    by_task, names = defaultdict[str, dict[str, Any]](dict), list(dict.fromkeys(each["algorithm"] for each in curves))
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


def _stages(stages: Sequence[Mapping[str, Any]]) -> list[Chart]:
    drawn = []
    for measure, keys in {"return": ("mean", "interval"), "success": ("success_rate", "success_interval")}.items():
        if own := sorted((each for each in stages if each.get(keys[0]) is not None), key=lambda each: each["steps"]):
            steps, values = ([each[key] for each in own] for key in ("steps", keys[0]))
            curve = charts.band(steps, values, [each.get(keys[1]) for each in own])
            svg = charts.bands({0: curve}, "training steps", MEASURES[measure][0])
            drawn.append(Chart("Evaluations", "on fixed, unseen episodes, with 95% intervals", svg, {}))
    return drawn


def _profile(benchmark: Mapping[str, Any]) -> list[Chart]:
    curves = {}
    for each in (each for each in benchmark["algorithms"] if each["profile"]):
        values, intervals = ([point[key] for point in each["profile"]] for key in ("value", "interval"))
        curves[each["name"]] = charts.band(benchmark["thresholds"], values, intervals)
    names, note = [each["name"] for each in benchmark["algorithms"]], "with 95% bootstrap intervals"
    axes = "normalised score", "share of scores above it"
    return [_chart("Performance profiles", note, curves, names, *axes, range=(0, 1))] if curves else []
