"""Estimates with 95% intervals: of means, of rates, of their differences, and over training seeds and tasks."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rollcast.data.entries import Estimate, Interval, Statistics
from rollcast.data.records import Array

MOST_ERRORS = 0.01  # of the episodes played. With more, a mean that leaves them out says too little
ESTIMATES = ("mean", "std", "median", "iqm")
ALPHA, Z = 0.05, 1.959963984540054
# Integrals run over a distribution's quantiles, spaced as a normal's so that far tails count too.
NODES = np.linspace(-6, 6, 481)
WEIGHTS = np.exp(-(NODES**2) / 2) / np.exp(-(NODES**2) / 2).sum()
RESAMPLES = 2000
LEAST_SEEDS_FOR_SHARES = 10  # a share of fewer scores moves in steps that the bootstrap cannot resolve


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
    together = (np.bincount(clusters, values) ** 2).sum() + size**2
    apart = (values**2).sum() + size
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


def interquartile_mean(ordered: Array) -> tuple[float, Interval]:
    """The mean of the middle half of sorted values, with Tukey and McLaughlin's interval."""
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


def only_mean(mean: float | None) -> Statistics:
    return Statistics(
        mean=mean, std=None, median=None, iqm=None, min=None, max=None, intervals=dict.fromkeys(ESTIMATES)
    )


def describe(values: Array) -> Statistics:
    if not len(values):
        return only_mean(None)
    ordered = np.sort(values).astype(np.float64)
    iqm, iqm_interval = interquartile_mean(ordered)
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


# The difference between two success rates, by exact methods that hold at 0% and 100%. The intervals are *melded*: each
# combines the Clopper-Pearson limits of two rates, taken as Beta distributions. One leaves out 0 exactly when its test
# rejects. The paired one is Fay and Lumbard's, and the other is by Fay, Proschan and Brittain.


class SuccessDifference(NamedTuple):
    """B's rate minus A's, with its interval and the two-sided test of no difference."""

    difference: float
    low: float
    high: float
    p_value: float


class _Beta(NamedTuple):
    """A Beta distribution. It is all at 0 if `a` is 0, and all at 1 if `b` is."""

    a: float
    b: float

    @classmethod
    def lower_limit(cls, successes: float, count: float) -> "_Beta":
        return cls(successes, count - successes + 1)

    @classmethod
    def upper_limit(cls, successes: float, count: float) -> "_Beta":
        return cls(successes + 1, count - successes)

    @property
    def variance(self) -> float:
        return self.a * self.b / ((self.a + self.b) ** 2 * (self.a + self.b + 1))

    def at_nodes(self) -> Array:
        from scipy.special import betaincinv, ndtr

        return np.asarray(betaincinv(*self, ndtr(NODES)) if all(self) else np.full(len(NODES), float(self.a > 0)))

    def below(self, values: Array) -> Array:
        from scipy.special import betainc

        return np.asarray(betainc(*self, np.clip(values, 0, 1)) if all(self) else values >= float(self.a > 0))


def _quantile(below: Callable[[float], Array], probability: float) -> float:
    """Finds a quantile of a variable from -1 to 1. `below` gives its distribution function at each node."""
    from scipy.optimize import brentq

    def excess(value: float) -> float:
        return float(WEIGHTS @ below(value)) - probability

    return -1.0 if excess(-1) >= 0 else float(brentq(excess, -1, 1, xtol=1e-12))


def _paired_low(gained: float, lost: float, pairs: float, alpha: float) -> float:
    """The difference is the share of pairs that changed, times twice the share of gains among those minus 1."""
    changed, gains = gained + lost, _Beta.lower_limit(gained, gained + lost)
    is_positive = gains.below(np.array(0.5)) < alpha / 2
    changes = (_Beta.lower_limit if is_positive else _Beta.upper_limit)(changed, max(changed, pairs))
    if not gained:  # the difference is then minus the share that changed
        return _quantile(lambda value: np.full(len(NODES), 1.0 - changes.below(np.array(-value))), alpha / 2)
    shares = changes.at_nodes()
    return _quantile(lambda value: gains.below((value / shares + 1) / 2), alpha / 2)


@functools.lru_cache(1024)
def paired(gained: float, lost: float, pairs: float, alpha: float = ALPHA) -> SuccessDifference:
    """With McNemar's exact test. Of the pairs, B alone succeeded in `gained`, and A alone in `lost`.

    The counts may be fractions, where several pairs count as one.
    """
    p_value = min(1.0, 2 * float(_Beta.lower_limit(max(gained, lost), gained + lost).below(np.array(0.5))))
    low = _paired_low(gained, lost, pairs, alpha)
    high = -_paired_low(lost, gained, pairs, alpha)
    return SuccessDifference((gained - lost) / pairs, low, high, p_value)


