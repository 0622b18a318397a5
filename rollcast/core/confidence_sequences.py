"""Anytime-valid tests and intervals for a mean. They hold however often one looks, and wherever one stops.

Values come as an array of (rounds, cases), with NaN where an episode is missing. The mean is the average over cases.
*Evidence* is an e-process: if its hypothesis is false, the chance that it ever reaches 1 / alpha is at most alpha.
"""

import math
from dataclasses import dataclass

import numpy as np

from rollcast.core.records import Array
from rollcast.core.statistics import ALPHA, Interval, between

# The shares of its capital that each bet stakes. The four smallest matter only after many thousands of episodes.
STAKES = np.concatenate([[5e-5, 2e-4, 6e-4, 2e-3], ((np.arange(16) + 0.5) / 16) ** 1.5])
WEIGHTS = np.array([0.25] * 4 + [1] * 16) / 17


@dataclass(frozen=True)
class Betting:
    """For bounded values, and exact: a mixture of constant bets against the hypothesis.

    It bets on each case's episode apart. That is valid for cases with unequal means, because a product of numbers
    with a given sum is largest where they are equal. Cases that share their seeds get one bet, on their mean.
    """

    low: float = 0.0
    high: float = 1.0
    shared_seeds: bool = False

    def of_differences(self) -> "Betting":
        """For differences between two such values."""
        return Betting(self.low - self.high, self.high - self.low, self.shared_seeds)

    def log_evidence(self, values: Array, mean: float, sign: int = 1) -> Array:
        """After each round, that the true mean is above `mean`; with sign -1, below. Leading axes are kept."""
        if self.shared_seeds:
            values = np.nanmean(values, axis=-1, keepdims=True)
        worst_loss = max(mean - self.low if sign > 0 else self.high - mean, 1e-12 * (self.high - self.low))
        gains = np.nan_to_num(sign * (values - mean) / worst_loss)
        log_capitals = np.log1p(gains[..., None] * STAKES).sum(axis=-2).cumsum(axis=-2)
        largest = log_capitals.max(axis=-1)
        return np.asarray(largest + np.log(np.exp(log_capitals - largest[..., None]) @ WEIGHTS))

    def interval(self, values: Array, alpha: float = ALPHA) -> Interval:
        """The means that no round so far has ruled out."""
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
        return between(*limits)


def p_value(method: Betting, values: Array, mean: float = 0.0) -> float:
    """Two-sided. It is below alpha once some round has ruled out `mean` at that level."""
    log_evidence = max(float(method.log_evidence(values, mean, sign).max()) for sign in (1, -1))
    return math.exp(min(0.0, math.log(2) - log_evidence))


def as_rounds(values: Array, indices: Array, cases: Array) -> Array:
    """Episodes' values as (rounds, cases), from each one's index in its case."""
    rows, columns = (np.unique(each, return_inverse=True)[1] for each in (indices, cases))
    table = np.full((rows.max() + 1, columns.max() + 1), np.nan)
    table[rows, columns] = values
    return table
