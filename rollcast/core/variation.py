"""`--vary`: the values of each episode, which follow from its index alone.

The lists make a grid, and consecutive indices go through its cells. One pass over the grid is a *round*. Its episodes
share a seed, and one point of a Sobol sequence, which gives their values in the ranges.
Stored runs are resumed with these functions: their values must never change.
"""

import functools
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollcast.core.records import Array

OPTIONS = "options."  # begins the key of a value for `reset`
BITS = 32
BLOCK = 512  # indices whose values are worked out at once, which costs little more than one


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

    def values_at(self, index: int) -> dict[str, Any]:
        if not self.by_key:
            return {}
        (number, place), block = divmod(index, BLOCK), self._block
        if block[0] != number:
            block = self._block = number, self.positions(number * BLOCK + np.arange(BLOCK))
        return {key: self.value(key, each[place]) for key, each in block[1].items()}


def _sobol(numbers: Array, dimensions: int) -> Array:
    """The points with these numbers, as (n, dimensions) integers. Each is a sum of one vector for each bit."""
    gray_codes, points = numbers ^ (numbers >> 1), np.zeros((len(numbers), dimensions), np.int64)
    for bit in range(int(gray_codes.max(initial=0)).bit_length() if dimensions else 0):
        points ^= (gray_codes[:, None] >> bit & 1) * _direction_vector(dimensions, bit)
    return points


@functools.cache
def _direction_vector(dimensions: int, bit: int) -> Array:
    """It is the point whose Gray code has that bit alone. Unscrambled points are the same in every SciPy."""
    from scipy.stats import qmc

    sequence = qmc.Sobol(dimensions, scramble=False, bits=BITS).fast_forward(2 ** (bit + 1) - 1)
    return np.asarray(sequence.random(1)[0] * 2**BITS, np.int64)


def split_values(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Into the environment's arguments, and the options for `reset`."""
    arguments = {key: value for key, value in values.items() if not key.startswith(OPTIONS)}
    return arguments, {key.removeprefix(OPTIONS): value for key, value in values.items() if key not in arguments}


def shown_value(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def shown_values(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={shown_value(value)}" for key, value in values.items())
