"""B minus A, in success and in return: over all episodes, in each case, and averaged over the cases."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollcast.core import success_difference
from rollcast.core.confidence_sequences import as_rounds, method_for, p_value
from rollcast.core.records import Array
from rollcast.core.statistics import ALPHA, clustered_mean_interval, design_effect, difference_interval, mean_interval
from rollcast.recording.decision import has_stopped_early, shares_seeds
from rollcast.workflows.compare.sides import Key, Side

KeysOfEach = tuple[list[Key], list[Key]]  # A's, and B's
Estimate = dict[str, Any]  # "a", "b", "difference", "low" and "high"; for success also "p_value", "gained" and "lost"


@dataclass(frozen=True)
class Samples:
    """The episodes of each side that are compared. If they are paired, both have the same keys in the same order."""

    sides: tuple[Side, Side]
    keys: KeysOfEach
    errors: KeysOfEach  # of paired episodes, only those that the other side played to their end
    is_paired: bool

    @classmethod
    def of(cls, a: Side, b: Side) -> "Samples":
        shared = [key for key in a.outcomes if key in b.outcomes and key[1] >= 0]
        if not shared:
            return cls((a, b), (list(a.outcomes), list(b.outcomes)), (list(a.errors), list(b.errors)), False)
        errors = [key for key in a.errors if key in b.outcomes], [key for key in b.errors if key in a.outcomes]
        return cls((a, b), (shared, shared), errors, True)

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
        for side, keys in zip(self.sides, self.keys, strict=True):
            seeds = [seed for case, seed, _ in keys if self.has_grid or side.groups[case].first_seed is not None]
            if len(set(seeds)) < len(seeds):
                return True
        return False

    def values(self, field: str) -> tuple[Array, Array]:
        a, b = (
            np.array([getattr(side.outcomes[key], field) for key in keys])
            for side, keys in zip(self.sides, self.keys, strict=True)
        )
        return a, b

    def by_case(self) -> dict[str, "Samples"]:
        """The cases that both sides have episodes in."""
        keys, errors = _by_case(self.keys), _by_case(self.errors)
        return {case: replace(self, keys=own, errors=errors[case]) for case, own in keys.items() if all(own)}

    def returns(self, alpha: float = ALPHA) -> Estimate:
        a, b = self.values("return_")
        if not self.repeats_seeds:
            interval = mean_interval(b - a, alpha) if self.is_paired else difference_interval(a, b, alpha)
        elif self.is_paired:
            interval = clustered_mean_interval(b - a, _seed_numbers(self.keys[0]), alpha)
        else:
            interval = difference_interval(_seed_means(a, self.keys[0]), _seed_means(b, self.keys[1]), alpha)
        if self.stopped_early:
            interval = self._anytime_estimate((a, b), self._return_range((a, b)), alpha)[0]
        low, high = interval if interval and self.has_intervals else (None, None)
        means = {"a": float(a.mean()), "b": float(b.mean())}
        return means | {"difference": means["b"] - means["a"], "low": low, "high": high}

    def success(self, alpha: float = ALPHA, errors_fail: int | None = None) -> Estimate:
        """With `errors_fail`, the errors of that side count as its failures."""
        values = list(self.values("success"))
        if errors_fail is not None:
            errors, other = self.errors[errors_fail], 1 - errors_fail
            values[errors_fail] = np.append(values[errors_fail], np.zeros(len(errors), bool))
            partners = [self.sides[other].outcomes[key].success for key in errors if self.is_paired]
            values[other] = np.append(values[other], np.array(partners, bool))
        a, b = values
        if self.is_paired:
            gained, lost = int((b & ~a).sum()), int((a & ~b).sum())
            unit = self._design_effect(b.astype(float) - a, 0, errors_fail)
            found = success_difference.paired(gained / unit, lost / unit, len(a) / unit, alpha)
            changes = {"gained": gained, "lost": lost, "difference": (gained - lost) / len(a)}
        else:
            counts = []
            for place, own in enumerate(values):
                unit = self._design_effect(2 * (own - own.mean()), place, errors_fail)
                counts.append((round(own.sum() / unit), round(len(own) / unit)))
            found = success_difference.unpaired(counts[0], counts[1], alpha)
            changes = {"difference": float(b.mean() - a.mean())}
        estimate: Estimate = {"a": float(a.mean()), "b": float(b.mean()), "gained": None, "lost": None}
        estimate |= dict(zip(("difference", "low", "high", "p_value"), found, strict=True))
        if self.stopped_early:
            (estimate["low"], estimate["high"]), estimate["p_value"] = self._anytime_estimate(
                (a, b), (0, 1), alpha, errors_fail
            )
        return estimate | changes | ({} if self.has_intervals else dict.fromkeys(("low", "high", "p_value")))

    def _keys_of(self, place: int, errors_fail: int | None) -> list[Key]:
        """Of one side's values, which may end with the errors that count as failures."""
        has_errors = errors_fail is not None and (self.is_paired or place == errors_fail)
        return self.keys[place] + (self.errors[errors_fail or 0] if has_errors else [])

    def _design_effect(self, values: Array, place: int, errors_fail: int | None) -> float:
        return design_effect(values, _seed_numbers(self._keys_of(place, errors_fail))) if self.repeats_seeds else 1

    def _return_range(self, returns: tuple[Array, Array]) -> Any:
        """The bounds that a run was given, if both sides keep to them."""
        bounds = self.sides[0].settings["return_range"] or self.sides[1].settings["return_range"]
        return (
            bounds if bounds and all(bounds[0] <= each.min() and each.max() <= bounds[1] for each in returns) else None
        )

    def _anytime_estimate(
        self, values: tuple[Array, Array], bounds: Any, alpha: float, errors_fail: int | None = None
    ) -> tuple[Any, float | None]:
        """The interval of the difference, and for pairs its p-value. The values may end with one side's errors."""
        method = method_for(bounds, any(shares_seeds(side.groups.values()) for side in self.sides))
        tables = []
        for place, side in enumerate(self.sides):
            keys = self._keys_of(place, errors_fail)
            if self.has_grid:
                tables.append(_seed_means(values[place], keys)[:, None])
                continue
            indices = np.array([(self.sides[0] if self.is_paired else side).indices[key] for key in keys])
            tables.append(as_rounds(values[place].astype(float), indices, np.array([key[0] for key in keys])))
        if self.is_paired:
            differences, method = tables[1] - tables[0], method.of_differences()
            return method.interval(differences, alpha), p_value(method, differences)
        a, b = (method.interval(table, alpha / 2) for table in tables)
        return a and b and [b[0] - a[1], b[1] - a[0]], None

    def wins_despite_errors(self, winner: str, alpha: float = ALPHA) -> bool:
        estimate = self.success(alpha, errors_fail="ab".index(winner))
        return (estimate["p_value"] or 0) < alpha and winner_of(estimate) == winner


