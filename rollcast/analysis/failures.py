"""Which values go with failure: those that were recorded, and those of --vary."""

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast.analysis.counting import Counting, is_error, split_by_policy
from rollcast.analysis.estimates import Estimator
from rollcast.data.agents import RETURNS
from rollcast.data.entries import (
    Bin,
    BinMean,
    Condition,
    ErrorRegion,
    Mean,
    Region,
    ValueCurve,
    ValueMap,
    Varied,
    VariedPolicy,
)
from rollcast.data.groups import Group
from rollcast.data.records import UNKNOWN, Array
from rollcast.data.variation import Variation, shown_value
from rollcast.recording.ledger import Ledger
from rollcast.stats.intervals import rate_interval
from rollcast.stats.regions import Between, Bound, Bounds, are_inside, find_regions

MOST_EPISODES, MOST_VALUES = 50_000, 200  # a larger run is sampled evenly
BINS, CATEGORIES, PAIRED_VALUES = 10, 12, 24
MOST_SHOWN, MOST_PAIRS_SHOWN = 24, 6
ABSENT = -1
DEFAULT_THRESHOLD = 0.5
MOST_BINS, MOST_MAP_BINS, LEAST_IN_A_BIN, LEAST_IN_A_CELL = 16, 8, 12, 6
MOST_MAPS, MOST_CELLS = 6, 900
MOST_SEARCHED = 2**15  # episodes. The first ones are as evenly spread as all


@dataclass(frozen=True)
class Factor:
    """One value of every episode, sorted into bins."""

    name: str
    bins: Array  # (episodes,), or ABSENT
    labels: list[str]
    numbers: Array | None  # (episodes,), unless the bins are categories


def _factor(name: str, values: list[Any], bin_count: int = BINS) -> Factor:
    present = [value for value in values if value is not None]
    numeric = name != "worker" and all(type(value) in (int, float) for value in present)
    numbers = np.array(values, float) if numeric else None
    counts = Counter(present)
    if numbers is not None and len(counts) > CATEGORIES:
        edges = np.histogram_bin_edges(np.array(present, float), bin_count)
        bins = np.where(np.isnan(numbers), ABSENT, np.digitize(numbers, edges[1:-1]))
        shown = edges.round(1 - math.floor(math.log10(edges[1] - edges[0]))) + 0.0  # to a tenth of a bin or so
        return Factor(name, bins, [f"{low:.12g} to {high:.12g}" for low, high in itertools.pairwise(shown)], numbers)
    kept = [value for value, _ in counts.most_common(64 if name == "worker" else CATEGORIES)]
    kept.sort(key=lambda value: (isinstance(value, str), value))
    position = {value: place for place, value in enumerate(kept)}
    bins = np.array([ABSENT if value is None else position.get(value, len(kept)) for value in values])
    labels = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in kept]
    return Factor(name, bins, [*labels, "other"] if len(counts) > len(kept) else labels, numbers)


def count_by_bin(bins: Array, failed: Array, size: int = 0) -> tuple[Array, Array]:
    """Episodes and failures in each bin."""
    known = bins != ABSENT
    return np.bincount(bins[known], minlength=size), np.bincount(bins[known], failed[known], minlength=size)


def evidence(bins: Array, failed: Array) -> float:
    """By how many deviations the bins' failure rates differ more than chance would have them (chi-squared)."""
    episodes, failures = (each[count_by_bin(bins, failed)[0] > 0] for each in count_by_bin(bins, failed))
    rate, freedom = failures.sum() / max(1, episodes.sum()), len(episodes) - 1
    if freedom < 1 or rate in (0, 1):
        return 0.0
    return float(
        (((failures - rate * episodes) ** 2 / (episodes * rate * (1 - rate))).sum() - freedom) / math.sqrt(2 * freedom)
    )


