"""The failure plots, as image files in the run folder."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from rollcast.analysis.failures import MOST_PAIRS_SHOWN, MOST_SHOWN, Factor, Failures, count_by_bin
from rollcast.data.records import Array
from rollcast.recording.run_folder import PLOTS
from rollcast.report.charts import short_labels
from rollcast.stats.intervals import rate_interval

MOST_POINTS = 4000
RED, BLUE, GREY = "#d9480f", "#1971c2", "#ced4da"
STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


@contextlib.contextmanager
def _panels(drawn: dict[str, bytes], name: str, count: int, title: str) -> Iterator[list[Any]]:
    columns = min(3, count)
    rows = math.ceil(count / columns)
    # Matplotlib warns of glyphs that its font lacks, which users' names may hold.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(max(6, 4 * columns), 3 * rows + 0.4), layout="constrained")
        figure.suptitle(title)
        yield [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
        figure.savefig(file := io.BytesIO(), format="png", dpi=100)
        drawn[f"{PLOTS}/{name}"] = file.getvalue()


def draw_failures(failures: Failures) -> dict[str, bytes]:
    failed, drawn = failures.failed, dict[str, bytes]()
    factors = [each for place, each in enumerate(failures.factors) if place < MOST_SHOWN or each.name == "worker"]
    factors = [each for each in factors if len(each.labels) > 1] or factors  # a lone worker tells nothing
    title = "Failure rate by value, most telling first (95% intervals; grey: share of episodes)"
    with _panels(drawn, "failures-by-value.png", len(factors), title) as panels:
        for axes, factor in zip(panels, factors, strict=True):
            _histogram(axes, factor, failed)
    if pairs := failures.pairs()[:MOST_PAIRS_SHOWN]:
        shown = np.arange(len(failed)) % (len(failed) // MOST_POINTS + 1) == 0
        with _panels(drawn, "failures-by-pair.png", len(pairs), "Failures by pair of values") as panels:
            for axes, (x, y) in zip(panels, pairs, strict=True):
                assert x.numbers is not None and y.numbers is not None
                for rows, colour, marker, label in ((~failed, BLUE, ".", "succeeded"), (failed, RED, "x", "failed")):
                    axes.plot(
                        x.numbers[rows & shown],
                        y.numbers[rows & shown],
                        marker,
                        color=colour,
                        ms=3,
                        alpha=0.6,
                        label=label,
                    )
                axes.set(xlabel=x.name[-50:], ylabel=y.name[-40:])
                axes.locator_params(nbins=5)
            panels[0].legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return drawn


def _histogram(axes: Any, factor: Factor, failed: Array) -> None:
    episodes, failures = count_by_bin(factor.bins, failed, len(factor.labels))
    places = np.flatnonzero(episodes)
    rates = failures[places] / episodes[places]
    low, high = np.array([rate_interval(int(failures[place]), int(episodes[place])) for place in places]).T
    axes.bar(places, 100 * episodes[places] / episodes.sum(), 0.95, color=GREY)
    axes.bar(places, 100 * rates, 0.5, color=RED, yerr=100 * np.abs([rates - low, high - rates]), ecolor="#495057")
    axes.axhline(100 * failed.mean(), color="#495057", linestyle=":", linewidth=1)
    axes.set_xticks(range(len(factor.labels)), short_labels(factor.labels, 20), rotation=40, ha="right", size=7)
    axes.set(title=factor.name[-50:], ylabel="failed, %", ylim=(0, 102))
