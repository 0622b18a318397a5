"""Reads the entries of a cases file: CSV as spreadsheets and people save it, JSON, JSON Lines or YAML."""

import csv
import functools
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from rollcast.data.groups import FIRST_RULES, INDEX, PROMPT_KEYS
from rollcast.errors import InputError
from rollcast.options.checks import literal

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
DELIMITERS = ",;\t|"
TRUTH = {"true": True, "false": False}
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # the first that can decode a file wins. The last is Excel's plain "CSV"
USUAL_FIELDS = ("policy", "task", *PROMPT_KEYS)  # which mark a table's header, as the known columns do
LIST_NAMES = ("tasks", "envs", "environments", "scenarios")
MOST_BYTES, MOST_VALUES, MOST_DEPTH = 10 * 2**20, 1_000_000, 100
TOO_DEEP = f"its values are nested more than {MOST_DEPTH} deep. Flatten them"
YAML_TAG = "tag:yaml.org,2002:"
YAML_SCALARS = {
    "null": "~|null|Null|NULL|",
    "bool": "(?i:true|false)",
    "int": r"[-+]?(0|[1-9]\d*)",
    "float": r"[-+]?(\d*\.\d+|\d+\.|\d+(?=[eE]))([eE][-+]?\d+)?|[-+]?\.inf",
    "merge": "<<",
}
Entry = tuple[str, Any, Mapping[str, Any]]  # where it stands, for messages; its value; and the settings beside its list


def column_of(heading: str) -> tuple[str | None, str]:
    """The known column that a heading means, and the key after its dot: `options.low`."""
    head, _, key = heading.strip().partition(".")
    column = COLUMNS.get(re.sub(r"[\s_-]", "", head.lower()))
    # A key keeps its capitals, unless the whole heading was put in another case.
    key = re.sub(r"\s+", "_", key.strip())
    return column, key.lower() if not head.islower() and (key.isupper() or key.istitle()) else key


def _records(text: str, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    lines, line = io.StringIO(text, newline=None), 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=strict)
    try:
        for cells in reader:
            cells, line = [cell.strip() for cell in cells], reader.line_num
            is_remark = bool(cells) and cells[0].startswith(("# ", "```")) and not any(cells[1:])
            if any(cells) and not is_remark:
                yield line, cells
    except csv.Error as error:
        raise InputError(f"line {line + 1}: a quote is not closed, or text follows one ({error})") from None


def _may_be_title(cells: list[str]) -> bool:
    return "".join(cells).lower() in USUAL_FIELDS


def read_table(text: str, is_known: Callable[[str], bool]) -> tuple[str, list[tuple[int, dict[str, str]]]]:
    """The delimiter, and each row's line and filled cells. The header is the row that names the most known columns."""
    candidates = [
        (sum(map(is_known, cells)) / (2 if _may_be_title(cells) else 1), -position, len(cells), delimiter)
        for delimiter in DELIMITERS
        for position, (_, cells) in zip(range(20), _records(text, delimiter), strict=False)
    ]
    known, position, _, delimiter = max(candidates, key=lambda each: each[:3], default=(0, 0, 0, ","))
    if not known:
        raise InputError("line 1: no header was found. Begin with a row of column names, such as name,episodes")
    # A strict reader refuses spaces after a closing quote.
    text = re.sub(rf'((?<![^{delimiter}\r\n]) *"(?:[^"]|"")*+")(?: +(?=[{delimiter}\r\n]))?', r"\1", text)
    (header_line, header), *body = list(_records(text, delimiter, strict=True))[-position:]
    names = [name.lower() for name in header if name]
    if len(set(names)) < len(names):
        raise InputError(f"line {header_line}: a column is named twice. Keep one")
    rows = []
    for line, cells in body:
        if cells[0].startswith("# ") and f'"{cells[0]}' not in text:
            raise InputError(f"line {line}: it may be a remark or a case. Delete it, or put its first cell in quotes")
        if any(cell and not name for name, cell in zip([*header, *[""] * len(cells)], cells, strict=False)):
            raise InputError(f"line {line}: a value has no column. Put quotes around values that hold {delimiter!r}")
        if cells != header:
            rows.append((line, {name: cell for name, cell in zip(header, cells, strict=False) if cell}))
    return delimiter, rows


