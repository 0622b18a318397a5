"""Finds where, in the varied values, the success rate is below a threshold.

A region has an interval or a set of values for some of the keys. The one that is sought has the most failures beyond
those that the threshold allows, so its edges lie where the rate crosses the threshold.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rollcast.data.records import Array
from rollcast.stats.intervals import ALPHA

MOST_REGIONS, MOST_PASSES = 3, 8
MOST_PAIRED_KEYS, COARSE_BINS = 6, 4  # for the places where the search starts
LIMIT_COST = 1.5  # in log-likelihood. It keeps false regions to about 5% where the rate is at the threshold everywhere


class Between(NamedTuple):
    """A part of a range, as positions from 0 to 1. An end that is not bounded is infinite."""

    low: float = -math.inf
    high: float = math.inf


Bound = Between | frozenset[float]  # the second is the positions of some of a list's values
Bounds = dict[str, Bound]  # by key


class Region(NamedTuple):
    """Where episodes fail, apart from those in earlier regions."""

    bounds: Bounds
    is_clear: bool  # chance would hardly give such a region, even though it was searched for


def find_regions(
    positions: Mapping[str, Array], listed: Collection[str], succeeded: Array, seeds: Array, threshold: float
) -> Iterator[Region]:
    """The worst first. Only the first may be unclear. `seeds` are equal for episodes that are not independent."""
    left = np.ones(len(succeeded), bool)
    for place in range(MOST_REGIONS):
        remaining = {key: each[left] for key, each in positions.items()}
        search = _Search(remaining, listed, succeeded[left], seeds[left], threshold)
        if (bounds := search.best()) is None:
            return
        is_clear = search.is_clear(bounds)
        if is_clear or not place:
            yield Region(bounds, is_clear)
        if not is_clear:
            return
        left &= ~are_inside(positions, bounds)


def are_inside(positions: Mapping[str, Array], bounds: Bounds) -> Array:
    inside = np.ones(len(next(iter(positions.values()))), bool)
    for key, bound in bounds.items():
        own = positions[key]
        inside &= (bound.low <= own) & (own < bound.high) if isinstance(bound, Between) else np.isin(own, list(bound))
    return inside


def _without(bounds: Bounds, key: str) -> Bounds:
    return {other: bound for other, bound in bounds.items() if other != key}


class _Search:
    """Improves one key's bound at a time, from several starts."""

    def __init__(
        self, positions: Mapping[str, Array], listed: Collection[str], succeeded: Array, seeds: Array, threshold: float
    ) -> None:
        self._positions, self._listed, self._succeeded, self._seeds = positions, listed, succeeded, seeds
        self._threshold = min(max(threshold, 1e-3), 1 - 1e-3)
        self._shortfalls = self._threshold - succeeded
        # What a bound must add to the log-likelihood, for having been chosen among so many (as in the BIC).
        self._costs = {key: math.log(max(1, len(np.unique(each)))) / 2 for key, each in positions.items()}

    def best(self) -> Bounds | None:
        if self._succeeded.all():
            return None
        simplified = (self._simplified(self._improved(start)) for start in self._starts())
        bounds = max(simplified, key=self._shortfall)
        return self._narrowed(bounds) if self._shortfall(bounds) > 0 else None

    def _shortfall(self, bounds: Bounds) -> float:
        return float(self._shortfalls[are_inside(self._positions, bounds)].sum())

    def _starts(self) -> Iterator[Bounds]:
        """Each key's best bound, and each pair's worst cell: two keys can do together what neither does alone."""
        alone = {key: self._with_best_bound({}, key) for key in self._positions}
        yield from alone.values()
        parts = [Between(low, high) for low, high in itertools.pairwise(np.linspace(0, 1, COARSE_BINS + 1))]
        keys = sorted(alone, key=lambda key: -abs(self._trend(key)))[:MOST_PAIRED_KEYS]
        for first, second in itertools.combinations(keys, 2):
            cells: list[Bounds] = [{first: one, second: other} for one, other in itertools.product(parts, parts)]
            yield max(cells, key=self._shortfall)

    def _trend(self, key: str) -> float:
        return float((self._positions[key] - 0.5) @ (self._succeeded - self._succeeded.mean()))

    def _improved(self, bounds: Bounds) -> Bounds:
        for _ in range(MOST_PASSES):
            before = bounds
            for key in dict.fromkeys([*bounds, *self._positions]):
                bounds = self._with_best_bound(bounds, key)
            if bounds == before:
                break
        return bounds

    def _with_best_bound(self, bounds: Bounds, key: str) -> Bounds:
        others = _without(bounds, key)
        inside = are_inside(self._positions, others)
        levels, places = np.unique(self._positions[key][inside], return_inverse=True)
        shortfalls = np.bincount(places, self._shortfalls[inside]).round(9)  # a level at the threshold falls short by 0
        if not (shortfalls > 0).any() or (shortfalls > 0).all():
            return others
        if key in self._listed:
            return others | {key: frozenset(levels[shortfalls > 0].tolist())}
        totals = np.concatenate([[0], shortfalls.cumsum()])
        stop = int((totals - np.minimum.accumulate(totals)).argmax())
        edges = np.concatenate([[-math.inf], (levels[1:] + levels[:-1]) / 2, [math.inf]])
        bound = Between(float(edges[totals[:stop].argmin()]), float(edges[stop]))
        return others if bound == Between() else others | {key: bound}

    def _simplified(self, bounds: Bounds) -> Bounds:
        """Drops each limit that leaves out only episodes much like those inside, the least needed first."""
        while wider := list(self._wider(bounds)):
            need, widest = min(((self._need(bounds, *each), each[1]) for each in wider), key=lambda pair: pair[0])
            if need > 0 or self._shortfall(widest) <= 0:
                break
            bounds = widest
        return bounds

    def _narrowed(self, bounds: Bounds) -> Bounds:
        """Leaves out a list's values that are near the threshold, where the others are clearly worse."""
        for key in self._listed:
            for _ in np.unique(self._positions[key]):  # bounded, since simplifying can bring a value back
                levels = np.unique(self._positions[key][are_inside(self._positions, bounds)]).tolist()
                if len(levels) < 2:
                    break
                best = min(levels, key=lambda level: self._shortfall(bounds | {key: frozenset([level])}))
                narrower = bounds | {key: frozenset(levels) - {best}}
                if self.is_clear(bounds | {key: frozenset([best])}) or self._need(narrower, key, bounds) <= 0:
                    break
                bounds = self._simplified(narrower)
        return bounds

    def _wider(self, bounds: Bounds) -> Iterator[tuple[str, Bounds]]:
        for key, bound in bounds.items():
            if isinstance(bound, Between) and math.isfinite(bound.high - bound.low):
                yield key, bounds | {key: Between(low=bound.low)}
                yield key, bounds | {key: Between(high=bound.high)}
            else:
                yield key, _without(bounds, key)

    def _need(self, bounds: Bounds, key: str, wider: Bounds) -> float:
        inside = are_inside(self._positions, bounds)
        both = are_inside(self._positions, wider)
        rate = float(self._succeeded[both].mean()) if both.any() else 0.0
        evidence = sum(part.sum() * self._divergence(part, rate) for part in (inside, both & ~inside))
        return float(evidence + math.log(ALPHA) - self._costs[key])

    def is_clear(self, bounds: Bounds) -> bool:
        """A region needs more evidence the more others like it there are: if it is small, or has many limits."""
        inside = are_inside(self._positions, bounds)
        evidence = len(np.unique(self._seeds[inside])) * self._divergence(inside, self._threshold)
        others = math.comb(len(self._positions), len(bounds)) / inside.mean()
        return evidence > math.log(others / ALPHA) + LIMIT_COST * len(list(self._wider(bounds)))

    def _divergence(self, part: Array, rate: float) -> float:
        """The log-likelihood that each episode of the part gains if it has the part's own rate, and not this one."""
        own = float(self._succeeded[part].mean()) if part.any() else rate
        return sum(p * math.log(p / q) for p, q in ((own, rate), (1 - own, 1 - rate)) if p)
