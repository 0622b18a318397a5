"""Random draws from each episode's own generator, so that a stochastic policy repeats at any number of workers."""

import numpy as np

from rollcast.core.records import Array
from rollcast.policies.interface import Context


def _draw(method: str, context: Context, shape: tuple[int, ...], rows: slice = slice(None)) -> Array:
    values, rngs = np.zeros((len(context.active), *shape)), context.rngs
    for row in (context.active[rows].nonzero()[0] + (rows.start or 0)).tolist():
        values[row] = getattr(rngs[row], method)(shape or None)
    return values[rows]


def uniform(context: Context, shape: tuple[int, ...] = (), rows: slice = slice(None)) -> Array:
    return _draw("random", context, shape, rows)


def normal(context: Context, shape: tuple[int, ...]) -> Array:
    return _draw("standard_normal", context, shape)


def choose(logits: Array, context: Context) -> Array:
    """One category for each row of (rows, categories)."""
    totals = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1, dtype=np.float64)
    chosen: Array = (totals < (uniform(context) * totals[:, -1])[:, None]).sum(axis=1)
    return chosen