def cell_value(text: str, delimiter: str) -> Any:
    """A number, truth value, list or dict where the cell reads as one; otherwise its text."""
    number = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"\(\d+([.,]\d+)?\)|[\d.,]+-|#[A-Z/0]+[!?A]", number):
        raise InputError(f"{text} is a spreadsheet's notation. Write a plain number such as -10, or a list as [1, 2]")
    grouped = r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?" if delimiter != ";" else r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"
    if re.fullmatch(grouped, number) or re.fullmatch(r"[+-]?\d{1,3}([\s']\d{3})+([.,]\d+)?", number):
        raise InputError(
            f"{text} can be read in two ways. Write it with no thousands separator, or add a decimal place"
        )
    if re.fullmatch(r"[+-]?(0|[1-9]\d{0,17})", number):
        return int(number)
    if re.fullmatch(r"[+-]?(\d*[.,]\d+|\d+[.,]|\d+(?=[eE]))([eE][+-]?\d+)?", number):
        return float(number.replace(",", "."))
    if text[0] in "[{(":
        value = literal(re.sub(rf"""(?<=[\[,:])\s*({INDEX.pattern})(?=\s*[,\]}}])""", r'"\1"', text))
        return text if isinstance(value, str) else value
    return TRUTH.get(text.lower(), text)


def list_entries(entries: object) -> Iterator[Entry]:
    """In a mapping, the list is under `cases`. Its other keys are settings for every case."""
    beside: dict[str, Any] = {}
    if isinstance(entries, Mapping):
        beside = {key: value for key, value in entries.items() if str(key).lower() != "cases"}
        entries = next((value for key, value in entries.items() if key not in beside), None)
    if not isinstance(entries, list | tuple):
        raise InputError(
            "expected a list of cases, by itself or under the key `cases`, each a mapping such as "
            "{name: easy, episodes: 10}"
        )
    return ((f"case {number}", entry, beside) for number, entry in enumerate(entries, 1))


def file_entries(path: Path, rules: int) -> Iterator[Entry]:
    text, kind = _read_text(path), path.suffix.lower()
    if kind in TABLE_SUFFIXES:
        return _table_entries(text)
    if kind not in (".yaml", ".yml", ".jsonl", ".ndjson", ".json"):
        raise InputError("expected a .csv, .jsonl or .yaml file. Save it as one of those")
    parse = _yaml_entries if kind in (".yaml", ".yml") else functools.partial(_json_entries, rules)
    return _with_names_as_typed(parse(text, False), lambda: parse(text, True))


def _read_text(path: Path) -> str:
    import charset_normalizer

    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"it is larger than {MOST_BYTES >> 20} MB. Name large data by its path instead")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{error.strerror}. Check the path") from None
    matches = charset_normalizer.from_bytes(data, threshold=math.inf, cp_isolation=ENCODINGS)
    decoded = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if decoded is None or "\0" in (text := str(decoded)):
        raise InputError("it is not a text file. Save it as CSV in UTF-8")
    return text


def _with_names_as_typed(entries: Iterator[Entry], parse_as_text: Callable[[], Iterator[Entry]]) -> Iterator[Entry]:
    """A name such as 1.10 is text, so it comes from a second reading in which decimal numbers stay text."""
    as_text: list[Entry] = []
    for place, (where, entry, shared) in enumerate(entries):
        if isinstance(entry, dict):
            for heading, value in entry.items():
                if isinstance(value, float) and column_of(str(heading)) == ("name", ""):
                    as_text = as_text or list(parse_as_text())
                    entry[heading] = as_text[place][1][heading]
        yield where, entry, shared


def _check_size(value: object) -> None:
    """YAML's aliases can make a small file endless."""
    pending, seen = [(value, 0)], 0
    while pending:
        (value, depth), seen = pending.pop(), seen + 1
        if isinstance(value, dict | list | tuple):
            pending += [(part, depth + 1) for part in (value.values() if isinstance(value, dict) else value)]
        if depth > MOST_DEPTH:
            raise InputError(TOO_DEEP)
        if seen + len(pending) > MOST_VALUES:
            raise InputError("it holds too many values. Name large data by its path instead")


def _dict_of_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"the key {key!r} is given twice in one object. Keep one, or begin a new case")
        found[key] = value
    return found


def _json_entries(rules: int, text: str, decimals_as_text: bool) -> Iterator[Entry]:
    decoder = json.JSONDecoder(
        object_pairs_hook=_dict_of_unique_keys,
        parse_float=str if decimals_as_text else float,
    )
    start, stop, line = 0, 0, 1
    whole_text = len(text) - len(text.lstrip()), len(text.rstrip())
    while found := re.compile(r"\S").search(text, stop):
        start, line = found.start(), line + text.count("\n", start, found.start())
        try:
            entry, stop = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno}: not valid JSON ({error.msg})") from None
        except InputError as error:
            raise InputError(f"from line {line}: {error}") from None
        except ValueError:
            raise InputError(f"from line {line}: a number has too many digits. Put it in quotes") from None
        _check_size(entry)
        if isinstance(entry, list) or _holds_cases(entry):
            yield from list_entries(entry)
            continue
        if isinstance(entry, dict) and (start, stop) == whole_text and rules != FIRST_RULES:
            _check_is_one_case(entry)
        yield f"line {line}", entry, {}


