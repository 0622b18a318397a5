"""The page's table of episodes, and the search in it. scripts/search.js does the same in a page from disk."""

import json
import re
import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollcast.analysis.failures import bin_numbers
from rollcast.data.entries import Row, Stage
from rollcast.data.groups import Group
from rollcast.data.records import Array
from rollcast.data.variation import Variation, shown_value, shown_values
from rollcast.errors import InputError
from rollcast.recording.ledger import Ledger
from rollcast.report.groups import display_names

EMBEDDED, EMBEDDED_BYTES, LONGEST_TEXT = 2000, 700_000, 160
LONGEST_SEARCHED = 2000  # of an episode's recorded values, in a page from disk
ROWS_AT_ONCE = 25
VALUE = "value:"  # begins the column of a varied value
ORDERS = {name: f'"{name}"' for name in ("episode", "group", "seed", "return", "length", "worker")}
NUMBER_TESTS = {"low": "return >= ?", "high": "return <= ?", "group": '"group" = ?', "episode": "episode = ?"}
IN_LIST = "IN (SELECT value FROM json_each(?))"
RECORDED_TEXT = """lower(replace(replace(ifnull(info, ''), '": ', '='), '"', ''))"""  # as NAME=VALUE
ERROR_TEXT = "lower(ifnull(error, ''))"


def _outcome_tests(rated: Collection[int]) -> dict[str, str]:
    """`rated` are the groups that have a success rate. In those, an episode with no signal has failed."""
    is_rated = f'"group" IN ({", ".join(f"{number:d}" for number in rated)})'
    return {
        "error": "error IS NOT NULL",
        "succeeded": "success = 1",
        "failed": f"(success = 0 OR (success IS NULL AND error IS NULL AND {is_rated}))",
        "terminated": "terminated",
        "truncated": "NOT terminated",
    }


def shortened(text: str, most: int = LONGEST_TEXT) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _varied_cells(group: Group, index: int) -> dict[str, object]:
    """With what the page needs in order to find episodes by itself: by a heat map's cell, or by a listed value."""
    variation = group.variation
    positions = {key: float(each[0]) for key, each in variation.positions(np.array([index])).items()}
    values = variation.values_at(index)
    listed = shown_values({key: values[key] for key in variation.lists})
    columns = {VALUE + key: shortened(shown_value(value)) for key, value in values.items()}
    return {"values": shortened(shown_values(values)), "positions": positions, "listed": shortened(listed), **columns}


def _cells(row: Row, group: Group, name: str, is_rated: bool) -> dict[str, object]:
    ending = "terminated" if row["terminated"] else "truncated"
    outcomes = {True: "succeeded", False: "failed", None: "failed" if is_rated else ending}
    details = row["error"].splitlines()[-1] if row["error"] else shown_values(row["info"])
    return {
        **{key: row[key] for key in ("episode", "return", "length", "worker")},
        "seed": None if row["seed"] is None else str(row["seed"]),  # it may have more bits than JavaScript's numbers
        "group": shortened(name),
        "group_number": group.number,
        **({"case": shortened(group.case), "policy": group.policy_label} if group.policy_label else {}),
        **(_varied_cells(group, row["index"]) if group.varied else {}),
        "outcome": "error" if row["error"] else outcomes[row["success"]],
        "ending": None if row["error"] else ending,
        "details": shortened(details),
        **({"all_details": details[:LONGEST_SEARCHED]} if len(details) > LONGEST_TEXT else {}),
    }


def table_rows(
    ledger: Ledger, rows: Iterable[Row], names: Mapping[str, str], rated: Collection[int]
) -> list[dict[str, object]]:
    with_groups = ((row, ledger.group_of(row)) for row in rows)
    return [_cells(row, group, names.get(group.name, group.name), group.number in rated) for row, group in with_groups]


