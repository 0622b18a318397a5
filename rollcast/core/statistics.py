"""Estimates with 95% intervals. All are closed forms, so they are quick and the same on every call."""

import math
from typing import Any

import numpy as np

from rollcast.core.records import Array

Interval = list[float] | None  # None where the sample is too small
Z = 1.959963984540054


def _around(centre: float, error: float, freedom: float) -> list[float]:
    from scipy.special import stdtrit

    margin = float(stdtrit(freedom, 0.975)) * error
    return [float(centre - margin), float(centre + margin)]


def mean_interval(values: Array) -> Interval:
    """Student's t."""
    n = len(values)
    return _around(values.mean(), values.std(ddof=1) / math.sqrt(n), n - 1) if n > 1 else None


def difference_interval(first: Array, second: Array) -> Interval:
    """Welch's, for the mean of `second` minus that of `first` in unrelated samples."""
    if min(len(first), len(second)) < 2:
        return None
    a, b = first.var(ddof=1) / len(first), second.var(ddof=1) / len(second)
    freedom = (a + b) ** 2 / (a**2 / (len(first) - 1) + b**2 / (len(second) - 1)) if a + b else 1
    return _around(second.mean() - first.mean(), math.sqrt(a + b), freedom)


def _median_interval(ordered: Array) -> Interval:
    """Between two order statistics: it holds for any distribution."""
    from scipy.special import bdtr

    n = len(ordered)
    ranks = np.arange(max(0, int(n / 2 - math.sqrt(n)) - 2), n // 2)
    ranks = ranks[bdtr(ranks, n, 0.5) <= 0.025]
    return [float(ordered[ranks[-1]]), float(ordered[n - 1 - ranks[-1]])] if len(ranks) else None


def _iqm(ordered: Array) -> tuple[float, Interval]:
    """The mean of the middle half, with Tukey and McLaughlin's interval."""
    n = len(ordered)
    middle = ordered[n // 4 : n - n // 4]
    if len(middle) < 3:
        return float(middle.mean()), None
    winsorised = np.clip(ordered, middle[0], middle[-1])
    error = math.sqrt(winsorised.var() * n / (len(middle) * (len(middle) - 1)))
    return float(middle.mean()), _around(middle.mean(), error, len(middle) - 1)


def _std_interval(ordered: Array) -> Interval:
    """Bonett's, which allows for heavy tails."""
    n, variance = len(ordered), ordered.var()
    if n < 6 or not variance:
        return None if n < 6 else [0.0, 0.0]
    trim = int(n / (2 * math.sqrt(n - 4)))
    kurtosis = (((ordered - ordered[trim : n - trim].mean()) / math.sqrt(variance)) ** 4).mean()
    scale = n / (n - Z)
    margin = Z * scale * math.sqrt((kurtosis - (n - 3) / n) / (n - 1))
    return [math.sqrt(scale * ordered.var(ddof=1) * math.exp(sign * margin)) for sign in (-1, 1)]


def wilson_interval(successes: int, n: int) -> list[float]:
    centre = (successes + Z**2 / 2) / (n + Z**2)
    margin = Z * math.sqrt(successes * (n - successes) / n + Z**2 / 4) / (n + Z**2)
    return [max(0.0, centre - margin), min(1.0, centre + margin)]


def describe(values: Array) -> dict[str, Any]:
    if not len(values):
        estimates = dict.fromkeys(("mean", "std", "median", "iqm"))
        return estimates | {"min": None, "max": None, "intervals": estimates}
    ordered = np.sort(values).astype(np.float64)
    iqm, iqm_interval = _iqm(ordered)
    intervals = {"mean": mean_interval(ordered), "std": _std_interval(ordered), "median": _median_interval(ordered)}
    return {
        "mean": float(values.mean()),
        "std": float(values.std()),
        "median": float(np.median(ordered)),
        "iqm": iqm,
        "min": float(ordered[0]),
        "max": float(ordered[-1]),
        "intervals": intervals | {"iqm": iqm_interval},
    }
