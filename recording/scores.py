"""Each policy's score on each task, with its algorithm, training seed and training steps."""

import math
import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollcast.core.algorithm_names import name_algorithms
from rollcast.core.errors import InputError
from rollcast.core.groups import Group, filled_fields
from rollcast.core.statistics import Interval, has_too_many_errors
from rollcast.core.training import Training

REFERENCE_COLUMNS = ("score_low", "score_high")
Played = tuple[Group, Mapping[str, Any]]  # a group with its results


@dataclass(frozen=True)
class Score:
    """A success rate, or a mean return."""

    policy: str
    training: Training
    measure: str
    value: float
    interval: Interval
    episodes: int
    errors: int
    mean_episodes: int  # those that a mean return is over
    reference: tuple[float, float] | None  # the scores that the user maps to 0 and 1

    @property
    def is_comparable(self) -> bool:
        return self.measure == "success" or not has_too_many_errors(self.episodes, self.errors)


def reference_scores(case: str, fields: Mapping[str, Any]) -> tuple[float, float] | None:
    low, high = map(filled_fields(fields).get, REFERENCE_COLUMNS)
    if low is None and high is None:
        return None
    if not (
        isinstance(low, numbers.Real) and isinstance(high, numbers.Real) and 0 < float(high) - float(low) < math.inf
    ):
        raise InputError(
            f"In the case {case!r}: score_low and score_high must be two numbers, the second higher; not {low!r} and "
            f"{high!r}. Correct them, or rename the columns."
        )
    return float(low), float(high)


def read_scores(played: Sequence[Played], measure: str) -> list[Score]:
    """With the measure "auto", a task goes by success if any of its episodes has a signal."""
    parts = defaultdict[tuple[str, str], list[Played]](list)  # several cases may name the same task
    for group, results in played:
        if group.training and _has_estimate(results):
            parts[group.policy_label, group.training["task"]].append((group, results))
    with_signal = {task for (_, task), own in parts.items() if any(each["success_rate"] is not None for _, each in own)}
    by_success = {task for _, task in parts if measure == "success" or (measure == "auto" and task in with_signal)}
    scores = {key: score for key, own in parts.items() if (score := _score(own, key[1] in by_success))}
    named = name_algorithms([(score.policy, score.training) for score in scores.values()])
    return [replace(score, training=training) for score, training in zip(scores.values(), named, strict=True)]


def one_for_each_step(scores: Sequence[Score]) -> list[Score]:
    """A final file stands for a checkpoint of the same run and steps, which was saved before the last update."""
    kept: dict[tuple[Any, ...], Score] = {}
    for score in scores:
        training = score.training
        key = training.algorithm, training.seed, training.task, training.steps
        if key not in kept or str(training.steps) not in score.policy:
            kept[key] = score
    return list(kept.values())


def without_a_score(played: Sequence[Played]) -> list[str]:
    """The groups whose episodes are all errors, and which have no success rate."""
    failed = (
        group
        for group, results in played
        if results["errors"] and not results["episodes"] and not _has_estimate(results)
    )
    return [group.name for group in failed if group.training]


def _has_estimate(results: Mapping[str, Any]) -> bool:
    return bool(results["mean_episodes"] or results["success_episodes"])


def _score(parts: list[Played], by_success: bool) -> Score | None:
    """A task whose cases have no signal at all scores 0 by success, which only --measure success asks for."""
    (group, first), all_results = parts[0], [results for _, results in parts]
    weights = [each["success_episodes" if by_success else "mean_episodes"] for each in all_results]
    values = [(each["success_rate"] if by_success else each["return"]["mean"]) or 0.0 for each in all_results]
    if not (by_success or any(weights)):
        return None
    interval = first["success_interval"] if by_success else first["return"]["intervals"]["mean"]
    episodes, errors, in_mean = (
        sum(each[key] for each in all_results) for key in ("episodes", "errors", "mean_episodes")
    )
    return Score(
        group.policy_label,
        Training.from_stored(group.training),
        "success" if by_success else "return",
        sum(value * (weight / sum(weights)) for value, weight in zip(values, weights, strict=True) if weight) + 0.0,
        interval if len(parts) == 1 else None,
        episodes,
        errors,
        in_mean,
        reference_scores(group.case, group.fields),
    )