def embedded(
    ledger: Ledger, with_video: list[int], names: Mapping[str, str], rated: Collection[int]
) -> list[dict[str, object]]:
    """All rows, or else those with a video, the best, worst, failed and erring ones, and others at even steps."""
    if ledger.count() <= EMBEDDED:
        rows = list(ledger.rows())
    else:
        rows = list(ledger.chosen(with_video))
        failed = _outcome_tests(rated)["failed"]
        for where, order in (("error IS NULL", "return DESC"), ("error IS NULL", "return"), (failed, "episode")):
            rows += ledger.search(where, (), order, EMBEDDED // 8)
        rows += ledger.search("error IS NOT NULL", (), "episode", EMBEDDED // 8)
        rows += ledger.chosen(np.linspace(0, ledger.next_number() - 1, EMBEDDED // 2, dtype=int).tolist())
    cells = table_rows(ledger, {row["episode"]: row for row in rows}.values(), names, rated)
    texts = map(json.dumps, cells)
    sizes = np.cumsum([len(text) + 5 * sum(map(text.count, "<>&'")) for text in texts])  # the page escapes those
    return cells[: np.searchsorted(sizes, EMBEDDED_BYTES)]


def search(
    ledger: Ledger, query: Mapping[str, str], stages: Sequence[Stage], rated: Collection[int]
) -> dict[str, object]:
    """Gives one page of rows, and how many match. `query` is as a browser sent it."""
    groups = ledger.groups().values()
    names = display_names(groups, stages)
    outcome_tests = _outcome_tests(rated)
    tests, values = ["1"], list[object]()
    try:
        order = _order(ledger, groups, query.get("sort", "episode"), outcome_tests)
        offset = min(max(0, int(query.get("offset", 0))), 2**62)
        if query.get("outcome"):
            tests.append(outcome_tests[query["outcome"]])
        for name, test in NUMBER_TESTS.items():
            if query.get(name):
                tests.append(test)
                values.append(float(query[name]))
        if query.get("cell"):
            tests.append(f'"group" {IN_LIST} AND "index" {IN_LIST}')
            values += map(json.dumps, _in_cell(ledger, groups, json.loads(query["cell"])))
    except (KeyError, ValueError, TypeError, IndexError, OverflowError) as error:
        raise InputError(f"The table's query cannot be read: {error}.") from None
    way = "DESC" if query.get("descending") == "true" else "ASC"
    order = f"episode {way}" if order == ORDERS["episode"] else f"{order} {way} NULLS LAST, episode"
    if text := query.get("text", "").strip().lower():
        test, own_values = _text_test(ledger, groups, text, names)
        if re.fullmatch("[0-9]{1,18}", text):
            test = f"episode = {int(text)} OR {test}"
            order = f"episode = {int(text)} DESC, {order}"
        tests.append(f"({test})")
        values += own_values
    where = " AND ".join(tests)
    rows = ledger.search(where, values, order, ROWS_AT_ONCE, offset)
    return {"rows": table_rows(ledger, rows, names, rated), "matches": ledger.count(where, values)}


def _pattern_for(text: str) -> str:
    """Finds the text anywhere, but a number in it only as a whole number."""
    before = r"(?<![0-9.])" if text[0] in string.digits else ""
    after = r"(?!\.?[0-9])" if text[-1] in string.digits and not re.search(r"\.[0-9]+$", text) else ""
    return before + re.escape(text) + after


def _text_test(
    ledger: Ledger, groups: Collection[Group], text: str, names: Mapping[str, str]
) -> tuple[str, list[object]]:
    """The whole name of a case or a policy finds that alone. Other text is also sought in values and errors."""
    pattern = _pattern_for(text)
    ledger.define("regexp", lambda pattern, text: bool(re.search(pattern, text)))
    known_as = {
        each.number: (names[each.name].lower(), each.case.lower(), each.policy_label.lower()) for each in groups
    }
    if exact := [number for number, own in known_as.items() if text in own]:
        return f'"group" {IN_LIST}', [json.dumps(exact)]
    tests = [f'"group" {IN_LIST}', f'"index" {IN_LIST}']
    values: list[object] = [
        json.dumps([number for number, own in known_as.items() if re.search(pattern, own[0])]),
        json.dumps(_with_listed_value(ledger, groups, pattern)),
    ]
    if re.fullmatch("[0-9]{1,19}", text):
        tests.append("seed = ?")
        values.append(text)
    if re.search(r"\.[0-9]", text):  # it may be a value as the table rounds it. This is slow, so it is not the rule
        ledger.define("shown", lambda info: shown_values(json.loads(info)).lower() if info else "")
        tests.append("shown(info) REGEXP ?")
        values.append(pattern)
    as_stored = json.dumps(text)[1:-1].replace('"', "")
    columns = {RECORDED_TEXT: as_stored}
    if not text.isdecimal():  # a traceback is full of line numbers
        columns[ERROR_TEXT] = text
    for column, sought in columns.items():
        tests.append(f"(instr({column}, ?) AND {column} REGEXP ?)")  # the first is many times faster
        values += [sought, _pattern_for(sought or text)]
    return " OR ".join(tests), values


def _with_listed_value(ledger: Ledger, groups: Iterable[Group], pattern: str) -> list[int]:
    """The indices at which a list of --vary has a value that the pattern finds."""
    variation = next((group.variation for group in groups), Variation({}))
    found = set[int]()
    for key, values in variation.lists.items():
        texts = (shown_values({key: value}).lower() for value in values)
        if places := [place for place, text in enumerate(texts) if re.search(pattern, text)]:
            positions = variation.positions(np.arange(ledger.next_index()))[key]
            found.update(np.flatnonzero(np.isin(bin_numbers(positions, len(values)), places)).tolist())
    return list(found)


def _in_cell(ledger: Ledger, all_groups: Iterable[Group], cell: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """The groups and the indices of a heat map's cell, or of a region."""
    groups = [group for group in all_groups if group.policy_label == cell["policy"]]
    indices = np.arange(ledger.next_index())
    positions = groups[0].variation.positions(indices)

    def is_in(box: Mapping[str, list[list[float]]]) -> Array:
        inside = np.ones(len(indices), bool)
        for key, stretches in box.items():
            inside &= np.any([(low <= positions[key]) & (positions[key] < high) for low, high in stretches], axis=0)
        return inside

    chosen = is_in(cell["inside"]) & ~np.any([np.zeros(len(indices), bool), *map(is_in, cell["outside"])], axis=0)
    return [group.number for group in groups], indices[chosen].tolist()


def _order(ledger: Ledger, groups: Iterable[Group], column: str, outcome_tests: Mapping[str, str]) -> str:
    if column == "outcome":
        return f"CASE {' '.join(f'WHEN {test} THEN {name!r}' for name, test in outcome_tests.items())} END"
    if not column.startswith(VALUE):
        return ORDERS[column]
    variation = next((group.variation for group in groups), Variation({}))
    positions = variation.positions(np.arange(ledger.next_index()))[column.removeprefix(VALUE)].tolist()
    ledger.define("position", lambda index: positions[index] if index < len(positions) else None)
    return 'position("index")'
