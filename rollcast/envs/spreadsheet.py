"""Tables as spreadsheets and people save them."""

import ast
import contextlib
import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from rollcast.core.errors import InputError
from rollcast.core.templates import INDEX

DELIMITERS = ",;\t|"
TRUTH = {"true": True, "false": False}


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


def read_table(text: str, is_known: Callable[[str], bool]) -> tuple[str, list[tuple[int, dict[str, str]]]]:
    """The delimiter, and each row's line and filled cells. The header is the row that names the most known columns."""
    candidates = [
        (sum(map(is_known, cells)), -position, len(cells), delimiter)
        for delimiter in DELIMITERS
        for position, (_, cells) in zip(range(20), _records(text, delimiter), strict=False)
    ]
    known, position, _, delimiter = max(candidates, key=lambda each: each[:3], default=(0, 0, 0, ","))
    if not known:
        raise InputError("line 1: no header was found. Begin with a row of column names, such as name,episodes")
    text = re.sub(r'" +(?=[,;|\r\n])', '"', text)  # a strict reader refuses spaces after a closing quote
    (header_line, header), *body = list(_records(text, delimiter, strict=True))[-position:]
    names = [name.lower() for name in header if name]
    if len(set(names)) < len(names):
        raise InputError(f"line {header_line}: a column is named twice. Keep one")
    rows = []
    for line, cells in body:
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
    for parse in (json.loads, ast.literal_eval) if text[0] in "[{(" else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(re.sub(rf"""(?<=[\[,:])\s*({INDEX.pattern})(?=\s*[,\]}}])""", r'"\1"', text))
    return TRUTH.get(text.lower(), text)