def _unpaired_low(a: tuple[int, int], b: tuple[int, int], alpha: float) -> float:
    first, second = _Beta.upper_limit(*a), _Beta.lower_limit(*b)
    if first.variance <= second.variance:  # the narrower one takes the nodes, so that the integrand is smooth
        rates = first.at_nodes()
        return _quantile(lambda value: second.below(rates + value), alpha / 2)
    rates = second.at_nodes()
    return _quantile(lambda value: 1.0 - first.below(rates - value), alpha / 2)


@functools.lru_cache(1024)
def unpaired(a: tuple[int, int], b: tuple[int, int], alpha: float = ALPHA) -> SuccessDifference:
    """With twice the smaller tail of Fisher's exact test. Each sample is its successes and its count."""
    from scipy.stats import hypergeom

    successes_of_b = hypergeom(a[1] + b[1], a[0] + b[0], b[1])
    p_value = min(1.0, 2 * float(min(successes_of_b.cdf(b[0]), successes_of_b.sf(b[0] - 1))))
    low, high = _unpaired_low(a, b, alpha), -_unpaired_low(b, a, alpha)
    return SuccessDifference(b[0] / b[1] - a[0] / a[1], low, high, p_value)


# Aggregates over training seeds and tasks, as rliable defines them, with stratified bootstrap intervals. Each is a
# function of the scores and their weights. A task's weights add up to the same, however many seeds it has, and a
# resample is another row of weights.


class SeedScores:
    """One algorithm's normalised scores: for each task, one for each training seed."""

    def __init__(self, scores: Sequence[Array], strata: Sequence[Hashable], rng: np.random.Generator) -> None:
        """Tasks with the same stratum were played by the same policies, so their seeds are resampled together."""
        self._by_task, self.seeds = scores, min(map(len, scores))
        shares: dict[Hashable, Array] = {}
        for own, stratum in zip(scores, strata, strict=True):
            if stratum not in shares:
                equal = np.full(len(own), 1 / len(own))
                resamples = rng.multinomial(len(own), equal, RESAMPLES if self.seeds > 1 else 0) / len(own)
                shares[stratum] = np.vstack([equal, resamples])  # the first row gives the estimate itself
        self._task_weights = [shares[stratum] for stratum in strata]
        self._scores = np.concatenate(scores)
        self._weights = np.hstack(self._task_weights) / len(scores)

    def mean(self) -> Estimate:
        return _estimate(self._weights @ self._scores, self.seeds)

    def median(self) -> Estimate:
        """Of the tasks' means."""
        means = [weights @ scores for weights, scores in zip(self._task_weights, self._by_task, strict=True)]
        return _estimate(np.median(means, axis=0), self.seeds)

    def iqm(self) -> Estimate:
        """The mean of the middle half. As in SciPy, the number that is cut from each end is rounded down."""
        order = np.argsort(self._scores)
        cut = len(self._scores) // 4 / len(self._scores)
        kept = np.diff(self._weights[:, order].cumsum(axis=1).clip(cut, 1 - cut), axis=1, prepend=cut)
        return _estimate(kept @ self._scores[order] / (1 - 2 * cut), self.seeds)

    def optimality_gap(self) -> Estimate:
        """How far the scores fall short of 1, on average."""
        return _estimate(self._weights @ np.maximum(1 - self._scores, 0), self.seeds, lowest=0)

    def profile(self, thresholds: Array) -> list[Estimate]:
        """For each threshold, the share of scores above it."""
        return [_share(each, self.seeds) for each in (self._weights @ (self._scores[:, None] > thresholds)).T]

    @property
    def tasks(self) -> list[tuple[Array, Array]]:
        """The scores and the weights of each."""
        return list(zip(self._by_task, self._task_weights, strict=True))

    def probability_of_improvement(self, other: "SeedScores") -> Estimate:
        """That a seed of this algorithm beats one of the other on a task, with ties as halves."""
        seeds = min(self.seeds, other.seeds)
        rows = None if seeds > 1 else 1
        by_task = []
        for (own, own_weights), (theirs, their_weights) in zip(self.tasks, other.tasks, strict=True):
            wins = (np.sign(own[:, None] - theirs) + 1) / 2
            by_task.append((own_weights[:rows] @ wins * their_weights[:rows]).sum(axis=1))
        return _share(np.mean(by_task, axis=0), seeds)


def _share(values: Array, seeds: int) -> Estimate:
    return _estimate(values if seeds >= LEAST_SEEDS_FOR_SHARES else values[:1], seeds, lowest=0, highest=1)


def _estimate(values: Array, seeds: int, lowest: float = -math.inf, highest: float = math.inf) -> Estimate:
    """The first value is the estimate, and the others are its resamples.

    Their percentiles are too close together with few seeds. So their spread is corrected for the sample's size, and
    taken as the standard error of a t interval.
    """
    value, interval = round(float(values[0]), 12), None
    if len(values) > 1:
        interval = around(value, values[1:].round(12).std() * math.sqrt(seeds / (seeds - 1)), seeds - 1)
    return {"value": value, "interval": interval and np.clip(interval, lowest, highest).round(12).tolist()}
