"""Anytime-valid tests and intervals, and when --until-decided stops by them.

Values come as an array of (rounds, cases), with NaN where an episode is missing. The mean is the average over cases.
*Evidence* is an e-process: if its hypothesis is false, the chance that it ever reaches 1 / alpha is at most alpha.

A *round* is the episode with one index, in every case, of every policy that remains. Rounds are played in *blocks*,
whose ends depend on nothing but the number of cases. So the same episodes are played at any number of workers.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from rollcast.data.entries import Interval
from rollcast.data.records import Array
from rollcast.stats.intervals import ALPHA, between

# The shares of its capital that each bet stakes. The four smallest matter only after many thousands of episodes.
STAKES = np.concatenate([[5e-5, 2e-4, 6e-4, 2e-3], ((np.arange(16) + 0.5) / 16) ** 1.5])
WEIGHTS = np.array([0.25] * 4 + [1] * 16) / 17
LEAST_IN_BLOCK = 16  # episodes of each policy
Outcome = Literal["winner", "above", "below", "narrow"]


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

        limits = []
        estimate = float(np.clip(np.nanmean(values), self.low, self.high))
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


class Defeat(NamedTuple):
    """The round after which a policy was clearly worse than another, and that other."""

    rounds: int
    by: int


@dataclass(frozen=True)
class Progress:
    """What the rounds so far show. Policies are named by their places."""

    rounds: int  # the number of rounds that were used
    outcome: Outcome | None = None
    defeats: Mapping[int, Defeat] = field(default_factory=dict)


def block_ends(cases: int, most_rounds: int) -> Iterator[int]:
    """Blocks grow by a quarter, so that long runs keep many workers busy, and play at most a quarter too much."""
    end = 0
    while end < most_rounds:
        end = min(most_rounds, end + max(-(-LEAST_IN_BLOCK // cases), end // 4))
        yield end


def choose_best(values: Sequence[Array], method: Betting, most_rounds: int) -> Progress:
    """Drops each policy once one that remains is clearly better. `values` are each policy's (rounds, cases).

    Every ordered pair has its own test, at Bonferroni's share of the error rate.
    """
    count, method = len(values), method.of_differences()
    needed = math.log(count * (count - 1) / ALPHA)
    defeats, used = dict[int, Defeat](), 0
    for block_end in block_ends(values[0].shape[1], most_rounds):
        while used < block_end:
            remaining = [place for place in range(count) if place not in defeats]
            if (end := min(block_end, *(len(values[place]) for place in remaining))) <= used:
                return Progress(used, None, defeats)
            played = np.stack([values[place][:end] for place in remaining])
            # By loser, winner and new round.
            evidence = np.stack([method.log_evidence(played - own, 0.0)[:, used:] for own in played])
            for offset in np.flatnonzero((evidence >= needed).any(axis=(0, 1))).tolist():
                is_in = np.array([place not in defeats for place in remaining])
                against = np.where(is_in, evidence[:, :, offset], -np.inf)
                for loser in np.flatnonzero(is_in & (against.max(axis=1) >= needed)):
                    defeats[remaining[loser]] = Defeat(used + offset + 1, remaining[against[loser].argmax()])
                if len(defeats) == count - 1:
                    return Progress(used + offset + 1, "winner", defeats)
            used = end
    return Progress(used, None, defeats)


def settle(values: Array, method: Betting, most_rounds: int, threshold: float | None, width: float | None) -> Progress:
    """For one policy: until its mean is clearly above or below the threshold, or its interval is narrow enough."""
    values, found = values[:most_rounds], list[Progress]()
    sides: dict[Outcome, int] = {"above": 1, "below": -1}
    for outcome, sign in sides.items():
        if threshold is not None and len(values):
            is_clear = method.log_evidence(values, threshold, sign) >= math.log(2 / ALPHA)
            found += [Progress(int(place) + 1, outcome) for place in np.flatnonzero(is_clear)[:1]]
    # Only at the blocks' ends: an interval is costly, and the whole block is played in any case.
    for end in block_ends(values.shape[1], most_rounds):
        if width and end <= len(values) and (limits := method.interval(values[:end])) and np.ptp(limits) <= width:
            found.append(Progress(end, "narrow"))
            break
    return min(found, key=lambda progress: progress.rounds, default=Progress(len(values)))
