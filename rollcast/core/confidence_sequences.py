"""Anytime-valid tests and intervals for a mean. They hold however often one looks, and wherever one stops.

Values come as an array of (rounds, cases), with NaN where an episode is missing. The mean is the average over cases.
*Evidence* is an e-process: if its hypothesis is false, the chance that it ever reaches 1 / alpha is at most alpha.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rollcast.core.records import Array
from rollcast.core.statistics import ALPHA, Interval

# The shares of its capital that each bet stakes. The four smallest matter only after many thousands of episodes.
STAKES = np.concatenate([[5e-5, 2e-4, 6e-4, 2e-3], ((np.arange(16) + 0.5) / 16) ** 1.5])
WEIGHTS = np.array([0.25] * 4 + [1] * 16) / 17
FIRST_ROUNDS = 20  # before which the asymptotic method concludes nothing
# The precision of its prior on the mean, in units of the variance. With less, it trusts early, skewed samples too much.
PRIOR_ROUNDS = 40


class Method(Protocol):
    """A way to weigh the evidence about a mean."""

    @property
    def name(self) -> str: ...

    def of_differences(self) -> "Method":
        """The same method, for differences between two such values."""

    def log_evidence(self, values: Array, mean: float, sign: int = 1) -> Array:
        """After each round, that the true mean is above `mean`; with sign -1, below. Leading axes are kept."""

    def interval(self, values: Array, alpha: float = ALPHA) -> Interval:
        """The means that no round so far has ruled out."""


@dataclass(frozen=True)
class Betting:
    """For bounded values, and exact: a mixture of constant bets against the hypothesis.

    It bets on each case's episode apart. That is valid for cases with unequal means, because a product of numbers
    with a given sum is largest where they are equal. Cases that share their seeds get one bet, on their mean.
    """

    low: float = 0.0
    high: float = 1.0
    shared_seeds: bool = False
    name = "betting"

    def of_differences(self) -> "Betting":
        return Betting(self.low - self.high, self.high - self.low, self.shared_seeds)

    def log_evidence(self, values: Array, mean: float, sign: int = 1) -> Array:
        if self.shared_seeds:
            values = np.nanmean(values, axis=-1, keepdims=True)
        worst_loss = max(mean - self.low if sign > 0 else self.high - mean, 1e-12 * (self.high - self.low))
        gains = np.nan_to_num(sign * (values - mean) / worst_loss)
        log_capitals = np.log1p(gains[..., None] * STAKES).sum(axis=-2).cumsum(axis=-2)
        largest = log_capitals.max(axis=-1)
        return np.asarray(largest + np.log(np.exp(log_capitals - largest[..., None]) @ WEIGHTS))

    def interval(self, values: Array, alpha: float = ALPHA) -> Interval:
        from scipy.optimize import brentq

        def excess(mean: float, sign: int) -> float:
            return float(self.log_evidence(values, mean, sign).max()) - math.log(2 / alpha)

        limits, estimate = [], float(np.clip(np.nanmean(values), self.low, self.high))
        for sign, bound in ((1, self.low), (-1, self.high)):
            if excess(bound, sign) <= 0:
                limits.append(bound)
            elif excess(estimate, sign) >= 0:  # an interval always holds its estimate
                limits.append(estimate)
            else:
                limits.append(brentq(excess, bound, estimate, (sign,), xtol=1e-9 * (self.high - self.low)))
        return list(map(float, limits))


class Asymptotic:
    """For values with no known bounds: a t-test on the rounds' means, mixed over a normal prior on the effect.

    It is exact for normal values, and holds for others once the rounds are many enough to show their rare outcomes.
    """

    name = "asymptotic"

    def of_differences(self) -> "Asymptotic":
        return self

    def log_evidence(self, values: Array, mean: float, sign: int = 1) -> Array:
        """The test is two-sided, so each side has twice its evidence."""
        rounds, estimates, variances = _running_moments(values)
        gaps, share = sign * (estimates - mean), PRIOR_ROUNDS / (rounds + PRIOR_ROUNDS)
        is_in_favour = (gaps > 0) & (rounds >= FIRST_ROUNDS)
        with np.errstate(all="ignore"):
            explained = gaps**2 / (gaps**2 + variances)
            two_sided = (np.log(share) - rounds * np.log1p(-(1 - share) * explained)) / 2
        return np.where(is_in_favour, two_sided + math.log(2), -np.inf)

    def interval(self, values: Array, alpha: float = ALPHA) -> Interval:
        rounds, estimates, variances = _running_moments(values)
        share = PRIOR_ROUNDS / (rounds + PRIOR_ROUNDS)
        explained = (1 - (alpha**2 * share) ** (1 / rounds)) / (1 - share)  # at which the evidence is 1 / alpha
        if not (counts := (rounds >= FIRST_ROUNDS) & (explained < 1)).any():
            return None
        margins = np.sqrt(variances[counts] * explained[counts] / (1 - explained[counts]))
        low, high = (estimates[counts] - margins).max(), (estimates[counts] + margins).min()
        return [float(min(low, estimates[-1])), float(max(high, estimates[-1]))]


def _running_moments(values: Array) -> tuple[Array, Array, Array]:
    """After each round: how many there are, and the mean and the variance of their means."""
    means = np.nanmean(values, axis=-1)
    rounds, shifted = np.arange(1, means.shape[-1] + 1), means - means[..., :1]
    centres = shifted.cumsum(axis=-1) / rounds
    return rounds, centres + means[..., :1], np.maximum((shifted**2).cumsum(axis=-1) / rounds - centres**2, 0)


def method_for(bounds: Any, shared_seeds: bool) -> Method:
    return Betting(bounds[0], bounds[1], shared_seeds) if bounds else Asymptotic()


def p_value(method: Method, values: Array, mean: float = 0.0) -> float:
    """Two-sided. It is below alpha once some round has ruled out `mean` at that level."""
    log_evidence = max(float(method.log_evidence(values, mean, sign).max()) for sign in (1, -1))
    return math.exp(min(0.0, math.log(2) - log_evidence))


def as_rounds(values: Array, indices: Array, cases: Array) -> Array:
    """Episodes' values as (rounds, cases), from each one's index in its case."""
    rows, columns = (np.unique(each, return_inverse=True)[1] for each in (indices, cases))
    table = np.full((rows.max() + 1, columns.max() + 1), np.nan)
    table[rows, columns] = values
    return table
