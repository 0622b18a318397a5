"""The estimates for a set of episodes: a whole run, a policy, or a group."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollcast.core.confidence_sequences import as_rounds, method_for
from rollcast.core.errors import brief
from rollcast.core.groups import Group
from rollcast.core.records import Array
from rollcast.core.statistics import ESTIMATES, Interval, describe, wilson_interval
from rollcast.recording.caveats import find_caveats
from rollcast.recording.decision import shares_seeds


@dataclass
class Estimator:
    """Gives each set of a run's episodes the kind of interval that holds for it, or none."""

    warnings: list[str]
    dependent: set[int] = field(default_factory=set)  # the groups whose episodes are copies of each other
    anytime_valid: bool = False  # the run's length depends on its results
    return_range: Any = None
    shared_seeds: bool = False

    @classmethod
    def for_run(cls, groups: Collection[Group], outcomes: Array, settings: Mapping[str, Any]) -> "Estimator":
        caveats = find_caveats(groups, outcomes)
        return cls(*caveats, settings["until_decided"], settings["return_range"], shares_seeds(groups))

    def results(self, outcomes: Array, groups: Collection[Group]) -> dict[str, Any]:
        """`outcomes` are those of `groups`."""
        has_intervals = bool(len(outcomes)) and not any(group.number in self.dependent for group in groups)
        if self.anytime_valid and len({group.policy_label for group in groups}) > 1:
            has_intervals = False  # the mixture of policies changes as they are beaten
        # Where the signal exists at all, an episode that ends without it did not succeed.
        has_success, succeeded = bool((outcomes["success"] >= 0).any()), outcomes["success"] == 1
        success_interval = None
        if has_success and has_intervals and self.anytime_valid:
            success_interval = self._anytime_interval(succeeded, outcomes, (0, 1))
        elif has_success and has_intervals:
            success_interval = wilson_interval(int(succeeded.sum()), len(outcomes))
        return {
            "episodes": len(outcomes),
            "steps": int(outcomes["length"].sum()),
            "return": self._described(outcomes, "return", has_intervals),
            "length": self._described(outcomes, "length", has_intervals),
            "success_rate": int(succeeded.sum()) / len(outcomes) if has_success else None,
            "success_interval": success_interval,
        }

    def _described(self, outcomes: Array, column: str, has_intervals: bool) -> dict[str, Any]:
        values = outcomes[column]
        try:
            found = describe(values)
        except Exception as error:  # the rest of the summary matters more
            self.warnings.append(f"Some statistics could not be computed ({brief(error)}).")
            found, has_intervals = dict.fromkeys(ESTIMATES), False
            found |= {name: float(getattr(values, name)()) if len(values) else None for name in ("mean", "min", "max")}
        if self.anytime_valid or not has_intervals:
            found["intervals"] = dict.fromkeys(ESTIMATES)
        if self.anytime_valid and has_intervals:
            bounds = self.return_range if column == "return" else None
            found["intervals"]["mean"] = self._anytime_interval(values, outcomes, bounds)
        return found

    def _anytime_interval(self, values: Array, outcomes: Array, bounds: Any) -> Interval:
        if bounds and not bounds[0] <= values.min() <= values.max() <= bounds[1]:
            return None
        rounds = as_rounds(values.astype(np.float64), outcomes["index"], outcomes["group"])
        return method_for(bounds, self.shared_seeds).interval(rounds)
