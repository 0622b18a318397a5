"""`--vary`: how it is read, and each episode's values, which follow from its index.

The lists make a grid, and consecutive indices go through its cells. One pass over the grid is a *round*. Its episodes
share a seed, and one point of a Sobol sequence, which gives their values in the ranges.
Stored runs are resumed with these functions: their values must never change.
"""

import functools
import json
import math
import numbers
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollcast.data.records import Array
from rollcast.errors import InputError
from rollcast.options.checks import literal

OPTIONS = "options."  # begins the key of a value for `reset`
BITS = 32
BLOCK = 512  # indices whose values are worked out at once, which costs little more than one
MOST_KEYS, MOST_VALUES, MOST_CELLS = 16, 100, 100_000
FORMS = "Write KEY=LOW:HIGH for a range, or KEY=A,B,C for a list"


class Variation:
    """The keys of --vary, with their ranges and lists. It is false if there are none."""

    def __init__(self, by_key: Mapping[str, Any]) -> None:
        """Each key has a list of values, or {"low": ..., "high": ...}."""
        self.by_key = by_key
        # Sorted, so that the order of the flags does not matter.
        self.lists: dict[str, list[Any]] = {key: by_key[key] for key in sorted(by_key) if isinstance(by_key[key], list)}
        self.ranges = sorted(by_key.keys() - self.lists.keys())
        self.cells = math.prod(map(len, self.lists.values()))
        self._block: tuple[int, dict[str, Array]] = -1, {}  # the last that was read: its number, and its positions

    def __bool__(self) -> bool:
        return bool(self.by_key)

    @property
    def varies_arguments(self) -> bool:
        return any(not key.startswith(OPTIONS) for key in self.by_key)

    def positions(self, indices: Array) -> dict[str, Array]:
        """By key: how far along its range or list each episode's value lies, between 0 and 1."""
        rounds, cells = np.divmod(indices.astype(np.int64), self.cells)
        found = {}
        for key, values in reversed(self.lists.items()):
            cells, places = np.divmod(cells, len(values))
            found[key] = (places + 0.5) / len(values)
        for key, point in zip(self.ranges, _sobol(rounds, len(self.ranges)).T, strict=True):
            # The shift keeps the points evenly spread, and away from the range's ends.
            found[key] = ((point ^ zlib.crc32(key.encode(errors="replace"))) + 0.5) / 2**BITS
        return {key: found[key] for key in self.by_key}

    def value(self, key: str, position: float) -> Any:
        choice = self.by_key[key]
        if isinstance(choice, list):
            return choice[int(position * len(choice))]
        return choice["low"] + (choice["high"] - choice["low"]) * float(position)

    def stretches(self, key: str, bound: list[Any] | Mapping[str, float | None]) -> list[list[float]]:
        """The positions of some listed values, or of those from a `low` up to a `high`."""
        choice = self.by_key[key]
        if isinstance(bound, list):
            texts = list(map(shown_value, bound))
            return [
                [n / len(choice), (n + 1) / len(choice)] for n, each in enumerate(choice) if shown_value(each) in texts
            ]
        ends = (choice[end] if bound[end] is None else bound[end] for end in ("low", "high"))
        return [[(end - choice["low"]) / (choice["high"] - choice["low"]) for end in ends]]

    def values_at(self, index: int) -> dict[str, Any]:
        if not self.by_key:
            return {}
        (number, place), block = divmod(index, BLOCK), self._block
        if block[0] != number:
            block = self._block = number, self.positions(number * BLOCK + np.arange(BLOCK))
        return {key: self.value(key, each[place]) for key, each in block[1].items()}


def _sobol(numbers: Array, dimensions: int) -> Array:
    """The points with these numbers, as (n, dimensions) integers. Each is a sum of one vector for each bit."""
    gray_codes = numbers ^ (numbers >> 1)
    points = np.zeros((len(numbers), dimensions), np.int64)
    for bit in range(int(gray_codes.max(initial=0)).bit_length() if dimensions else 0):
        points ^= (gray_codes[:, None] >> bit & 1) * _direction_vector(dimensions, bit)
    return points


@functools.cache
def _direction_vector(dimensions: int, bit: int) -> Array:
    """It is the point whose Gray code has that bit alone. Unscrambled points are the same in every SciPy."""
    from scipy.stats import qmc

    sequence = qmc.Sobol(dimensions, scramble=False, bits=BITS).fast_forward(2 ** (bit + 1) - 1)
    return np.asarray(sequence.random(1)[0] * 2**BITS, np.int64)


def split_values(values: Mapping[str, object]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Into the environment's arguments, and the options for `reset`."""
    arguments = {key: value for key, value in values.items() if not key.startswith(OPTIONS)}
    return arguments, {key.removeprefix(OPTIONS): value for key, value in values.items() if key not in arguments}


def shown_value(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def shown_values(values: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={shown_value(value)}" for key, value in values.items())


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


def _is_number(value: object) -> bool:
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


def _range_or_list(choice: object) -> Any:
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
