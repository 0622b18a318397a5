"""The estimates for a set of episodes: a whole run, a policy, or a group."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from rollcast.analysis.counting import Counting, find_caveats, has_stopped_early, is_error
from rollcast.analysis.decision import shares_seeds
from rollcast.data.entries import Interval, Milestone, Results, Statistics
from rollcast.data.groups import FIRST_RULES, SEED_COUNT, Group
from rollcast.data.milestones import passed, was_seen
from rollcast.data.records import UNKNOWN, Array
from rollcast.data.success import ENDED_TRUE, WAS_TRUE
from rollcast.data.variation import Variation
from rollcast.errors import brief
from rollcast.options.stored import stored_settings
from rollcast.recording.formats import Description
from rollcast.recording.ledger import Ledger
from rollcast.stats.intervals import (
    ESTIMATES,
    clustered_mean_interval,
    describe,
    design_effect,
    has_too_many_errors,
    mean_interval,
    only_mean,
    rate_interval,
)
from rollcast.stats.stopping import Betting, as_rounds

UNSEEN_MILESTONE = "--milestones found no flag {!r} in any episode's info, so it has no rate. Check its name and type."


class Estimator:
    """Gives each set of a run's episodes the kind of interval that holds for it, or none."""

    def __init__(self, ledger: Ledger, counting: Counting, description: Description) -> None:
        settings, groups = stored_settings(description), counting.groups.values()
        self.counting = counting
        # The dependent groups are those whose episodes are copies of each other.
        self.warnings, self.dependent = find_caveats(ledger, groups, counting)
        self.anytime_valid = has_stopped_early(description)
        self.return_range: Sequence[float] | None = settings["return_range"]
        self.shared_seeds = shares_seeds(groups)
        self.cells = Variation(settings["vary"]).cells  # so many consecutive episodes share a seed
        self.first_seeds = {group.number: group.first_seed for group in groups if group.first_seed is not None}
        bits = counting.played["milestones"]
        self.milestones = {name: was_seen(bits, place) for place, name in enumerate(settings["milestones"])}
        if not is_error(counting.played).all():
            self.warnings += [UNSEEN_MILESTONE.format(name) for name, is_seen in self.milestones.items() if not is_seen]

    def results(self, groups: Collection[Group]) -> Results:
        played = self.counting.of(groups)
        counted = self.counting.counted(groups)
        errors = int(is_error(played).sum())
        finished = counted[~is_error(counted)]
        success_rate, success_interval = self.mean(counted, groups, "success")
        has_intervals = self._has_intervals(counted, groups, "return")
        returns, lengths = (self._described(finished, played, name, has_intervals) for name in ("return", "length"))
        results: Results = {
            "episodes": len(played) - errors,
            "errors": errors,
            "steps": int(played["length"].sum()),
            "mean_episodes": len(finished),
            "return": returns,
            "length": lengths,
            "success_episodes": int((counted["success"] != UNKNOWN).sum()),
            "success_rate": success_rate,
            "success_interval": success_interval,
            "success_rates": None if any(group.rules == FIRST_RULES for group in groups) else _rates_by_step(counted),
        }
        if self.milestones:
            results["milestones"] = list(self._milestones(counted, groups))
        return results

    def _milestones(self, counted: Array, groups: Collection[Group]) -> Iterator[Milestone]:
        """Each is estimated as a success rate is, so an error has passed none."""
        outcomes = counted.copy()
        for place, (name, is_seen) in enumerate(self.milestones.items()):
            outcomes["success"] = passed(counted["milestones"], place) if is_seen else UNKNOWN
            rate, interval = self.mean(outcomes, groups, "success")
            yield {"name": name, "rate": rate, "interval": interval}

    def mean(self, outcomes: Array, groups: Collection[Group], measure: str) -> tuple[float | None, Interval]:
        """The success rate or the mean return of some counted episodes."""
        used = outcomes[outcomes["success"] != UNKNOWN if measure == "success" else ~is_error(outcomes)]
        if not len(used):
            return None, None
        has_interval = self._has_intervals(outcomes, groups, measure)
        return float(used[measure].mean()), self._mean_interval(used[measure], used, measure) if has_interval else None

    def _has_intervals(self, outcomes: Array, groups: Collection[Group], measure: str) -> bool:
        errors = int(is_error(outcomes).sum())
        if measure != "success" and has_too_many_errors(len(outcomes) - errors, errors):
            return False
        return bool(len(outcomes)) and not any(group.number in self.dependent for group in groups)

    def _mean_interval(self, values: Array, outcomes: Array, column: str) -> Interval:
        if self.anytime_valid:
            return self._anytime_interval(
                values, outcomes, {"success": (0, 1), "return": self.return_range}.get(column)
            )
        if not self._repeats_seeds(outcomes):
            return rate_interval(int(values.sum()), len(values)) if column == "success" else mean_interval(values)
        seeds = self.seed_numbers(outcomes)
        if column != "success":
            return clustered_mean_interval(values.astype(np.float64), seeds)
        rate = float(values.mean())
        count = len(values) / design_effect(2 * (values - rate), seeds)
        return rate_interval(rate * count, count)

    def _repeats_seeds(self, outcomes: Array) -> bool:
        may_repeat = self.cells > 1 or len(self.first_seeds) > 1
        return may_repeat and int(self.seed_numbers(outcomes).max()) + 1 < len(outcomes)

    def seed_numbers(self, outcomes: Array) -> Array:
        """From 0, and equal for the episodes that share a seed: in a grid, or in cases whose given seeds overlap."""
        groups, places = np.unique(outcomes["group"], return_inverse=True)
        firsts = np.array([self.first_seeds.get(group, (group + 2) * SEED_COUNT) for group in groups.tolist()])
        return np.unique(firsts[places] + outcomes["index"] // self.cells, return_inverse=True)[1]

    def _described(self, outcomes: Array, played: Array, column: str, has_intervals: bool) -> Statistics:
        values = outcomes[column]
        try:
            found = describe(values)
        except Exception as error:  # the rest of the summary matters more
            self.warnings.append(f"Some statistics could not be computed ({brief(error)}).")
            found, has_intervals = only_mean(float(values.mean()) if len(values) else None), False
        if self.anytime_valid or not has_intervals or self._repeats_seeds(outcomes):
            mean = self._mean_interval(values, outcomes, column) if has_intervals else None
            found["intervals"] = dict.fromkeys(ESTIMATES) | {"mean": mean}
        if len(values := played[column][~is_error(played)]):  # these are facts and no estimates, so they are of all
            found["min"], found["max"] = float(values.min()), float(values.max())
        return found

    def _anytime_interval(self, values: Array, outcomes: Array, bounds: Sequence[float] | None) -> Interval:
        if not bounds or not bounds[0] <= values.min() <= values.max() <= bounds[1]:
            return None
        rounds = as_rounds(values.astype(np.float64), outcomes["index"], outcomes["group"])
        return Betting(bounds[0], bounds[1], self.shared_seeds).interval(rounds)


def _rates_by_step(counted: Array) -> dict[str, float] | None:
    """The rate at the last step and that at any step, where `info` decides success and the two differ."""
    flags = counted["success_flags"][counted["success"] != UNKNOWN]
    at_end, at_any = flags & ENDED_TRUE != 0, flags & WAS_TRUE != 0
    return {"end": float(at_end.mean()), "any": float(at_any.mean())} if (at_end != at_any).any() else None