def _seed_numbers(keys: list[Key]) -> Array:
    """From 0. A seed that several cases have is one seed too."""
    return np.unique([key[1] for key in keys], return_inverse=True)[1]


def _seed_means(values: Array, keys: list[Key]) -> Array:
    seeds = _seed_numbers(keys)
    return np.asarray(np.bincount(seeds, values) / np.bincount(seeds))


def _by_case(keys: KeysOfEach) -> dict[str, KeysOfEach]:
    found = defaultdict[str, KeysOfEach](lambda: ([], []))
    for place, own in enumerate(keys):
        for key in own:
            found[key[0]][place].append(key)
    return found


def winner_of(estimate: Estimate) -> str | None:
    if estimate["low"] is None:
        return None
    if estimate.get("p_value") is not None:  # it agrees with the interval, and has no rounding error
        return None if estimate["p_value"] >= ALPHA else "b" if estimate["difference"] > 0 else "a"
    return "b" if estimate["low"] > 0 else "a" if estimate["high"] < 0 else None


def case_table(samples: Samples, by_success: bool) -> dict[str, Any]:
    """With Bonferroni's correction, so that all the cases' intervals hold together at 95%."""
    cases = samples.by_case()
    if len(cases) < 2:
        return {"cases": [], "average": None}
    rows, alpha = [], ALPHA / len(cases)
    for case, own in cases.items():
        returns, success = own.returns(alpha), own.success(alpha) if by_success else None
        if success and success["p_value"] is not None:
            success["p_value"] = min(1.0, success["p_value"] * len(cases))
        counts = dict(zip("ab", map(len, own.keys), strict=True))
        winner = winner_of(success or returns)
        if success and winner and not own.wins_despite_errors(winner, alpha):
            winner = None
        rows.append({"case": case, "episodes": counts, "success": success, "return": returns, "winner": winner})
    all_counts = {len(keys) for own in cases.values() for keys in own.keys}
    if samples.is_paired and len(all_counts) == 1:  # every case has the same weight already
        average = {"success": samples.success() if by_success else None, "return": samples.returns()}
    else:
        average = {
            "success": _average([own.success() for own in cases.values()]) if by_success else None,
            "return": _average([own.returns() for own in cases.values()]),
        }
    return {"cases": rows, "average": average}


def _average(estimates: list[Estimate]) -> Estimate:
    """Averages independent estimates. Their margins on each side add as squares, as in Zou and Donner's method."""
    average: Estimate = {name: float(np.mean([each[name] for each in estimates])) for name in ("a", "b", "difference")}
    if any(each["low"] is None for each in estimates):
        return average | {"low": None, "high": None}
    for name, sign in (("low", -1), ("high", 1)):
        margin = math.hypot(*(each[name] - each["difference"] for each in estimates)) / len(estimates)
        average[name] = average["difference"] + sign * margin
    return average
