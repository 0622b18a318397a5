"""The part of a run's page that shows which recorded values go with failure."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollcast.recording import run_folder as files
from rollcast.recording.summary import plots

CLEAR_EVIDENCE = 6  # in standard deviations of the chi-squared statistic
MOST_MAPS = 2


def failures_section(folder: Path) -> dict[str, Any] | None:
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
