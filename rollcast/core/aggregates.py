"""Aggregates over training seeds and tasks, as rliable defines them, with stratified bootstrap intervals.

Each is a function of the scores and their weights. A task's weights add up to the same, however many seeds it has,
and a resample is another row of weights.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rollcast.core.records import Array
from rollcast.core.statistics import around

RESAMPLES = 2000
LEAST_SEEDS_FOR_SHARES = 10  # a share of fewer scores moves in steps that the bootstrap cannot resolve
Estimate = dict[str, Any]  # "value", and "interval", which is None where a task has too few seeds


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
        self._scores, self._weights = np.concatenate(scores), np.hstack(self._task_weights) / len(scores)

    def mean(self) -> Estimate:
        return _estimate(self._weights @ self._scores, self.seeds)

    def median(self) -> Estimate:
        """Of the tasks' means."""
        means = [weights @ scores for weights, scores in zip(self._task_weights, self._by_task, strict=True)]
        return _estimate(np.median(means, axis=0), self.seeds)

    def iqm(self) -> Estimate:
        """The mean of the middle half. As in SciPy, the number that is cut from each end is rounded down."""
        order, cut = np.argsort(self._scores), len(self._scores) // 4 / len(self._scores)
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
