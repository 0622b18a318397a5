"""The steps of an episode from which `branch` makes its tries."""

import itertools
from collections.abc import Mapping

import numpy as np

LEAST_DROP = 0.25  # of the whole span of the values. A smaller one is not worth a closer look


def first_points(length: int, count: int) -> list[int]:
    """Evenly from the first step to the last."""
    return sorted(set(np.linspace(0, length - 1, min(count, length)).round().astype(int).tolist()))


def last_saved_step(rates: Mapping[int, float]) -> int | None:
    return max((step for step, rate in rates.items() if rate > 0), default=None)


def largest_drop(values: Mapping[int, float], span: float) -> tuple[int, int] | None:
    """The neighbouring steps between which the value falls most, if that is by much."""
    pairs = itertools.pairwise(sorted(values))
    first, second = max(pairs, key=lambda pair: values[pair[0]] - values[pair[1]], default=(0, 0))
    return (first, second) if second and values[first] - values[second] >= LEAST_DROP * span > 0 else None


def next_points(values: Mapping[int, float], are_rates: bool) -> list[int]:
    """Halves the gap of the largest drop, and that after the last step with a success. Empty once both are closed."""
    gaps = [largest_drop(values, 1 if are_rates else max(values.values()) - min(values.values()))]
    saved = last_saved_step(values) if are_rates else None
    if saved is not None and saved < max(values):
        gaps.append((saved, min(step for step in values if step > saved)))
    return sorted({(first + second) // 2 for first, second in filter(None, gaps) if second - first > 1})
