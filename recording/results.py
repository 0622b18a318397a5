"""The estimates for a set of episodes: a whole run, a policy, or a group."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollcast.core.confidence_sequences import as_rounds, method_for
from rollcast.core.errors import brief
from rollcast.core.groups import Group
from rollcast.core.records import Array
from rollcast.core.seeding import SEED_COUNT
from rollcast.core.statistics import (
    ESTIMATES,
    Interval,
    clustered_mean_interval,
    describe,
    design_effect,
    mean_interval,
    wilson_interval,
)
from rollcast.core.storable import stored_settings
from rollcast.core.variation import Variation
from rollcast.recording.caveats import find_caveats
from rollcast.recording.decision import has_stopped_early, shares_seeds


@dataclass
class Estimator:
    """Gives each set of a run's episodes the kind of interval that holds for it, or none."""

    warnings: list[str]
    dependent: set[int] = field(default_factory=set)  # the groups whose episodes are copies of each other
    anytime_valid: bool = False  # the run's length depends on its results
    return_range: Any = None
    shared_seeds: bool = False
    cells: int = 1  # of the grid of --vary. So many consecutive episodes share a seed
    first_seeds: dict[int, int] = field(default_factory=dict)  # by group, where the user gave them

    @classmethod
    def for_run(cls, groups: Collection[Group], outcomes: Array, description: Mapping[str, Any]) -> "Estimator":
        settings = stored_settings(description)
        return cls(
            *find_caveats(groups, outcomes),
            has_stopped_early(description),
            settings["return_range"],
            shares_seeds(groups),
            Variation(settings["vary"]).cells,
            {group.number: group.first_seed for group in groups if group.first_seed is not None},
        )

    def results(self, outcomes: Array, groups: Collection[Group]) -> dict[str, Any]:
        """`outcomes` are those of `groups`."""
        has_intervals = self._has_intervals(outcomes, groups)
        # Where the signal exists at all, an episode that ends without it did not succeed.
        has_success = bool((outcomes["success"] >= 0).any())
        success_rate, success_interval = self.mean(outcomes, groups, "success") if has_success else (None, None)
        return {
            "episodes": len(outcomes),
            "steps": int(outcomes["length"].sum()),
            "return": self._described(outcomes, "return", has_intervals),
            "length": self._described(outcomes, "length", has_intervals),
            "success_rate": success_rate,
            "success_interval": success_interval,
        }

    def mean(self, outcomes: Array, groups: Collection[Group], measure: str) -> tuple[float, Interval]:
        """The success rate or the mean return of one or more episodes."""
        values = outcomes["success"] == 1 if measure == "success" else outcomes[measure]
        has_interval = self._has_intervals(outcomes, groups)
        return float(values.mean()), self._mean_interval(values, outcomes, measure) if has_interval else None

    def _has_intervals(self, outcomes: Array, groups: Collection[Group]) -> bool:
        if self.anytime_valid and len({group.policy_label for group in groups}) > 1:
            return False  # the mixture of policies changes as they are beaten
        return bool(len(outcomes)) and not any(group.number in self.dependent for group in groups)

    def _mean_interval(self, values: Array, outcomes: Array, column: str) -> Interval:
        if self.anytime_valid:
            return self._anytime_interval(
                values, outcomes, {"success": (0, 1), "return": self.return_range}.get(column)
            )
        if not self._repeats_seeds(outcomes):
            return wilson_interval(int(values.sum()), len(values)) if column == "success" else mean_interval(values)
        seeds = self.seed_numbers(outcomes)
        if column != "success":
            return clustered_mean_interval(values.astype(np.float64), seeds)
        rate = float(values.mean())
        count = len(values) / design_effect(2 * (values - rate), seeds)
        return wilson_interval(rate * count, count)

    def _repeats_seeds(self, outcomes: Array) -> bool:
        may_repeat = self.cells > 1 or len(self.first_seeds) > 1
        return may_repeat and int(self.seed_numbers(outcomes).max()) + 1 < len(outcomes)

    def seed_numbers(self, outcomes: Array) -> Array:
        """From 0, and equal for the episodes that share a seed: in a grid, or in cases whose given seeds overlap."""
        groups, places = np.unique(outcomes["group"], return_inverse=True)
        firsts = np.array([self.first_seeds.get(group, (group + 2) * SEED_COUNT) for group in groups.tolist()])
        return np.unique(firsts[places] + outcomes["index"] // self.cells, return_inverse=True)[1]

    def _described(self, outcomes: Array, column: str, has_intervals: bool) -> dict[str, Any]:
        values = outcomes[column]
        try:
            found = describe(values)
        except Exception as error:  # the rest of the summary matters more
            self.warnings.append(f"Some statistics could not be computed ({brief(error)}).")
            found, has_intervals = dict.fromkeys(ESTIMATES), False
            found |= {name: float(getattr(values, name)()) if len(values) else None for name in ("mean", "min", "max")}
        if self.anytime_valid or not has_intervals or self._repeats_seeds(outcomes):
            mean = self._mean_interval(values, outcomes, column) if has_intervals else None
            found["intervals"] = dict.fromkeys(ESTIMATES) | {"mean": mean}
        return found

    def _anytime_interval(self, values: Array, outcomes: Array, bounds: Any) -> Interval:
        if bounds and not bounds[0] <= values.min() <= values.max() <= bounds[1]:
            return None
        rounds = as_rounds(values.astype(np.float64), outcomes["index"], outcomes["group"])
        return method_for(bounds, self.shared_seeds).interval(rounds)
