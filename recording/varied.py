"""The part "varied" of a summary: each policy's results against the values of --vary."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollcast.core.groups import Group
from rollcast.core.records import UNKNOWN, Array
from rollcast.core.regions import Between, Bound, Bounds, are_inside, find_regions
from rollcast.core.variation import Variation, shown_value
from rollcast.recording.counting import is_error, split_by_policy
from rollcast.recording.results import Estimator

DEFAULT_THRESHOLD = 0.5
MOST_BINS, MOST_MAP_BINS, LEAST_IN_A_BIN, LEAST_IN_A_CELL = 16, 8, 12, 6
MOST_MAPS, MOST_CELLS = 6, 900
MOST_SEARCHED = 2**15  # episodes. The first ones are as evenly spread as all


def varied_results(estimator: Estimator, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    counting = estimator.counting
    if not (variation := next((group.variation for group in counting.groups.values()), None)):
        return None
    by_success = settings["measure"] != "return" and bool(counting.with_signal)
    measure, policies = "success" if by_success else "return", []
    threshold = DEFAULT_THRESHOLD if settings["min_success"] is None else settings["min_success"]
    for label, own in split_by_policy(counting.groups.values()).items():
        played = counting.counted(own)
        played = played[played["success"] != UNKNOWN] if by_success else played
        if not is_error(played).all():
            results = _PolicyResults(variation, played, own, estimator, measure)
            regions = list(results.regions(threshold)) if by_success else []
            policies.append(
                {
                    "name": label,
                    "curves": results.curves(),
                    "maps": results.maps(),
                    "regions": regions,
                    "error_regions": list(results.error_regions()),
                }
            )
    if not policies:
        return None
    cells_played = len(np.unique(counting.played["index"] % variation.cells))
    return {
        "measure": measure,
        "threshold": threshold if by_success else None,
        "cells": variation.cells,
        "cells_played": cells_played,
        "policies": policies,
    }


def bin_numbers(positions: Array, count: int) -> Array:
    return (positions * count).astype(int)


class _PolicyResults:
    """One policy's episodes, over all its cases."""

    def __init__(
        self, variation: Variation, outcomes: Array, groups: list[Group], estimator: Estimator, measure: str
    ) -> None:
        self._variation, self._groups, self._estimator, self._measure = variation, groups, estimator, measure
        self._outcomes = outcomes[np.lexsort((outcomes["group"], outcomes["index"]))]
        self._positions = variation.positions(self._outcomes["index"])
        self._rounds = len(np.unique(self._outcomes["index"] // variation.cells))

    def _estimate(self, chosen: Array) -> dict[str, Any]:
        outcomes = self._outcomes[chosen]
        mean, interval = self._estimator.mean(outcomes, self._groups, self._measure)
        left_out = 0 if self._measure == "success" else int(is_error(outcomes).sum())
        return {"episodes": len(outcomes) - left_out, "errors": left_out, "mean": mean, "interval": interval}

    def _bins(self, key: str, wanted: float, most: int) -> list[dict[str, Any]]:
        """A range gets a power of two, since a Sobol sequence fills those evenly."""
        if key in self._variation.lists:
            return [{"label": shown_value(value), "value": value} for value in self._variation.lists[key]]
        count = 2 ** int(math.log2(min(max(wanted, 2), most)))
        edges = [self._variation.value(key, place / count) for place in range(count + 1)]
        return [
            {"label": f"{self._rounded(key, low):g} to {self._rounded(key, high):g}", "low": low, "high": high}
            for low, high in itertools.pairwise(edges)
        ]

    def _rounded(self, key: str, value: float) -> float:
        """To about a thousandth of the range."""
        width = self._variation.by_key[key]["high"] - self._variation.by_key[key]["low"]
        return round(value, 2 - math.floor(math.log10(width))) + 0.0

    def curves(self) -> list[dict[str, Any]]:
        curves = []
        for key, positions in self._positions.items():
            bins = self._bins(key, self._rounds / LEAST_IN_A_BIN, MOST_BINS)
            numbers = bin_numbers(positions, len(bins))
            curves.append({"key": key, "bins": [each | self._estimate(numbers == n) for n, each in enumerate(bins)]})
        return curves

    def maps(self) -> list[dict[str, Any]]:
        """For each pair of keys: the rows go by the second key, and the columns by the first."""
        maps = []
        for keys in itertools.islice(itertools.combinations(self._positions, 2), MOST_MAPS):
            ranges = max(1, sum(key in self._variation.ranges for key in keys))
            wanted = (self._rounds / LEAST_IN_A_CELL) ** (1 / ranges)
            columns, rows = ([each["label"] for each in self._bins(key, wanted, MOST_MAP_BINS)] for key in keys)
            if len(columns) * len(rows) <= MOST_CELLS:
                across = bin_numbers(self._positions[keys[0]], len(columns))
                down = bin_numbers(self._positions[keys[1]], len(rows))
                cells = [
                    [self._estimate((across == x) & (down == y)) for x in range(len(columns))] for y in range(len(rows))
                ]
                maps.append({"keys": list(keys), "columns": columns, "rows": rows, "cells": cells})
        return maps

    def regions(self, threshold: float) -> Iterator[dict[str, Any]]:
        searched = self._outcomes[:MOST_SEARCHED]
        positions = {key: each[:MOST_SEARCHED] for key, each in self._positions.items()}
        succeeded, seeds = searched["success"] == 1, self._estimator.seed_numbers(searched)
        left = np.ones(len(self._outcomes), bool)
        are_copies = any(group.number in self._estimator.dependent for group in self._groups)
        for region in find_regions(positions, self._variation.lists, succeeded, seeds, threshold):
            inside = left & are_inside(self._positions, region.bounds)
            left &= ~inside
            yield {
                "where": self._where(region.bounds),
                "episodes": int(inside.sum()),
                "success_rate": self._estimate(inside)["mean"],
                "success_rate_elsewhere": self._estimate(left)["mean"],
                "is_clear": region.is_clear and not are_copies,
            }

    def error_regions(self) -> Iterator[dict[str, Any]]:
        """Where errors are clearly more frequent than overall."""
        indices, has_result, positions = self._outcomes["index"], ~is_error(self._outcomes), self._positions
        if has_result.all():
            return
        searched = slice(MOST_SEARCHED)
        first_positions, seeds = {key: each[searched] for key, each in positions.items()}, indices[searched]
        left, lists = np.ones(len(indices), bool), self._variation.lists
        for region in find_regions(first_positions, lists, has_result[searched], seeds, float(has_result.mean())):
            inside = left & are_inside(positions, region.bounds)
            left &= ~inside
            if region.is_clear and region.bounds:
                errors = int((inside & ~has_result).sum())
                yield {"where": self._where(region.bounds), "episodes": int(inside.sum()), "errors": errors}

    def _where(self, bounds: Bounds) -> dict[str, Any]:
        return {key: self._described(key, bounds[key]) for key in self._positions if key in bounds}

    def _described(self, key: str, bound: Bound) -> Any:
        if not isinstance(bound, Between):
            return [self._variation.value(key, position) for position in sorted(bound)]
        ends = (self._rounded(key, self._variation.value(key, end)) if math.isfinite(end) else None for end in bound)
        return dict(zip(("low", "high"), ends, strict=True))
