"""The rows of the page's table of episodes, and which of them a page on disk holds."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rollcast.core.groups import Group
from rollcast.core.variation import shown_values
from rollcast.recording.ledger import Ledger

EMBEDDED, EMBEDDED_BYTES, LONGEST_TEXT = 2000, 700_000, 160


def shortened(text: str, most: int = LONGEST_TEXT) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _varied_cells(group: Group, index: int) -> dict[str, Any]:
    """With what the page needs in order to find episodes by itself: by a heat map's cell, or by a listed value."""
    variation = group.variation
    positions = {key: float(each[0]) for key, each in variation.positions(np.array([index])).items()}
    values = variation.values_at(index)
    listed = shown_values({key: values[key] for key in variation.lists})
    return {"values": shortened(shown_values(values)), "positions": positions, "listed": shortened(listed)}


def _cells(row: dict[str, Any], group: Group, name: str) -> dict[str, Any]:
    ending = "terminated" if row["terminated"] else "truncated"
    outcome = "error" if row["error"] else {True: "succeeded", False: "failed", None: ending}[row["success"]]
    return {
        **{key: row[key] for key in ("episode", "return", "length", "worker")},
        "seed": None if row["seed"] is None else str(row["seed"]),  # it may have more bits than JavaScript's numbers
        "group": shortened(name),
        "group_number": group.number,
        **({"case": shortened(group.case), "policy": group.policy_label} if group.policy_label else {}),
        **(_varied_cells(group, row["index"]) if group.varied else {}),
        "outcome": outcome,
        "ending": None if row["error"] else ending,
        "details": shortened(row["error"].splitlines()[-1] if row["error"] else shown_values(row["info"])),
    }


def table_rows(ledger: Ledger, rows: Iterable[dict[str, Any]], names: Mapping[str, str]) -> list[dict[str, Any]]:
    return [_cells(row, ledger.group_of(row), names.get(row["group"], row["group"])) for row in rows]


def embedded(ledger: Ledger, with_video: list[int], names: Mapping[str, str]) -> list[dict[str, Any]]:
    """All rows, or else those with a video, the best, worst, failed and erring ones, and others at even steps."""
    if ledger.count() <= EMBEDDED:
        rows = list(ledger.rows())
    else:
        rows = list(ledger.chosen(with_video))
        for where, order in (("error IS NULL", "return DESC"), ("error IS NULL", "return"), ("success = 0", "episode")):
            rows += ledger.search(where, (), order, EMBEDDED // 8)
        rows += ledger.search("error IS NOT NULL", (), "episode", EMBEDDED // 8)
        rows += ledger.chosen(np.linspace(0, ledger.next_number() - 1, EMBEDDED // 2, dtype=int).tolist())
    cells = table_rows(ledger, {row["episode"]: row for row in rows}.values(), names)
    texts = map(json.dumps, cells)
    sizes = np.cumsum([len(text) + 5 * sum(map(text.count, "<>&'")) for text in texts])  # the page escapes those
    return cells[: np.searchsorted(sizes, EMBEDDED_BYTES)]
