"""Scenarios, from a CSV, JSON Lines or YAML file, or from a list of dicts."""

import difflib
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcast.data.groups import FIRST_RULES, INDEX, RULES, SEED_COUNT, Case, fill, uses_index
from rollcast.errors import InputError, first_few, suggest
from rollcast.plan.case_files import (
    SPELLINGS,
    TABLE_SUFFIXES,
    TOO_DEEP,
    column_of,
    file_entries,
    list_entries,
    seems_to_hold_cases,
)

MOST_CASES = 10_000
UNIT_WORDS = (
    "[kcm]?m|[km]?g|m?s|secs?|N|Nm|Hz|rad|deg|Pa|[KJWV]|lbs?|ft|mph|rpm|int|float|"
    "(kilo|centi|milli)?(met(re|er)|gram|second|minute|degree|radian|newton|step|unit|number|percent)s?"
)
UNIT = rf"(?i:(?!n/a$)([(\[].*[)\]]|\w{{0,4}}[/%°^²³·*][^.]{{0,6}}|{UNIT_WORDS}))"
NO_NAME = r"(?i:[(\[].*[)\]]|-+|units?)"
ORDINARY_WORDS = ("speed", "motions")  # they are close to a column's name, but no misspellings of it
LOWEST = {"seed": 0, "max_steps": 1, "episodes": 1}


class Tasks(list[dict[str, Any]]):
    """The cases that several ENV arguments stand for. A policy whose path names one of them plays only that."""


def as_tasks(envs: Sequence[object], options: Mapping[str, object]) -> tuple[object, Mapping[str, Any]]:
    """The first of a list of environments, and the options with a case for each if there are several."""
    if len(envs) == 1:
        return envs[0], options
    texts = [env for env in envs if isinstance(env, str)]
    if not envs or len(texts) < len(envs):
        raise InputError("Several environments are a list of ids, or of names such as file.py:Name. Or give cases.")
    if files := [env for env in texts if os.path.exists(env) and not re.search(r"-v\d+$", env)]:
        raise InputError(
            f"{files[0]} is a path, not an environment. If the shell expanded a pattern for --policy, put it in quotes."
        )
    if options.get("cases") is not None:
        raise InputError(
            "Give several ENV or --cases, not both. A cases file can name each case's environment in a column env."
        )
    if len(set(texts)) < len(texts):
        raise InputError("An ENV is given twice. Give each once.")
    names = list(map(short_env_name, texts))
    tasks = (
        {"name": name if names.count(name) == 1 else env, "env": env} for name, env in zip(names, texts, strict=True)
    )
    return envs[0], {**options, "cases": Tasks(tasks)}


def short_env_name(env: str) -> str:
    """Without its file, module or namespace."""
    return re.split("[:/]", env)[-1]


def read_cases(source: Any, rules: int = RULES) -> list[Case]:
    is_file = isinstance(source, str | os.PathLike)
    label, cases = os.fspath(source) if is_file else "cases", dict[str, Case]()
    try:
        entries = file_entries(Path(os.path.expanduser(source)), rules) if is_file else list_entries(source)
        keys_in_cases = set[object]()
        beside: Mapping[str, Any] = {}
        for where, entry, beside in entries:
            try:
                case = _case(entry, f"case-{len(cases) + 1}")
                keys_in_cases.update(entry)
                if rules != FIRST_RULES:
                    case = replace(_with_shared(case, beside), name=unicodedata.normalize("NFC", case.name))
                if cases.setdefault(case.name, case) is not case:
                    raise InputError(f"the name {case.name!r} is used twice. Give each case its own")
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            if len(cases) > MOST_CASES:
                raise InputError(f"there are more than {MOST_CASES:,} cases. Use {{index}} for what varies in one")
        if rules != FIRST_RULES:
            _check_nothing_is_left_out(beside, keys_in_cases)
        if is_file and rules != FIRST_RULES and Path(source).suffix.lower() in TABLE_SUFFIXES:
            _check_first_is_no_row_of_units(list(cases.values()))
        if not cases:
            raise InputError("there is no case. Add one")
    except InputError as error:
        raise InputError(f"{label}: {error}.") from None
    except RecursionError:
        raise InputError(f"{label}: {TOO_DEEP}.") from None
    return list(cases.values())


