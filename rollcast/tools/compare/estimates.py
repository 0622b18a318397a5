"""B minus A, in success and in return: over all episodes, in each case, and averaged over the cases."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollcast.analysis.counting import has_stopped_early
from rollcast.analysis.decision import shares_seeds
from rollcast.data.layout import same_reward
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
from rollcast.tools.compare.sides import Key, Side

KeysOfEach = tuple[list[Key], list[Key]]  # A's, and B's
Estimate = dict[str, Any]  # "a", "b", "difference", "low" and "high"; for success also "p_value", "gained" and "lost"


@dataclass(frozen=True)
class Samples:
    """The episodes of each side that are compared. If they are paired, both have the same keys in the same order."""

    sides: tuple[Side, Side]
    keys: KeysOfEach
    is_paired: bool

    @classmethod
    def of(cls, a: Side, b: Side) -> "Samples":
        shared = [key for key in a.outcomes if key in b.outcomes and key[1] >= 0]
        if all(key in a.errors or key in b.errors for key in shared):
            return cls((a, b), (list(a.outcomes), list(b.outcomes)), False)
        return cls((a, b), (shared, shared), True)

    @functools.cached_property
    def errors(self) -> KeysOfEach:
        a, b = ([key for key in keys if key in side.errors] for side, keys in zip(self.sides, self.keys, strict=True))
        return a, b

    @functools.cached_property
    def finished(self) -> "Samples":
        """Without the errors, and without their partners."""
        a, b = map(set, self.errors)
        return self._without((a | b, a | b) if self.is_paired else (a, b))

    @functools.cached_property
    def with_signal(self) -> "Samples":
        """Without the cases in which neither side has a success signal."""
        cases = self.sides[0].cases_with_signal | self.sides[1].cases_with_signal
        silent = {key for keys in self.keys for key in keys if key[0] not in cases}
        return self._without((silent, silent))

    def _without(self, left_out: tuple[set[Key], set[Key]]) -> "Samples":
        a, b = ([key for key in keys if key not in own] for keys, own in zip(self.keys, left_out, strict=True))
        return replace(self, keys=(a, b))

    @property
    def has_too_many_errors(self) -> bool:
        counts = zip(map(len, self.keys), map(len, self.errors), strict=True)
        return any(has_too_many_errors(played - errors, errors) for played, errors in counts)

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
        return {case: replace(self, keys=own) for case, own in _by_case(self.keys).items() if all(own)}

    def returns(self, alpha: float = ALPHA) -> Estimate:
        """Over the episodes that are no errors. "steady" is true where B is ahead or behind by the same in each."""
        if not all(self.finished.keys):
            return dict.fromkeys(("a", "b", "difference", "low", "high")) | {"steady": False}
        estimate = self.finished.returns_of_all(alpha)
        used, played = (sum(map(len, each.keys)) // (1 + self.is_paired) for each in (self.finished, self))
        if used < played:
            estimate["extent"] = f"over {used:,} of {played:,} {'pairs' if self.is_paired else 'episodes'}"
        return estimate | {"low": None, "high": None, "steady": False} if self.has_too_many_errors else estimate

    def returns_of_all(self, alpha: float) -> Estimate:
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
        # Values with no spread have no interval, but the sign test still holds.
        seeds = min(len({key[1] for key in keys}) for keys in self.keys)
        is_steady = not interval and self.has_intervals and not self.stopped_early and 2 * 0.5**seeds < alpha
        is_steady = is_steady and not same_reward(means["a"], means["b"])
        return means | {"difference": means["b"] - means["a"], "low": low, "high": high, "steady": is_steady}

    def success(self, alpha: float = ALPHA) -> Estimate | None:
        """Errors count as failures. None if no case has a signal."""
        return self.with_signal.success_of_all(alpha) if all(self.with_signal.keys) else None

    def success_of_all(self, alpha: float) -> Estimate:
        a, b = values = self.values("success")
        if self.is_paired:
            gained, lost = int((b & ~a).sum()), int((a & ~b).sum())
            unit = self._design_effect(b.astype(float) - a, 0)
            found = intervals.paired(gained / unit, lost / unit, len(a) / unit, alpha)
            changes = {"gained": gained, "lost": lost, "difference": (gained - lost) / len(a)}
        else:
            counts = []
            for place, own in enumerate(values):
                unit = self._design_effect(2 * (own - own.mean()), place)
                counts.append((round(own.sum() / unit), round(len(own) / unit)))
            found = intervals.unpaired(counts[0], counts[1], alpha)
            changes = {"difference": float(b.mean() - a.mean())}
        estimate: Estimate = {"a": float(a.mean()), "b": float(b.mean()), "gained": None, "lost": None}
        estimate |= dict(zip(("difference", "low", "high", "p_value"), found, strict=True))
        if self.stopped_early:
            interval, estimate["p_value"] = self._anytime_estimate((a, b), (0, 1), alpha)
            estimate["low"], estimate["high"] = interval or (None, None)
        return estimate | changes | ({} if self.has_intervals else dict.fromkeys(("low", "high", "p_value")))

    def _design_effect(self, values: Array, place: int) -> float:
        return design_effect(values, _seed_numbers(self.keys[place])) if self.repeats_seeds else 1

    def _return_range(self, returns: tuple[Array, Array]) -> Any:
        """The bounds that a run was given, if both sides keep to them."""
        bounds = self.sides[0].settings["return_range"] or self.sides[1].settings["return_range"]
        return (
            bounds if bounds and all(bounds[0] <= each.min() and each.max() <= bounds[1] for each in returns) else None
        )

    def _anytime_estimate(self, values: tuple[Array, Array], bounds: Any, alpha: float) -> tuple[Any, float | None]:
        """The interval of the difference, and for pairs its p-value. Without bounds there is neither."""
        if not bounds:
            return None, None
        method = Betting(bounds[0], bounds[1], any(shares_seeds(side.groups.values()) for side in self.sides))
        tables = []
        for place, (side, keys) in enumerate(zip(self.sides, self.keys, strict=True)):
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
    if estimate.get("steady"):
        return "b" if estimate["difference"] > 0 else "a"
    if estimate["low"] is None:
        return None
    if estimate.get("p_value") is not None:  # it agrees with the interval, and has no rounding error
        return None if estimate["p_value"] >= ALPHA else "b" if estimate["difference"] > 0 else "a"
    return "b" if estimate["low"] > 0 else "a" if estimate["high"] < 0 else None


def case_table(samples: Samples, by_success: bool, has_verdict: bool) -> dict[str, Any]:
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
        winner = winner_of(success or returns) if has_verdict else None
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


def _average(of_cases: list[Estimate | None]) -> Estimate | None:
    """Averages independent estimates. Their margins on each side add as squares, as in Zou and Donner's method."""
    if not (estimates := [each for each in of_cases if each and each["difference"] is not None]):
        return None
    average: Estimate = {name: float(np.mean([each[name] for each in estimates])) for name in ("a", "b", "difference")}
    if any(each["low"] is None for each in estimates):
        return average | {"low": None, "high": None}
    for name, sign in (("low", -1), ("high", 1)):
        margin = math.hypot(*(each[name] - each["difference"] for each in estimates)) / len(estimates)
        average[name] = average["difference"] + sign * margin
    return average
