"""B minus A, in success and in return: over all episodes, in each case, and averaged over the cases."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rollcast.analysis.counting import has_stopped_early, split_by, where
from rollcast.analysis.decision import shares_seeds
from rollcast.data.entries import CaseChanges, Change, Changes, Interval, MilestoneChange, Winner
from rollcast.data.layout import same_reward
from rollcast.data.milestones import passed
from rollcast.data.records import Array
from rollcast.stats import intervals
from rollcast.stats.intervals import (
    ALPHA,
    clustered_mean_interval,
    design_effect,
    difference_interval,
    has_too_many_errors,
    mean_interval,
)
from rollcast.stats.stopping import Betting, as_rounds, p_value
from rollcast.tools.compare.sides import Side, keys_of

OfEach = tuple[Array, Array]  # A's, and B's
Bounds = Sequence[float] | None  # the lowest and the highest value that is possible


@dataclass(frozen=True)
class Samples:
    """The episodes of each side that are compared. If they are paired, partners are in the same rows."""

    sides: tuple[Side, Side]
    outcomes: OfEach
    is_paired: bool

    @classmethod
    def of(cls, a: Side, b: Side) -> "Samples":
        pairs = cls((a, b), _partners(a.outcomes, b.outcomes), True)
        return pairs if pairs.finished.has_both else cls((a, b), (a.outcomes, b.outcomes), False)

    @property
    def has_both(self) -> bool:
        return all(self.counts)

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.outcomes[0]), len(self.outcomes[1])

    @functools.cached_property
    def errors(self) -> OfEach:
        """Whether each episode is one."""
        a, b = self.values("return")
        return np.isnan(a), np.isnan(b)

    @functools.cached_property
    def finished(self) -> "Samples":
        """Without the errors, and without their partners."""
        a, b = self.errors
        return self._where((~(a | b),) * 2 if self.is_paired else (~a, ~b))

    @functools.cached_property
    def with_signal(self) -> "Samples":
        """Without the cases in which neither side has a success signal."""
        cases = list(map(self.sides[0].texts.number, self.sides[0].cases_with_signal | self.sides[1].cases_with_signal))
        return self._where([np.isin(own, cases) for own in self.values("case")])

    def _where(self, is_kept: Sequence[Array]) -> "Samples":
        a, b = map(where, self.outcomes, is_kept)
        return replace(self, outcomes=(a, b))

    @property
    def has_too_many_errors(self) -> bool:
        return any(has_too_many_errors(len(own) - int(own.sum()), int(own.sum())) for own in self.errors)

    @property
    def has_intervals(self) -> bool:
        return not any(side.has_copies for side in self.sides)

    @property
    def stopped_early(self) -> bool:
        """Whether a run's length depends on its results, so that only anytime-valid intervals hold."""
        return any(has_stopped_early(side.run.description) for side in self.sides)

    @property
    def has_grid(self) -> bool:
        return any(group.variation.lists for side in self.sides for group in side.groups.values())

    @functools.cached_property
    def repeats_seeds(self) -> bool:
        """Whether episodes of a side share a seed by design, in a grid or across cases, and so may go together."""
        for side, own in zip(self.sides, self.outcomes, strict=True):
            cases = [case for case, group in side.groups.items() if self.has_grid or group.first_seed is not None]
            seeds = own["seed"][np.isin(own["case"], list(map(side.texts.number, cases)))]
            if _count_distinct(seeds) < len(seeds):
                return True
        return False

    def values(self, field: str) -> OfEach:
        return self.outcomes[0][field], self.outcomes[1][field]

    @functools.cached_property
    def by_case(self) -> dict[str, "Samples"]:
        """The cases that both sides have episodes in."""
        (a, b), texts = map(_by_case, self.outcomes), self.sides[0].texts
        return {texts[case]: replace(self, outcomes=(own, b[case])) for case, own in a.items() if case in b}

    def returns(self, alpha: float = ALPHA) -> Change:
        """Over the episodes that are no errors. "steady" is true where B is ahead or behind by the same in each."""
        if not self.finished.has_both:
            return Change(a=None, b=None, difference=None, low=None, high=None, steady=False)
        estimate = self.finished.returns_of_all(alpha)
        used, played = (sum(each.counts) // (1 + self.is_paired) for each in (self.finished, self))
        if used < played:
            estimate["extent"] = f"over {used:,} of {played:,} {'pairs' if self.is_paired else 'episodes'}"
        if self.has_too_many_errors:
            estimate.update({"low": None, "high": None, "steady": False})
        return estimate

    def returns_of_all(self, alpha: float) -> Change:
        a, b = self.values("return")
        if not self.repeats_seeds:
            interval = mean_interval(b - a, alpha) if self.is_paired else difference_interval(a, b, alpha)
        elif self.is_paired:
            interval = clustered_mean_interval(b - a, _seed_numbers(self.outcomes[0]), alpha)
        else:
            interval = difference_interval(_seed_means(a, self.outcomes[0]), _seed_means(b, self.outcomes[1]), alpha)
        if self.stopped_early:
            interval = self._anytime_estimate((a, b), self._return_range((a, b)), alpha)[0]
        low, high = interval if interval and self.has_intervals else (None, None)
        mean_a, mean_b = float(a.mean()), float(b.mean())
        # Values with no spread have no interval, but the sign test still holds.
        seeds = min(map(_count_distinct, self.values("seed")))
        is_steady = not interval and self.has_intervals and not self.stopped_early and 2 * 0.5**seeds < alpha
        is_steady = is_steady and not same_reward(mean_a, mean_b)
        return Change(a=mean_a, b=mean_b, difference=mean_b - mean_a, low=low, high=high, steady=is_steady)

    def success(self, alpha: float = ALPHA) -> Change | None:
        """Errors count as failures. None if no case has a signal."""
        return self.with_signal.rates(self.with_signal.values("success"), alpha) if self.with_signal.has_both else None

    def milestones(self) -> list[MilestoneChange]:
        """Those that both sides have, each estimated as the success rate is."""
        found = list[MilestoneChange]()
        for name in self.sides[0].milestones:
            if name in self.sides[1].milestones:
                bits = zip(self.values("milestones"), self.sides, strict=True)
                a, b = (passed(own, side.milestones[name]) for own, side in bits)
                found.append({"name": name, **self.rates((a, b), ALPHA)})
        return found

    def rates(self, values: OfEach, alpha: float) -> Change:
        a, b = values
        gained = lost = None
        if self.is_paired:
            gained, lost = int((b & ~a).sum()), int((a & ~b).sum())
            unit = self._design_effect(b.astype(float) - a, 0)
            _, low, high, p = intervals.paired(gained / unit, lost / unit, len(a) / unit, alpha)
            difference = (gained - lost) / len(a)
        else:
            counts = []
            for place, own in enumerate(values):
                unit = self._design_effect(2 * (own - own.mean()), place)
                counts.append((round(own.sum() / unit), round(len(own) / unit)))
            _, low, high, p = intervals.unpaired(counts[0], counts[1], alpha)
            difference = float(b.mean() - a.mean())
        estimate = Change(a=float(a.mean()), b=float(b.mean()), difference=difference, low=low, high=high)
        estimate.update({"gained": gained, "lost": lost, "p_value": p})
        if self.stopped_early:
            interval, estimate["p_value"] = self._anytime_estimate((a, b), (0, 1), alpha)
            estimate["low"], estimate["high"] = interval or (None, None)
        if not self.has_intervals:
            estimate.update({"low": None, "high": None, "p_value": None})
        return estimate

    def _design_effect(self, values: Array, place: int) -> float:
        return design_effect(values, _seed_numbers(self.outcomes[place])) if self.repeats_seeds else 1

    def _return_range(self, returns: OfEach) -> Bounds:
        """The bounds that a run was given, if both sides keep to them."""
        bounds = self.sides[0].settings["return_range"] or self.sides[1].settings["return_range"]
        return (
            bounds if bounds and all(bounds[0] <= each.min() and each.max() <= bounds[1] for each in returns) else None
        )

    def _anytime_estimate(self, values: OfEach, bounds: Bounds, alpha: float) -> tuple[Interval, float | None]:
        """The interval of the difference, and for pairs its p-value. Without bounds there is neither."""
        if not bounds:
            return None, None
        method = Betting(bounds[0], bounds[1], any(shares_seeds(side.groups.values()) for side in self.sides))
        tables = []
        for place, own in enumerate(self.outcomes):
            if self.has_grid:
                tables.append(_seed_means(values[place], own)[:, None])
                continue
            indices = (self.outcomes[0] if self.is_paired else own)["index"]
            tables.append(as_rounds(values[place].astype(float), indices, own["case"]))
        if self.is_paired:
            differences, method = tables[1] - tables[0], method.of_differences()
            return method.interval(differences, alpha), p_value(method, differences)
        a, b = (method.interval(table, alpha / 2) for table in tables)
        return [b[0] - a[1], b[1] - a[0]] if a and b else None, None


def _partners(a: Array, b: Array) -> OfEach:
    """The episodes of each that have one, in A's order."""
    if len(a) == len(b) and all((a[name] == b[name]).all() for name in ("seed", "case", "values")):
        return where(a, a["seed"] >= 0), where(b, b["seed"] >= 0)  # as two runs with the same settings are
    _, own, others = np.intersect1d(keys_of(a), keys_of(b), assume_unique=True, return_indices=True)
    order = np.argsort(own)
    order = order[a["seed"][own[order]] >= 0]
    return a[own[order]], b[others[order]]


def _count_distinct(seeds: Array) -> int:
    return int(np.count_nonzero(np.diff(np.sort(seeds)))) + bool(len(seeds))


def _seed_numbers(outcomes: Array) -> Array:
    """From 0. A seed that several cases have is one seed too."""
    numbers: Array = np.unique(outcomes["seed"], return_inverse=True)[1]
    return numbers


def _seed_means(values: Array, outcomes: Array) -> Array:
    seeds = _seed_numbers(outcomes)
    return np.asarray(np.bincount(seeds, values) / np.bincount(seeds))


def _by_case(outcomes: Array) -> dict[int, Array]:
    """In the order of each case's first episode."""
    parts = split_by(outcomes, "case")
    return dict(sorted(parts.items(), key=lambda item: item[1]["episode"][0]))


def winner_of(estimate: Change | None) -> Winner:
    if not estimate or not (difference := estimate["difference"]):
        return None
    leader: Winner = "b" if difference > 0 else "a"
    if estimate.get("steady"):
        return leader
    if (low := estimate["low"]) is None or (high := estimate["high"]) is None:
        return None
    if (p := estimate.get("p_value")) is not None:  # it agrees with the interval, and has no rounding error
        return leader if p < ALPHA else None
    return "b" if low > 0 else "a" if high < 0 else None


def case_rows(samples: Samples, by_success: bool, has_verdict: bool) -> list[CaseChanges]:
    """With Bonferroni's correction, so that all the cases' intervals hold together at 95%."""
    cases, rows = samples.by_case, list[CaseChanges]()
    if len(cases) < 2:
        return rows
    for case, own in cases.items():
        returns = own.returns(ALPHA / len(cases))
        success = own.success(ALPHA / len(cases)) if by_success else None
        if success and (p := success["p_value"]) is not None:
            success["p_value"] = min(1.0, p * len(cases))
        counts = dict(zip("ab", own.counts, strict=True))
        winner = winner_of(success or returns) if has_verdict else None
        rows.append({"case": case, "episodes": counts, "success": success, "return": returns, "winner": winner})
    return rows


def average_over_cases(samples: Samples, by_success: bool) -> Changes | None:
    cases = samples.by_case.values()
    if len(cases) < 2:
        return None
    if samples.is_paired and len({count for own in cases for count in own.counts}) == 1:  # they weigh the same already
        return {"success": samples.success() if by_success else None, "return": samples.returns()}
    success = _average([own.success() for own in cases]) if by_success else None
    return {"success": success, "return": _average([own.returns() for own in cases])}


def _average(of_cases: list[Change | None]) -> Change | None:
    """Averages independent estimates. Their margins on each side add as squares, as in Zou and Donner's method."""
    if not (estimates := [each for each in of_cases if each and each["difference"] is not None]):
        return None
    columns = [[each["a"], each["b"], each["difference"], each["low"], each["high"]] for each in estimates]
    a, b, differences, lows, highs = np.array(columns, float).T
    difference = float(differences.mean())
    average = Change(a=float(a.mean()), b=float(b.mean()), difference=difference, low=None, high=None)
    if not np.isnan(lows).any():
        average["low"] = difference - math.hypot(*(lows - differences)) / len(estimates)
        average["high"] = difference + math.hypot(*(highs - differences)) / len(estimates)
    return average