def chosen_cases(cases: list[Case], names: Sequence[str]) -> list[Case]:
    """Those of --case, in their own order; or all."""
    known = [case.name for case in cases]
    chosen = {unicodedata.normalize("NFC", name.strip()) for name in names}
    for name in sorted(chosen.difference(known)):
        raise InputError(f"There is no case {name!r}. The cases are {first_few(known, 12)}.{suggest(name, known)}")
    return [case for case in cases if case.name in chosen or not chosen]


def _check_nothing_is_left_out(beside: Mapping[str, object], keys_in_cases: set[object]) -> None:
    for key, value in ((str(key), value) for key, value in beside.items() if not column_of(str(key))[0]):
        if seems_to_hold_cases(key, value):
            raise InputError(f"the key {key!r} seems to hold cases too. Move them under `cases`")
        settings = {each for each in value if column_of(str(each))[0]} if isinstance(value, dict) else set()
        if settings - keys_in_cases - {"name"}:
            raise InputError(f"no case uses the settings under {key!r}. To give them to all, put them beside `cases`")


def _with_shared(case: Case, beside: Mapping[str, object]) -> Case:
    """With the settings that stand beside the list of cases, where it has none of its own."""
    settings = {key: value for key, value in beside.items() if column_of(str(key))[0] != "name"}  # the file's own
    if not settings:
        return case
    shared = _case(settings, "")
    options = None if shared.options is None and case.options is None else (shared.options or {}) | (case.options or {})
    own = {name: value for name, value in vars(case).items() if value is not None}
    own |= {"env_args": shared.env_args | case.env_args, "options": options, "fields": shared.fields | case.fields}
    return replace(shared, **own)


def _check_first_is_no_row_of_units(cases: list[Case]) -> None:
    """Such a row has text wherever the others have numbers, and it has no name of its own or looks like units."""
    if len(cases) < 2:
        return
    first, *others = ({**each.fields, **each.env_args, **(each.options or {})} for each in cases)
    numeric = [
        key for key in first if {type(each[key]) for each in others if key in each} in ({int}, {float}, {int, float})
    ]
    if not numeric or not all(isinstance(first[key], str) and not uses_index(first[key]) for key in numeric):
        return
    lacks_a_name = (cases[0].name == "case-1" and cases[1].name != "case-2") or re.fullmatch(NO_NAME, cases[0].name)
    if lacks_a_name or any(re.fullmatch(UNIT, first[key]) for key in numeric):
        raise InputError(
            f"the row under the header has {first[numeric[0]]!r} where the others have numbers, so it looks like a row "
            "of units. Remove it. If it is a case, put it lower down"
        )


def _case(entry: object, default_name: str) -> Case:
    if not isinstance(entry, Mapping):
        raise InputError(f"expected a mapping such as {{name: easy, episodes: 10}}, not {entry!r:.60}")
    known: dict[str, Any] = {"fields": {}}
    for heading, value in entry.items():
        column, key = column_of(str(heading))
        if column in ("env_args", "options") and value is not None:
            if not (key or isinstance(value, Mapping)):
                raise InputError(f'{heading} must be a mapping such as {{"key": 1}}, not {value!r:.60}')
            known[column] = known.get(column, {}) | ({key: value} if key else dict(value))
        elif column is None or key:
            near = difflib.get_close_matches(str(heading).lower(), SPELLINGS, n=1, cutoff=0.85)
            if near and str(heading).lower() not in ORDINARY_WORDS:
                raise InputError(
                    f"{heading!r} is not a known column. Did you mean {near[0]}? "
                    "If it is a field of your own, give it a less similar name"
                )
            known["fields"][str(heading)] = value
        elif value is not None:
            value = _whole(column, value) if column in LOWEST else value
            if column in known and known[column] != value:
                raise InputError(f"{heading!r} gives the {column} a second time. Keep one")
            known[column] = value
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