def seems_to_hold_cases(key: str, value: object) -> bool:
    return isinstance(value, list) and (key.lower() in LIST_NAMES or any(isinstance(each, dict) for each in value))


def _check_is_one_case(entry: dict[str, Any]) -> None:
    """For a file that is one object."""
    free = {key: value for key, value in entry.items() if column_of(key)[0] is None}
    lists = [key for key, value in free.items() if seems_to_hold_cases(key, value)]
    if not lists and len(free) == len(entry) and all(isinstance(value, dict | list) for value in free.values()):
        lists = list(free)
    if lists:
        raise InputError(
            f"it is one object, whose key {lists[0]!r} seems to hold cases. Write a list, or put the list under "
            '"cases". For a single case with such a field, write a list of one'
        )


def _holds_cases(entry: Any) -> bool:
    """Whether this is {"cases": [...]}, and not one case that has a free field of that name."""
    cases = next((entry[key] for key in entry if key.lower() == "cases"), None) if isinstance(entry, dict) else None
    if isinstance(cases, dict):  # it is refused as no list
        return bool(cases) and all(isinstance(case, dict) for case in cases.values())
    return isinstance(cases, list) and (len(entry) == 1 or any(isinstance(case, dict) for case in cases))


class _YamlLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, and gives the line of a value that does not fit its tag."""

    decimals_as_text = False

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._anchored = list[int]()  # where in the text each value with an anchor stands
        self._has_aliases = False

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            self._has_aliases = True
        elif (event := self.peek_event()).anchor:  # type: ignore[no-untyped-call]
            self._anchored.append(event.start_mark.index)
        return super().compose_node(parent, index)

    def construct_document(self, node: object) -> Any:
        if isinstance(node, yaml.MappingNode) and self._has_aliases:
            node.value = [(key, value) for key, value in node.value if not self._only_holds_anchors(key, value)]
        return super().construct_document(node)

    def _only_holds_anchors(self, key: Any, value: Any) -> bool:
        is_free = str(key.value).lower() != "cases" and not column_of(str(key.value))[0]
        span = range(value.start_mark.index, value.end_mark.index)
        return is_free and isinstance(value, yaml.CollectionNode) and any(place in span for place in self._anchored)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set[Hashable]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{YAML_TAG}merge":
                if key.value in seen:
                    raise InputError(
                        f"line {key.start_mark.line + 1}: the key {key.value!r} is given twice. "
                        "Keep one, or begin a new case with a dash"
                    )
                seen.add(key.value)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if self.decimals_as_text and node.tag == f"{YAML_TAG}float":
            return node.value
        # Without quotes, {index} reads as a mapping with one key.
        if isinstance(node, yaml.MappingNode) and node.flow_style and len(node.value) == 1:
            ((key, value),) = node.value
            if value.value == "" and INDEX.fullmatch(text := f"{{{key.value}}}"):
                return text
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):
            raise InputError(
                f"line {node.start_mark.line + 1}: {node.value!r:.40} cannot be read as "
                f"{node.tag.replace(YAML_TAG, '!!')}. Put it in quotes, with no tag"
            ) from None


# As in YAML 1.2: 1e-3 is a number, while `no`, 010 and dates are text.
_YamlLoader.yaml_implicit_resolvers = {}
for _kind, _pattern in YAML_SCALARS.items():
    _YamlLoader.add_implicit_resolver(YAML_TAG + _kind, re.compile(f"(?:{_pattern})$"), None)


def _yaml_entries(text: str, decimals_as_text: bool) -> Iterator[Entry]:
    try:
        loader = _YamlLoader(text)
        loader.decimals_as_text = decimals_as_text
        entries = loader.get_single_data()
    except yaml.YAMLError as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise InputError(f"line {line}: not valid YAML ({getattr(error, 'problem', error)})") from None
    except InputError:
        raise
    except (ValueError, OverflowError):
        raise InputError("an escape such as \\U names no character. Correct it, or use single quotes") from None
    _check_size(entries)
    return list_entries(entries)


def _table_entries(text: str) -> Iterator[Entry]:
    delimiter, rows = read_table(text, lambda heading: bool(column_of(heading)[0]) or heading.lower() in USUAL_FIELDS)
    if len(rows) > 1 and any(cell.lower() in ("total", "sum") for cell in list(rows[-1][1].values())[:1]):
        raise InputError(f"line {rows[-1][0]}: this looks like a row of totals. Remove it, or rename the case")
    for line, cells in rows:
        try:
            entry = {
                heading if column_of(heading)[0] else heading.lower(): (
                    cell if column_of(heading)[0] in ("name", "env") else cell_value(cell, delimiter)
                )
                for heading, cell in cells.items()
            }
            _check_size(entry)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
        yield f"line {line}", entry, {}
