"""Aggregates over training seeds and tasks, as rliable defines them, with stratified bootstrap intervals.

Each is a function of the scores and their weights. A task's weights add up to the same, however many seeds it has,
and a resample is another row of weights.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rollcast.core.records import Array
from rollcast.core.statistics import ALPHA

RESAMPLES = 2000
Estimate = dict[str, Any]  # "value", and "interval", which is None unless every task has two seeds or more


class SeedScores:
    """One algorithm's normalised scores: for each task, one for each training seed."""

    def __init__(self, scores: Sequence[Array], strata: Sequence[Hashable], rng: np.random.Generator) -> None:
        """Tasks with the same stratum were played by the same policies, so their seeds are resampled together."""
        self._by_task, self._has_intervals = scores, min(map(len, scores)) > 1
        shares: dict[Hashable, Array] = {}
        for own, stratum in zip(scores, strata, strict=True):
            if stratum not in shares:
                equal = np.full(len(own), 1 / len(own))
                resamples = rng.multinomial(len(own), equal, RESAMPLES if self._has_intervals else 0) / len(own)
                shares[stratum] = np.vstack([equal, resamples])  # the first row gives the estimate itself
        self._task_weights = [shares[stratum] for stratum in strata]
        self._scores, self._weights = np.concatenate(scores), np.hstack(self._task_weights) / len(scores)

    def mean(self) -> Estimate:
        return _estimate(self._weights @ self._scores)

    def median(self) -> Estimate:
        """Of the tasks' means."""
        means = [weights @ scores for weights, scores in zip(self._task_weights, self._by_task, strict=True)]
        return _estimate(np.median(means, axis=0))

    def iqm(self) -> Estimate:
        """The mean of the middle half. As in SciPy, the number that is cut from each end is rounded down."""
        order, cut = np.argsort(self._scores), len(self._scores) // 4 / len(self._scores)
        kept = np.diff(self._weights[:, order].cumsum(axis=1).clip(cut, 1 - cut), axis=1, prepend=cut)
        return _estimate(kept @ self._scores[order] / (1 - 2 * cut))

    def optimality_gap(self) -> Estimate:
        """How far the scores fall short of 1, on average."""
        return _estimate(self._weights @ np.maximum(1 - self._scores, 0))

    def profile(self, thresholds: Array) -> list[Estimate]:
        """For each threshold, the share of scores above it."""
        return list(map(_estimate, (self._weights @ (self._scores[:, None] > thresholds)).T))

    @property
    def tasks(self) -> list[tuple[Array, Array]]:
        """The scores and the weights of each."""
        return list(zip(self._by_task, self._task_weights, strict=True))

    def probability_of_improvement(self, other: "SeedScores") -> Estimate:
        """That a seed of this algorithm beats one of the other on a task, with ties as halves."""
        rows = None if self._has_intervals and len(other.tasks[0][1]) > 1 else 1
        by_task = []
        for (own, own_weights), (theirs, their_weights) in zip(self.tasks, other.tasks, strict=True):
            wins = (np.sign(own[:, None] - theirs) + 1) / 2
            by_task.append((own_weights[:rows] @ wins * their_weights[:rows]).sum(axis=1))
        return _estimate(np.mean(by_task, axis=0))


def _estimate(values: Array) -> Estimate:
    """The first value is the estimate, and the others are its resamples."""
    interval = np.quantile(values[1:], [ALPHA / 2, 1 - ALPHA / 2]).round(12).tolist() if len(values) > 1 else None
    return {"value": round(float(values[0]), 12), "interval": interval}