class Failures:
    """Each episode's success, beside the values that may explain it."""

    def __init__(self, ledger: Ledger, counting: Counting) -> None:
        groups = counting.groups
        columns = defaultdict[str, dict[int, Any]](dict)
        counted = np.concatenate([counting.played[:0], *(counting.counted([group]) for group in groups.values())])
        cells = math.lcm(*(group.variation.cells for group in groups.values()))  # which take turns, episode by episode
        stride = next(each for each in itertools.count(len(counted) // MOST_EPISODES + 1) if math.gcd(each, cells) == 1)
        counted = counted[(counted["success"] != UNKNOWN) & (counted["episode"] % stride == 0)]
        successes = dict(counted[["episode", "success"]].tolist())
        outcomes = list[int]()
        pages = ledger.pages('worker, "group", info', f"episode % {stride} = 0")
        rows = (row for page in pages for row in page if row[0] in successes)
        for position, (episode, worker, group, info) in enumerate(rows):
            outcomes.append(successes[episode])
            values = {"worker": worker, "group": groups[group].name if len(groups) > 1 and group in groups else None}
            for name, value in (values | json.loads(info or "{}")).items():
                is_outcome = name.startswith(f"{RETURNS}/") and group in groups and groups[group].traits.agents
                if value is not None and not is_outcome and (name in columns or len(columns) < MOST_VALUES):
                    columns[name][position] = value
        self.failed = np.array([success != 1 for success in outcomes], bool)
        factors = [_factor(name, [column.get(n) for n in range(len(outcomes))]) for name, column in columns.items()]
        factors = [factor for factor in factors if len(factor.labels) > 1 or factor.name == "worker"]
        self.factors = sorted(factors, key=lambda factor: -evidence(factor.bins, self.failed))

    def pairs(self) -> list[tuple[Factor, Factor]]:
        """Pairs of numbers, the most telling first. Two can explain together what neither does alone."""
        quartiles = {
            factor.name: np.digitize(factor.numbers, np.nanquantile(factor.numbers, [0.25, 0.5, 0.75]))
            for factor in self.factors
            if factor.numbers is not None
        }
        numeric = [factor for factor in self.factors if factor.name in quartiles][:PAIRED_VALUES]
        pairs = itertools.combinations(numeric, 2)
        return sorted(
            pairs, key=lambda pair: -evidence(quartiles[pair[0].name] * 4 + quartiles[pair[1].name], self.failed)
        )

    def rates(self) -> dict[str, object]:
        """The failure rate by each value and by pairs of values, as JSON for the page."""
        values = [
            {"name": each.name} | self._rates_by_bin(each.bins, each.labels)
            for each in self.factors[:MOST_SHOWN]
            if len(each.labels) > 1
        ]
        pairs = []
        for x, y in (map(_with_half_the_bins, pair) for pair in self.pairs()[:MOST_PAIRS_SHOWN]):
            cells = np.where((x.bins == ABSENT) | (y.bins == ABSENT), ABSENT, y.bins * len(x.labels) + x.bins)
            axes = {"keys": [x.name, y.name], "columns": x.labels, "rows": y.labels}
            labels = [f"{x.name} {column}, {y.name} {row}" for row in y.labels for column in x.labels]
            pairs.append(axes | self._rates_by_bin(cells, labels))
        return {"episodes": len(self.failed), "failed": int(self.failed.sum()), "values": values, "pairs": pairs}

    def _rates_by_bin(self, bins: Array, labels: list[str]) -> dict[str, object]:
        rates = []
        counts, failures = count_by_bin(bins, self.failed, len(labels))
        for label, count, failed in zip(labels, counts.tolist(), failures.tolist(), strict=True):
            estimate = {"mean": failed / count, "interval": rate_interval(failed, count)} if count else {}
            rates.append({"label": label, "episodes": count, **estimate})
        return {"evidence": evidence(bins, self.failed), "bins": rates}


def _with_half_the_bins(factor: Factor) -> Factor:
    assert factor.numbers is not None
    return _factor(factor.name, [None if math.isnan(each) else each for each in factor.numbers.tolist()], BINS // 2)


def varied_results(estimator: Estimator, settings: Mapping[str, Any]) -> Varied | None:
    counting = estimator.counting
    if not (variation := next((group.variation for group in counting.groups.values()), None)):
        return None
    by_success = settings["measure"] != "return" and bool(counting.with_signal)
    measure = "success" if by_success else "return"
    policies = list[VariedPolicy]()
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

    def _estimate(self, chosen: Array) -> Mean:
        outcomes = self._outcomes[chosen]
        mean, interval = self._estimator.mean(outcomes, self._groups, self._measure)
        left_out = 0 if self._measure == "success" else int(is_error(outcomes).sum())
        return {"episodes": len(outcomes) - left_out, "errors": left_out, "mean": mean, "interval": interval}

    def _bins(self, key: str, wanted: float, most: int) -> list[Bin]:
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

    def curves(self) -> list[ValueCurve]:
        curves: list[ValueCurve] = []
        for key, positions in self._positions.items():
            bins = self._bins(key, self._rounds / LEAST_IN_A_BIN, MOST_BINS)
            numbers = bin_numbers(positions, len(bins))
            means: list[BinMean] = [{**each, **self._estimate(numbers == n)} for n, each in enumerate(bins)]
            curves.append({"key": key, "bins": means})
        return curves

    def maps(self) -> list[ValueMap]:
        maps: list[ValueMap] = []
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

    def regions(self, threshold: float) -> Iterator[Region]:
        succeeded, seeds = self._outcomes["success"] == 1, self._estimator.seed_numbers(self._outcomes[:MOST_SEARCHED])
        are_copies = any(group.number in self._estimator.dependent for group in self._groups)
        for bounds, is_clear, inside, elsewhere in self._search(succeeded, seeds, threshold):
            yield {
                "where": self._where(bounds),
                "episodes": int(inside.sum()),
                "success_rate": self._estimate(inside)["mean"],
                "success_rate_elsewhere": self._estimate(elsewhere)["mean"],
                "is_clear": is_clear and not are_copies,
            }

    def error_regions(self) -> Iterator[ErrorRegion]:
        """Where errors are clearly more frequent than overall."""
        has_result = ~is_error(self._outcomes)
        if has_result.all():
            return
        for bounds, is_clear, inside, _ in self._search(has_result, self._outcomes["index"], float(has_result.mean())):
            if is_clear and bounds:
                errors = int((inside & ~has_result).sum())
                yield {"where": self._where(bounds), "episodes": int(inside.sum()), "errors": errors}

    def _search(self, is_good: Array, seeds: Array, threshold: float) -> Iterator[tuple[Bounds, bool, Array, Array]]:
        """Each region comes with its episodes that no earlier one has, and with those that are then left."""
        searched, left = slice(MOST_SEARCHED), np.ones(len(is_good), bool)
        positions = {key: each[searched] for key, each in self._positions.items()}
        for region in find_regions(positions, self._variation.lists, is_good[searched], seeds[searched], threshold):
            inside = left & are_inside(self._positions, region.bounds)
            left = left & ~inside
            yield region.bounds, region.is_clear, inside, left

    def _where(self, bounds: Bounds) -> dict[str, Condition]:
        return {key: self._described(key, bounds[key]) for key in self._positions if key in bounds}

    def _described(self, key: str, bound: Bound) -> Condition:
        if not isinstance(bound, Between):
            return [self._variation.value(key, position) for position in sorted(bound)]
        ends = (self._rounded(key, self._variation.value(key, end)) if math.isfinite(end) else None for end in bound)
        return dict(zip(("low", "high"), ends, strict=True))
