"""Estimates with 95% intervals. All are closed forms, so they are quick and the same on every call."""

import math
from typing import Any

import numpy as np

from rollcast.core.records import Array

Interval = list[float] | None  # None where the sample is too small, or shows no spread
MOST_ERRORS = 0.01  # of the episodes played. With more, a mean that leaves them out says too little
ESTIMATES = ("mean", "std", "median", "iqm")
ALPHA, Z = 0.05, 1.959963984540054


def has_too_many_errors(episodes: int, errors: int) -> bool:
    """Whether a mean return gets no interval, wins no comparison and passes no gate."""
    return errors > MOST_ERRORS * (episodes + errors)


def between(low: float, high: float) -> Interval:
    """None if the ends differ only by rounding: equal values do not show that no other can come."""
    return None if math.isclose(low, high, rel_tol=1e-12) else [float(low), float(high)]


def around(centre: float, error: float, freedom: float, alpha: float = ALPHA) -> Interval:
    """Student's t, from a standard error and its degrees of freedom."""
    from scipy.special import stdtrit

    margin = float(stdtrit(freedom, 1 - alpha / 2)) * error
    return between(centre - margin, centre + margin)


def _mean(values: Array) -> float:
    """Rounding can put the mean of equal values outside their range."""
    return float(np.clip(values.mean(), values.min(), values.max()))


def _deviation(values: Array, ddof: int = 0) -> float:
    """The standard deviation: exactly 0 for equal values, and with no underflow for tiny ones."""
    spread = float(values.max() - values.min())
    return spread * float(((values - values.min()) / spread).std(ddof=ddof)) if spread else 0.0


def mean_interval(values: Array, alpha: float = ALPHA) -> Interval:
    """Student's t."""
    n = len(values)
    return around(_mean(values), _deviation(values, ddof=1) / math.sqrt(n), n - 1, alpha) if n > 1 else None


def clustered_mean_interval(values: Array, clusters: Array, alpha: float = ALPHA) -> Interval:
    """Student's t, where only values of different clusters are independent. `clusters` numbers them from 0."""
    sums = np.bincount(clusters, values - _mean(values))
    if (count := len(sums)) < 2:
        return None
    return around(_mean(values), _deviation(sums, ddof=1) * math.sqrt(count) / len(values), count - 1, alpha)


def design_effect(values: Array, clusters: Array) -> float:
    """How many of the values count as one, where they lie from -1 to 1, and around 0.

    One more cluster, whose values all go together, is assumed, since a rare one may not have been seen.
    """
    size = float((np.bincount(clusters) ** 2).sum() / len(clusters))
    together, apart = (np.bincount(clusters, values) ** 2).sum() + size**2, (values**2).sum() + size
    return float(np.clip(together / apart, 1, size))


def difference_interval(first: Array, second: Array, alpha: float = ALPHA) -> Interval:
    """Welch's, for the mean of `second` minus that of `first` in unrelated samples."""
    if min(len(first), len(second)) < 2:
        return None
    a, b = (_deviation(sample, ddof=1) / math.sqrt(len(sample)) for sample in (first, second))
    error = math.hypot(a, b)
    freedom = 1 / ((a / error) ** 4 / (len(first) - 1) + (b / error) ** 4 / (len(second) - 1)) if error else 1
    return around(_mean(second) - _mean(first), error, freedom, alpha)


def _median_interval(ordered: Array) -> Interval:
    """Between two order statistics: it holds for any distribution."""
    from scipy.special import bdtr

    n = len(ordered)
    ranks = np.arange(max(0, int(n / 2 - math.sqrt(n)) - 2), n // 2)
    ranks = ranks[bdtr(ranks, n, 0.5) <= 0.025]
    return between(ordered[ranks[-1]], ordered[n - 1 - ranks[-1]]) if len(ranks) else None


def _iqm(ordered: Array) -> tuple[float, Interval]:
    """The mean of the middle half, with Tukey and McLaughlin's interval."""
    n = len(ordered)
    middle = ordered[n // 4 : n - n // 4]
    if len(middle) < 3:
        return _mean(middle), None
    winsorised = np.clip(ordered, middle[0], middle[-1])
    error = _deviation(winsorised) * math.sqrt(n / (len(middle) * (len(middle) - 1)))
    return _mean(middle), around(_mean(middle), error, len(middle) - 1)


def _std_interval(ordered: Array) -> Interval:
    """Bonett's, which allows for heavy tails."""
    n, spread = len(ordered), ordered[-1] - ordered[0]
    if n < 6 or not spread:
        return None
    trim = int(n / (2 * math.sqrt(n - 4)))
    unit = (ordered - ordered[0]) / spread
    kurtosis = (((unit - unit[trim : n - trim].mean()) / unit.std()) ** 4).mean()
    scale = n / (n - Z)
    margin = Z * scale * math.sqrt((kurtosis - (n - 3) / n) / (n - 1))
    return [_deviation(ordered, ddof=1) * math.sqrt(scale * math.exp(sign * margin)) for sign in (-1, 1)]


def rate_interval(successes: float, n: float) -> list[float]:
    """Clopper and Pearson's, which holds at every true rate."""
    from scipy.special import betaincinv

    low = betaincinv(successes, n - successes + 1, ALPHA / 2) if successes > 0 else 0
    high = betaincinv(successes + 1, n - successes, 1 - ALPHA / 2) if successes < n else 1
    return [float(low), float(high)]


def describe(values: Array) -> dict[str, Any]:
    if not len(values):
        estimates = dict.fromkeys(ESTIMATES)
        return estimates | {"min": None, "max": None, "intervals": estimates}
    ordered = np.sort(values).astype(np.float64)
    iqm, iqm_interval = _iqm(ordered)
    intervals = {"mean": mean_interval(ordered), "std": _std_interval(ordered), "median": _median_interval(ordered)}
    return {
        "mean": _mean(values),
        "std": _deviation(ordered),
        "median": float(np.median(ordered)),
        "iqm": iqm,
        "min": float(ordered[0]),
        "max": float(ordered[-1]),
        "intervals": intervals | {"iqm": iqm_interval},
    }
