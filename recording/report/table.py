"""The page's table of episodes: searched in the ledger when served, and a part of it when read from disk."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rollcast.core.errors import InputError
from rollcast.core.groups import Group
from rollcast.core.variation import shown_values
from rollcast.recording.ledger import Ledger
from rollcast.recording.varied import bin_numbers

ROWS_AT_ONCE, EMBEDDED, EMBEDDED_BYTES, LONGEST_TEXT = 25, 2000, 700_000, 160
OUTCOMES = {
    "error": "error IS NOT NULL",
    "succeeded": "success = 1",
    "failed": "success = 0",
    "terminated": "terminated",
    "truncated": "NOT terminated",
}
ORDERS = {name: f'"{name}"' for name in ("episode", "group", "seed", "return", "length", "worker")}
ORDERS["outcome"] = f"CASE {' '.join(f'WHEN {test} THEN {name!r}' for name, test in OUTCOMES.items())} END"


def shortened(text: str, most: int = LONGEST_TEXT) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _varied_cells(group: Group, index: int) -> dict[str, Any]:
    """With what the page needs in order to find the episodes of a heat map's cell by itself."""
    positions = {key: float(each[0]) for key, each in group.variation.positions(np.array([index])).items()}
    values = shortened(shown_values(group.variation.values_at(index)))
    return {"values": values, "positions": positions, "policy": group.policy_label}


def _cells(row: dict[str, Any], group: Group) -> dict[str, Any]:
    ending = "terminated" if row["terminated"] else "truncated"
    outcome = "error" if row["error"] else {True: "succeeded", False: "failed", None: ending}[row["success"]]
    values = (
        f"{name}={value:.5g}" if type(value) is float else f"{name}={value}" for name, value in row["info"].items()
    )
    return {
        **{name: row[name] for name in ("episode", "return", "length", "worker")},
        "seed": None if row["seed"] is None else str(row["seed"]),  # it may have more bits than JavaScript's numbers
        "group": shortened(row["group"]),
        **(_varied_cells(group, row["index"]) if group.varied else {}),
        "outcome": outcome,
        "ending": None if row["error"] else ending,
        "details": shortened(row["error"].splitlines()[-1] if row["error"] else ", ".join(values)),
    }


def search(ledger: Ledger, query: Mapping[str, str]) -> dict[str, Any]:
    """One page of rows, and how many match. `query` is as a browser sent it."""
    tests, values = ["1"], list[Any]()
    try:
        order, offset = ORDERS[query.get("sort", "episode")], min(max(0, int(query.get("offset", 0))), 2**62)
        tests += [OUTCOMES[query["outcome"]]] if query.get("outcome") else []
        for name, test in (("low", "return >= ?"), ("high", "return <= ?")):
            if query.get(name):
                tests.append(test)
                values.append(float(query[name]))
        if query.get("cell"):
            tests.append('"group" IN (SELECT value FROM json_each(?)) AND "index" IN (SELECT value FROM json_each(?))')
            values += map(json.dumps, _in_cell(ledger, json.loads(query["cell"])))
    except (KeyError, ValueError, TypeError, IndexError, OverflowError) as error:
        raise InputError(f"The table's query cannot be read: {error}.") from None
    if text := query.get("text", "").strip().lower():
        groups = [number for number, group in ledger.groups().items() if text in group.name.lower()]
        tests.append(
            '("group" IN (SELECT value FROM json_each(?)) OR ? IN (episode, seed) '
            "OR instr(lower(replace(replace(info, '\": ', '='), '\"', '')), ?) OR instr(lower(error), ?))"
        )
        number = int(text) if text.isdecimal() and len(text) < 19 else None
        values += [json.dumps(groups), number, json.dumps(text)[1:-1].replace('"', ""), text]
    where, way = " AND ".join(tests), "DESC" if query.get("descending") == "true" else "ASC"
    order = f"episode {way}" if order == ORDERS["episode"] else f"{order} {way} NULLS LAST, episode"
    rows = ledger.search(where, values, order, ROWS_AT_ONCE, offset)
    return {"rows": _all_cells(ledger, rows), "matches": ledger.count(where, values)}


def _in_cell(ledger: Ledger, cell: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """The groups and the indices of a heat map's cell."""
    groups = [group for group in ledger.groups().values() if group.policy_label == cell["policy"]]
    indices = np.arange(ledger.next_index())
    positions = groups[0].variation.positions(indices)
    inside = np.all([bin_numbers(positions[key], int(count)) == place for key, place, count in cell["bins"]], axis=0)
    return [group.number for group in groups], indices[inside].tolist()


def _all_cells(ledger: Ledger, rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [_cells(row, ledger.group_of(row)) for row in rows]


def embedded(ledger: Ledger, with_video: list[int]) -> list[dict[str, Any]]:
    """All rows, or else those with a video, the best, worst, failed and erring ones, and others at even steps."""
    if ledger.count() <= EMBEDDED:
        rows = list(ledger.rows())
    else:
        rows = list(ledger.chosen(with_video))
        for where, order in (("error IS NULL", "return DESC"), ("error IS NULL", "return"), ("success = 0", "episode")):
            rows += ledger.search(where, (), order, EMBEDDED // 8)
        rows += ledger.search(OUTCOMES["error"], (), "episode", EMBEDDED // 8)
        rows += ledger.chosen(np.linspace(0, ledger.next_number() - 1, EMBEDDED // 2, dtype=int).tolist())
    cells = _all_cells(ledger, {row["episode"]: row for row in rows}.values())
    texts = map(json.dumps, cells)
    sizes = np.cumsum([len(text) + 5 * sum(map(text.count, "<>&'")) for text in texts])  # the page escapes those
    return cells[: np.searchsorted(sizes, EMBEDDED_BYTES)]
