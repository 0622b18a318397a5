"""Reads `--vary`, as a flag's texts or as a dict, into the form that `Variation` takes."""

import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollcast.core.errors import InputError
from rollcast.core.literals import literal
from rollcast.core.variation import OPTIONS, Variation

MOST_KEYS, MOST_VALUES, MOST_CELLS = 16, 100, 100_000
FORMS = "Write KEY=LOW:HIGH for a range, or KEY=A,B,C for a list"


def read_vary(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        texts = given if isinstance(given, list | tuple) else [given]
        if bad := [text for text in texts if not (isinstance(text, str) and "=" in text)]:
            raise InputError(f"--vary cannot read {bad[0]!r:.80}. {FORMS}.")
        pairs = [tuple(part.strip() for part in text.split("=", 1)) for text in texts]
    if len(pairs) > MOST_KEYS:
        raise InputError(f"--vary takes up to {MOST_KEYS} keys, not {len(pairs)}.")
    by_key = {}
    for key, choice in pairs:
        if not (isinstance(key, str) and key.removeprefix(OPTIONS)):
            raise InputError(f"--vary needs the name of an environment argument, or options.NAME; not {key!r}.")
        if key in by_key:
            raise InputError(f"--vary names {key} twice. Give all its values at once.")
        try:
            by_key[key] = _range_or_list(_from_text(choice) if isinstance(choice, str) else choice)
        except InputError as error:
            raise InputError(f"--vary {key}={choice!s:.80}: {error}.") from None
    if (cells := Variation(by_key).cells) > MOST_CELLS:
        raise InputError(
            f"The lists of --vary make {cells:,} combinations, and {MOST_CELLS:,} is the most. Use ranges."
        )
    return by_key


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _from_text(text: str) -> Any:
    if len(ends := text.split(":")) == 2 and "," not in text:
        try:
            return float(ends[0]), float(ends[1])
        except ValueError:
            raise InputError(f"a range needs two numbers. {FORMS}") from None
    if not isinstance(values := literal(f"[{text}]"), list):  # some are words without quotes
        values = [literal(part.strip()) for part in text.split(",")]
        if "" in values or any(mark in text for mark in "[({"):
            raise InputError(f"the list cannot be read. {FORMS}, with quotes around a text that has a comma or bracket")
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def _range_or_list(choice: Any) -> Any:
    if isinstance(choice, Mapping) and choice.keys() == {"low", "high"}:
        choice = choice["low"], choice["high"]
    if isinstance(choice, tuple) and len(choice) == 2 and all(map(_is_number, choice)):
        low, high = map(float, choice)
        if not 0 < high - low < math.inf:
            raise InputError("a range takes a finite number, and then a higher one")
        return {"low": low, "high": high}
    if not (isinstance(choice, list | range) or (isinstance(choice, np.ndarray) and choice.ndim)):
        raise InputError("give a tuple (low, high) for a range, or a list of values")
    if len(choice) > MOST_VALUES:
        raise InputError(f"a list may have {MOST_VALUES} values, and this has {len(choice):,}. Use a range")
    if len(choice) < 2:
        raise InputError(f"that is not several values. {FORMS}. One value is set with --env-arg")
    values = [value.tolist() if isinstance(value, np.generic | np.ndarray) else value for value in choice]
    try:
        texts = [json.dumps(float(each) if type(each) is int else each, allow_nan=False) for each in values]
    except (TypeError, ValueError, OverflowError):
        raise InputError("the values must be finite numbers, texts, or lists or dicts of those") from None
    if len(set(texts)) < len(texts):
        raise InputError("a value is given twice, and would play the same episodes twice. Give each once")
    return values


def vary_texts(by_key: Mapping[str, Any]) -> list[str]:
    """As the flag takes them."""
    return [
        f"{key}={','.join(map(repr, choice))}"
        if isinstance(choice, list)
        else f"{key}={choice['low']}:{choice['high']}"
        for key, choice in by_key.items()
    ]
