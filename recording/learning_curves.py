"""The summary's "curves": each algorithm's score on each task against its training steps."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.core.records import Array
from rollcast.core.training import Training
from rollcast.recording.scores import Score, one_for_each_step


def learning_curves(scores: Sequence[Score]) -> list[dict[str, Any]]:
    """One for each algorithm and task that has a training run with two checkpoints or more. Nothing is smoothed."""
    runs = defaultdict[tuple[str, str], dict[str | None, list[Score]]](dict)
    with_steps = [
        score for score in one_for_each_step(scores) if score.training.steps is not None and score.is_comparable
    ]
    joined = _folders_of_one_run(with_steps)
    for score in with_steps:
        training = score.training
        name = training.folder if training.folder is not None and training.folder in joined else training.algorithm
        runs[name, training.task].setdefault(training.seed, []).append(score)
    curves = []
    for (algorithm, task), by_seed in runs.items():
        seeds = [sorted(own, key=lambda score: score.training.steps or 0) for own in by_seed.values()]
        if max(map(len, seeds)) < 2:
            continue
        names: dict[str, Any] = {"algorithm": algorithm, "task": task, "measure": seeds[0][0].measure}
        names |= {"assumed_from": [score.policy for own in seeds for score in own if algorithm in joined]}
        if len(seeds) > 1 and (together := _over_seeds(seeds)):
            curves.append(names | together)
            continue
        for own in seeds:
            name = algorithm if len(seeds) == 1 else f"{algorithm}, seed {own[0].training.seed}"
            curves.append(names | {"algorithm": name} | _of_one_seed(own))
    return curves


def _folders_of_one_run(scores: Sequence[Score]) -> set[str]:
    """Files such as early.zip and late.zip are taken for checkpoints if they differ in nothing but name and steps."""
    runs = defaultdict[tuple[Any, ...], list[Training]](list)
    for each in (score.training for score in scores if score.training.folder):
        runs[each.folder, each.seed, each.task].append(each)
    counts = Counter((each.algorithm, each.seed, each.task) for each in (score.training for score in scores))
    alike, unlike = set[str](), set[str]()
    for (folder, _, _), files in runs.items():
        steps = {each.steps for each in files}
        same_settings = all(each.saved.settings and each.saved.settings == files[0].saved.settings for each in files)
        has_no_curve = all(counts[each.algorithm, each.seed, each.task] == 1 for each in files)
        if len(files) > 1:
            (alike if same_settings and has_no_curve and len(steps) == len(files) else unlike).add(folder)
    return alike - unlike - {score.training.algorithm for score in scores}


def _steps(checkpoints: list[Score]) -> Array:
    return np.array([score.training.steps for score in checkpoints])


def _of_one_seed(checkpoints: list[Score]) -> dict[str, Any]:
    low, high = zip(*(score.interval or (score.value, score.value) for score in checkpoints), strict=True)
    points = {"steps": _steps(checkpoints).tolist(), "mean": [score.value for score in checkpoints]}
    return points | {"low": list(low), "high": list(high), "seeds": 1}


def _over_seeds(seeds: list[list[Score]]) -> dict[str, Any] | None:
    """Over the steps that all seeds cover, with each seed's score interpolated. None if there are no such steps."""
    steps = np.unique(np.concatenate(list(map(_steps, seeds))))
    steps = steps[(steps >= max(_steps(own)[0] for own in seeds)) & (steps <= min(_steps(own)[-1] for own in seeds))]
    if len(steps) < 2:
        return None
    values = np.array([np.interp(steps, _steps(own), [score.value for score in own]) for own in seeds])
    points = {"steps": steps, "mean": values.mean(axis=0), "low": values.min(axis=0), "high": values.max(axis=0)}
    return {name: each.tolist() for name, each in points.items()} | {"seeds": len(seeds)}
