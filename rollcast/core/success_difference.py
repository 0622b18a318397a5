"""The difference between two success rates, by exact methods that hold at 0% and 100%.

The intervals are *melded*: each combines the Clopper-Pearson limits of two rates, taken as Beta distributions. One
leaves out 0 exactly when its test rejects. The paired one is Fay and Lumbard's, and the other is by Fay, Proschan
and Brittain.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rollcast.core.records import Array
from rollcast.core.statistics import ALPHA

# Integrals run over a distribution's quantiles, spaced as a normal's so that far tails count too.
NODES = np.linspace(-6, 6, 481)
WEIGHTS = np.exp(-(NODES**2) / 2) / np.exp(-(NODES**2) / 2).sum()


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
    low, high = _paired_low(gained, lost, pairs, alpha), -_paired_low(lost, gained, pairs, alpha)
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
