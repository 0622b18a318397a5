"""Each policy's score on each task, with its algorithm, training seed and training steps."""

import math
import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollcast.core.errors import InputError
from rollcast.core.groups import Group, filled_fields
from rollcast.core.statistics import Interval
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
    reference: tuple[float, float] | None  # the scores that the user maps to 0 and 1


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
        if group.training and results["episodes"]:
            parts[group.policy_label, group.training["task"]].append((group, results))
    with_signal = {task for (_, task), own in parts.items() if any(each["success_rate"] is not None for _, each in own)}
    by_success = {task for _, task in parts if measure == "success" or (measure == "auto" and task in with_signal)}
    scores = [_score(own, task in by_success) for (_, task), own in parts.items()]
    return _with_short_names(_told_apart(_joined_by_folder(scores)))


def _score(parts: list[Played], by_success: bool) -> Score:
    (group, first), episodes = parts[0], sum(results["episodes"] for _, results in parts)
    values = [(each["success_rate"] or 0.0) if by_success else each["return"]["mean"] for _, each in parts]
    interval = first["success_interval"] if by_success else first["return"]["intervals"]["mean"]
    return Score(
        group.policy_label,
        Training(**{name: group.training[name] for name in vars(Training())}),
        "success" if by_success else "return",
        sum(value * (each["episodes"] / episodes) for value, (_, each) in zip(values, parts, strict=True)),
        interval if len(parts) == 1 else None,
        episodes,
        sum(results["errors"] for _, results in parts),
        reference_scores(group.case, group.fields),
    )


def _renamed(score: Score, algorithm: str) -> Score:
    return replace(score, training=replace(score.training, algorithm=algorithm))


def _joined_by_folder(scores: list[Score]) -> list[Score]:
    """Files of one folder and seed, such as early.zip and late.zip, are one run's checkpoints if their steps differ."""
    runs = defaultdict[tuple[Any, ...], list[Training]](list)
    for each in (score.training for score in scores):
        runs[each.folder, each.seed, each.task].append(each)
    joinable, unjoinable = set[str | None](), set[str | None]()
    for (folder, _, _), files in runs.items():
        names, steps = {each.algorithm for each in files}, {each.steps for each in files} - {None}
        if len(files) > 1:
            (joinable if len(names) == len(steps) == len(files) else unjoinable).add(folder)
    joined = joinable - unjoinable - {None}
    return [_renamed(each, each.training.folder or "") if each.training.folder in joined else each for each in scores]


def _told_apart(scores: list[Score]) -> list[Score]:
    """Policies that nothing else tells apart go by their labels, so that none stands in for another."""
    runs = defaultdict[tuple[Any, ...], list[Score]](list)
    for score in scores:
        runs[score.training.algorithm, score.training.seed, score.training.task].append(score)
    unclear = set()
    for own in runs.values():
        steps = [each.training.steps for each in own]
        if len(own) > 1:
            unclear |= {
                each.policy for each in own if each.training.steps is None or steps.count(each.training.steps) > 1
            }
    return [_renamed(each, each.policy) if each.policy in unclear else each for each in scores]


def _with_short_names(scores: list[Score]) -> list[Score]:
    """Without the folders and the file name that all the paths share."""
    names = {score.training.algorithm for score in scores}
    paths = {name: name.split("/") for name in names if "/" in name}
    for end in (0, -1):
        while len(paths) > 1 and min(map(len, paths.values())) > 1 and len({each[end] for each in paths.values()}) == 1:
            for parts in paths.values():
                parts.pop(end)
    short = {name: "/".join(paths.get(name, [name])) or "policy" for name in names}
    if len(set(short.values())) < len(names):
        return scores
    return [_renamed(score, short[score.training.algorithm]) for score in scores]
