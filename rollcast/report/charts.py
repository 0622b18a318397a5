"""Charts as inline SVG. Their colours come from the page's style sheet, so they follow its theme."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pygal
from markupsafe import Markup
from pygal.style import Style

from rollcast.data.entries import Band, Interval
from rollcast.data.records import Array

BINS, MOST_POINTS, COLOURS = 36, 120, 8
MOST_LABELS, LONGEST_LABEL = 8, 12
LOOK = {"width": 480, "height": 250, "margin": 6, "margin_right": 22, "spacing": 6, "min_scale": 3, "max_scale": 7}
BARE = {"show_legend": False, "css": [], "js": [], "no_prefix": True, "disable_xml_declaration": True}


def short(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if 1e12 > abs(value) >= size and (abs(value) >= 1e4 or value % 100 == 0):
            return f"{value / size:.4g}{letter}"
    return f"{value + 0.0:.4g}"


def _drawn(kind: Any, series: Sequence[Any], x: str, y: str, classes: Sequence[str] = (), **options: Any) -> Markup:
    """`classes` are for the style sheet, one for each series."""
    style = Style(label_font_size=11, major_label_font_size=11, title_font_size=11)
    formats = {"value_formatter": short, "x_value_formatter": short, "truncate_label": -1}
    chart = kind(style=style, x_title=x, y_title=y, **LOOK | BARE | formats | options)
    for values in series:
        chart.add("", values)

    def bare(root: Any) -> Any:
        for node in [node for node in root if node.tag != "g"]:  # its styles, scripts and date
            root.remove(node)
        for parent in root.iter():
            for node in [node for node in parent if node.tag in ("desc", "title")]:
                parent.remove(node)
        if classes:
            for node in root.iter("g"):
                if number := re.match(r"series serie-(\d+)", node.get("class", "")):
                    node.set("class", classes[int(number[1])])
        root.attrib.pop("id", None)
        root.attrib.update({"role": "img", "aria-label": f"{y} by {x}"})
        return root

    return Markup(chart.add_xml_filter(bare).render(is_unicode=True))


def bins(values: Array) -> tuple[list[int], list[float]]:
    """Counts and edges. Whole numbers get bins of equally many each, or the bars would show a pattern of their own."""
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-9 * abs(high):
        edges = np.array([low, high]) + np.array([-1, 1]) * max(0.5, 1e-3 * abs(high))
    elif (values == np.rint(values)).all() and max(-low, high) < 1e12:
        width = np.ceil((high - low + 1) / BINS)
        edges = np.arange(low - 0.5, high + width, width)
    else:
        edges = np.linspace(low, high, min(BINS, 4 + len(values) // 3) + 1)
    return np.histogram(values, edges)[0].tolist(), edges.tolist()


def histogram(counts: Sequence[float], edges: Sequence[float], x: str, y: str = "episodes") -> Markup:
    bars = [(float(count), float(low), float(high)) for count, low, high in zip(counts, edges, edges[1:], strict=False)]
    bars = [bar for bar in bars if bar[0]]
    room = 2 * (edges[-1] - edges[0]) * (len(counts) < 3)
    return _drawn(pygal.Histogram, [bars], x, y, xrange=(edges[0] - room, edges[-1] + room))


def lines(xs: Any, series: Sequence[Any], x: str, y: str, **options: Any) -> Markup:
    """The first series is the main one."""
    points = [list(zip(map(float, xs), map(float, ys), strict=True)) for ys in series]
    _widen_if_flat(min(map(np.min, series)), max(map(np.max, series)), options)
    return _drawn(pygal.XY, points, x, y, show_dots=len(xs) < 3, **options)


def band(places: Sequence[float], values: Sequence[float], intervals: Sequence[Interval]) -> Band:
    """One curve for `bands`. A value with no interval gets no width."""
    bounds = [interval or (value, value) for value, interval in zip(values, intervals, strict=True)]
    return {
        "steps": list(places),
        "mean": list(values),
        "low": [low for low, _ in bounds],
        "high": [high for _, high in bounds],
    }


def bands(curves: Mapping[int, Band], x: str, y: str, **options: object) -> Markup:
    """Lines with a band around each, by the number of their colour."""
    series, classes = [], []
    for kind, (colour, curve) in itertools.product(("band", "centre"), curves.items()):
        lines = curve["mean"], curve["low"], curve["high"]
        mean, low, high = (list(zip(curve["steps"], line, strict=True)) for line in lines)
        series.append([*high, *low[::-1]] if kind == "band" else mean)
        classes.append(f"{kind} colour-{colour % COLOURS}")
    values = [value for points in series for _, value in points]
    _widen_if_flat(min(values), max(values), options)
    return _drawn(pygal.XY, series, x, y, classes, show_dots=max(map(len, series)) <= 50, **options)


def short_labels(labels: Sequence[str], most: int) -> list[str]:
    """Where cutting their ends would make some alike, the start that all share goes first."""
    if len({label[: most - 1] for label in labels}) < len(set(labels)) and max(map(len, labels)) > most:
        shared = os.path.commonprefix(list(labels))  # noqa: RUF071 - they are no paths
        labels = [f"…{label.removeprefix(shared)}" if shared else label for label in labels]
    return [label if len(label) <= most else f"{label[: most - 1]}…" for label in labels]


def error_bars(points: Mapping[int, Band], labels: Sequence[str], x: str, y: str, **options: object) -> Markup:
    """Like `bands`, for categories, whose places among the labels are the "steps"."""
    series, classes = [], []
    for place, (colour, own) in enumerate(points.items()):
        xs = [step + 0.5 * (place + 0.5) / len(points) - 0.25 for step in own["steps"]]
        bars = [[(at, low), (at, high)] for at, low, high in zip(xs, own["low"], own["high"], strict=True)]
        series += [*bars, list(zip(xs, own["mean"], strict=True))]
        classes += [f"{kind} colour-{colour % COLOURS}" for kind in [*["bar"] * len(bars), "centre apart"]]
    values = [value for each in series for _, value in each]
    _widen_if_flat(min(values), max(values), options)
    shown = list(enumerate(short_labels(labels, LONGEST_LABEL)))[:: -(-len(labels) // MOST_LABELS)]
    ticks = [{"value": place, "label": label} for place, label in shown]
    return _drawn(pygal.XY, series, x, y, classes, x_labels=ticks, xrange=(-0.5, len(labels) - 0.5), **options)


def _widen_if_flat(low: float, high: float, options: dict[str, Any]) -> None:
    if high - low <= 1e-9 * abs(high):
        options.setdefault("range", (float(low - max(1, abs(low) / 10)), float(high + max(1, abs(high) / 10))))


def learning_curve(returns: Array, scale: float) -> Markup:
    """The mean and the 10th and 90th percentile of stretches of episodes. Each return stands for `scale` episodes."""
    parts = np.array_split(returns, min(MOST_POINTS, len(returns) if len(returns) < 40 else len(returns) // 10))
    places = np.cumsum([len(part) for part in parts]) * scale
    band = np.array([np.percentile(part, [10, 90]) for part in parts]).T if len(parts[-1]) > 1 else ()
    return lines(places, [[part.mean() for part in parts], *band], "episodes played", "return")


def reward_curves(rewards: Array) -> list[Markup]:
    """Each step's reward, and their sum so far. A long episode shows each stretch's extremes."""
    totals = np.cumsum(rewards, dtype=np.float64)
    steps = np.arange(len(rewards))
    if len(rewards) > 1000:
        parts = np.array_split(steps, 500)
        extremes = [part[pick(rewards[part])] for part in parts for pick in (np.argmin, np.argmax)]
        steps = np.unique([*extremes, steps[-1]])
    size: dict[str, Any] = {"height": 170, "xrange": (0, len(rewards))}
    return [
        lines([0, *steps + 1], [[0, *each[steps]]], "step", y, **size)
        for y, each in (("reward", rewards), ("return", totals))
    ]
