"""Scenarios, from a CSV, JSON Lines or YAML file, or from a list of dicts."""

import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rollcast.core.errors import InputError
from rollcast.core.seeding import SEED_COUNT
from rollcast.core.templates import INDEX, fill
from rollcast.envs.spreadsheet import cell_value, decode, read_table

MOST_CASES, MOST_BYTES, MOST_VALUES = 10_000, 10 * 2**20, 100_000
SPELLINGS = {
    "name": ("name", "case"),
    "env": ("env", "environment", "env_id"),
    "env_args": ("env_args", "env_arg", "env_kwargs", "args", "arg"),
    "options": ("options", "option", "reset_options"),
    "seed": ("seed",),
    "max_steps": ("max_steps", "step_limit", "max_episode_steps"),
    "episodes": ("episodes",),
}
COLUMNS = {spelling.replace("_", ""): name for name, spellings in SPELLINGS.items() for spelling in spellings}
YAML_SCALARS = {
    "null": "~|null|",
    "bool": "(?i:true|false)",
    "int": r"[-+]?(0|[1-9]\d*)",
    "float": r"[-+]?(\d*\.\d+|\d+\.|\d+(?=[eE]))([eE][-+]?\d+)?|[-+]?\.inf",
    "merge": "<<",
}
LOWEST = {"seed": 0, "max_steps": 1, "episodes": 1}


@dataclass(frozen=True)
class Case:
    """One scenario of a run."""

    name: str = ""
    env: Any = None
    env_args: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] | None = None
    seed: int | None = None
    max_steps: int | None = None
    episodes: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)


def _column(heading: str) -> tuple[str | None, str]:
    """The known column that a heading means, and the key after its dot: `options.low`."""
    head, _, key = heading.strip().partition(".")
    column = COLUMNS.get(re.sub(r"[\s_-]", "", head.lower()))
    # A key keeps its capitals, unless the whole heading was put in another case.
    key = re.sub(r"\s+", "_", key.strip())
    return column, key.lower() if not head.islower() and (key.isupper() or key.istitle()) else key


def read_cases(source: Any) -> list[Case]:
    is_file = isinstance(source, str | os.PathLike)
    label, cases = os.fspath(source) if is_file else "cases", dict[str, Case]()
    try:
        for where, entry in _file_entries(Path(source).expanduser()) if is_file else _list_entries(source):
            try:
                case = _case(entry, f"case-{len(cases) + 1}")
                if cases.setdefault(case.name, case) is not case:
                    raise InputError(f"the name {case.name!r} is used twice. Give each case its own")
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            if len(cases) > MOST_CASES:
                raise InputError(f"there are more than {MOST_CASES:,} cases. Use {{index}} for what varies in one")
        if not cases:
            raise InputError("there is no case. Add one")
    except InputError as error:
        raise InputError(f"{label}: {error}.") from None
    return list(cases.values())


def _list_entries(entries: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(entries, Mapping):
        entries = entries.get("cases")
    if not isinstance(entries, list | tuple):
        raise InputError("expected a list of cases, each a mapping such as {name: easy, episodes: 10}")
    return ((f"case {number}", entry) for number, entry in enumerate(entries, 1))


def _file_entries(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"it is larger than {MOST_BYTES >> 20} MB. Name large data by its path instead")
        text = decode(path.read_bytes())
    except OSError as error:
        raise InputError(f"{error.strerror}. Check the path") from None
    kind = path.suffix.lower()
    if kind in (".yaml", ".yml"):
        return _yaml_entries(text)
    if kind in (".jsonl", ".ndjson", ".json"):
        return _json_entries(text)
    if kind in (".csv", ".tsv", ".txt"):
        return _table_entries(text)
    raise InputError("expected a .csv, .jsonl or .yaml file. Save it as one of those")


def _json_entries(text: str) -> Iterator[tuple[str, Any]]:
    position, decoder = 0, json.JSONDecoder()
    while found := re.compile(r"\S").search(text, position):
        try:
            entry, position = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno}: not valid JSON ({error.msg})") from None
        line = text.count("\n", 0, position) + 1
        yield from _list_entries(entry) if isinstance(entry, list) else [(f"line {line}", entry)]


def _yaml_entries(text: str) -> Iterator[tuple[str, Any]]:
    class Loader(yaml.SafeLoader):
        pass

    # As in YAML 1.2: 1e-3 is a number, while `no`, 010 and dates are text.
    Loader.yaml_implicit_resolvers = {}
    for kind, pattern in YAML_SCALARS.items():
        Loader.add_implicit_resolver(f"tag:yaml.org,2002:{kind}", re.compile(f"(?:{pattern})$"), None)
    try:
        # Unquoted, {index} would be a mapping.
        entries = yaml.load(
            re.sub(rf"(?m)(?:(?<=: )|(?<=- ))({INDEX.pattern})(?=\s*(?:$|[,}}#]))", r'"\1"', text), Loader
        )
    except yaml.YAMLError as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise InputError(f"line {line}: not valid YAML ({getattr(error, 'problem', error)})") from None
    pending, seen = [entries], 0
    while pending:  # aliases can make a small file endless
        value, seen = pending.pop(), seen + 1
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if seen + len(pending) > MOST_VALUES * 10:
            raise InputError("it holds too many values. Name large data by its path instead")
    return _list_entries(entries)


def _table_entries(text: str) -> Iterator[tuple[str, Any]]:
    delimiter, rows = read_table(text, lambda heading: _column(heading)[0] is not None)
    if len(rows) > 1 and any(cell.lower() in ("total", "sum") for cell in list(rows[-1][1].values())[:1]):
        raise InputError(f"line {rows[-1][0]}: this looks like a row of totals. Remove it, or rename the case")
    for line, cells in rows:
        try:
            entry = {
                heading if _column(heading)[0] else heading.lower(): (
                    cell if _column(heading)[0] in ("name", "env") else cell_value(cell, delimiter)
                )
                for heading, cell in cells.items()
            }
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
        yield f"line {line}", entry


def _case(entry: Any, default_name: str) -> Case:
    if not isinstance(entry, Mapping):
        raise InputError(f"expected a mapping such as {{name: easy, episodes: 10}}, not {entry!r:.60}")
    known: dict[str, Any] = {"fields": {}}
    for heading, value in entry.items():
        column, key = _column(str(heading))
        if column in ("env_args", "options") and value is not None:
            if not (key or isinstance(value, Mapping)):
                raise InputError(f'{heading} must be a mapping such as {{"key": 1}}, not {value!r:.60}')
            known[column] = known.get(column, {}) | ({key: value} if key else dict(value))
        elif column is None or key:
            if near := difflib.get_close_matches(str(heading).lower(), SPELLINGS, n=1, cutoff=0.85):
                raise InputError(
                    f"{heading!r} is no column. Did you mean {near[0]}? A free field needs a name less like it"
                )
            known["fields"][str(heading)] = value
        elif value is not None:
            known[column] = _whole(column, value) if column in LOWEST else value
    known["name"] = str(known.get("name", "")).strip() or default_name
    return Case(**known)


def _whole(column: str, value: Any) -> int:
    if column == "seed" and isinstance(value, str) and INDEX.fullmatch(value):
        value = fill(value, 0)  # a case's seeds count up in any case
    if isinstance(value, str) and re.fullmatch(r"\d{1,10}", value.strip()):
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "real") or not LOWEST[column] <= value < SEED_COUNT or value % 1:
        raise InputError(f"{column} must be a whole number from {LOWEST[column]} to {SEED_COUNT - 1:,}, not {value!r}")
    return int(value)
