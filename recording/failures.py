"""Which recorded values go with failure. Names and ranges come from the ledger alone."""

import itertools
import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast.core.agents import RETURNS
from rollcast.core.records import UNKNOWN, Array
from rollcast.core.statistics import rate_interval
from rollcast.recording.counting import Counting
from rollcast.recording.ledger import Ledger

MOST_EPISODES, MOST_VALUES = 50_000, 200  # a larger run is sampled evenly
BINS, CATEGORIES, PAIRED_VALUES = 10, 12, 24
MOST_SHOWN, MOST_PAIRS_SHOWN = 24, 6
ABSENT = -1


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
        edges = np.histogram_bin_edges(present, bin_count)
        bins = np.where(np.isnan(numbers), ABSENT, np.digitize(numbers, edges[1:-1]))
        shown = edges.round(1 - math.floor(math.log10(edges[1] - edges[0]))) + 0.0  # to a tenth of a bin or so
        return Factor(name, bins, [f"{low:g} to {high:g}" for low, high in itertools.pairwise(shown)], numbers)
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
        groups, columns = counting.groups, defaultdict[str, dict[int, Any]](dict)
        counted = np.concatenate([counting.played[:0], *(counting.counted([group]) for group in groups.values())])
        stride = len(counted) // MOST_EPISODES + 1
        counted = counted[(counted["success"] != UNKNOWN) & (counted["episode"] % stride == 0)]
        successes, outcomes = dict(counted[["episode", "success"]].tolist()), list[int]()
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
        self.known = bool(outcomes)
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

    def rates(self) -> dict[str, Any]:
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

    def _rates_by_bin(self, bins: Array, labels: list[str]) -> dict[str, Any]:
        rates, (counts, failures) = [], count_by_bin(bins, self.failed, len(labels))
        for label, count, failed in zip(labels, counts.tolist(), failures.tolist(), strict=True):
            estimate = {"mean": failed / count, "interval": rate_interval(failed, count)} if count else {}
            rates.append({"label": label, "episodes": count, **estimate})
        return {"evidence": evidence(bins, self.failed), "bins": rates}


def _with_half_the_bins(factor: Factor) -> Factor:
    assert factor.numbers is not None
    return _factor(factor.name, [None if math.isnan(each) else each for each in factor.numbers.tolist()], BINS // 2)
