"""The part of a run's page that shows its results against the values of --vary."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollcast.recording.headline import MEASURES
from rollcast.recording.report import charts
from rollcast.recording.report.verdicts import Chart
from rollcast.recording.varied_words import varied_sentences

MOST_SENTENCES, MOST_VALUE_MAPS = 30, 12


def varied_section(varied: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if not varied:
        return None
    shown = varied["policies"][: charts.COLOURS]
    breaking = [each for each in varied["policies"] if any(region["is_clear"] for region in each["regions"])]
    return {
        "lead": next(varied_sentences({**varied, "policies": breaking or varied["policies"]}), ""),
        "sentences": list(varied_sentences(varied))[:MOST_SENTENCES],
        "charts": [_value_chart(shown, place, varied["measure"]) for place in range(len(shown[0]["curves"]))],
        "maps": list(_maps(shown, varied["measure"]))[:MOST_VALUE_MAPS],
        "hidden_policies": len(varied["policies"]) - len(shown),
    }


def _value_chart(policies: Sequence[Mapping[str, Any]], place: int, measure: str) -> Chart:
    curves, first = {}, policies[0]["curves"][place]
    for colour, policy in enumerate(policies):
        bins = {n: each for n, each in enumerate(policy["curves"][place]["bins"]) if each["episodes"]}
        middles = [(each["low"] + each["high"]) / 2 if "low" in each else n for n, each in bins.items()]
        curves[colour] = charts.band(middles, *([each[key] for each in bins.values()] for key in ("mean", "interval")))
    key, bins, words = first["key"], first["bins"], MEASURES[measure][0]
    options = {"range": (0, 1)} if measure == "success" else {}
    if "low" in bins[0]:
        svg = charts.bands(curves, key, words, xrange=(bins[0]["low"], bins[-1]["high"]), **options)
    else:
        svg = charts.error_bars(curves, [each["label"] for each in bins], key, words, **options)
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
                bins = [[across, x, len(columns)], [down, y, len(each["rows"])]]
                cell["query"] = json.dumps({"policy": name, "bins": bins})
        form = ".0%" if measure == "success" else ",.0f" if high - low > 20 else ".3g"
        yield each | {"policy": name, "rows": rows[::-1], "words": MEASURES[measure][0], "form": form}
