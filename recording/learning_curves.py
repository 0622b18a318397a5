"""The summary's "curves": each algorithm's score on each task against its training steps."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.core.records import Array
from rollcast.recording.scores import Score


def learning_curves(scores: Sequence[Score]) -> list[dict[str, Any]]:
    """One for each algorithm and task that has a training run with two checkpoints or more. Nothing is smoothed."""
    runs = defaultdict[tuple[str, str], dict[str | None, list[Score]]](dict)
    with_steps = [score for score in scores if score.training.steps is not None]
    for score in with_steps:
        runs[score.training.algorithm, score.training.task].setdefault(score.training.seed, []).append(score)
    curves = []
    for (algorithm, task), by_seed in runs.items():
        seeds = [sorted(own, key=lambda score: score.training.steps or 0) for own in by_seed.values()]
        if max(map(len, seeds)) < 2:
            continue
        names = {"algorithm": algorithm, "task": task, "measure": seeds[0][0].measure}
        if len(seeds) > 1 and (together := _over_seeds(seeds)):
            curves.append(names | together)
            continue
        for own in seeds:
            name = algorithm if len(seeds) == 1 else f"{algorithm}, seed {own[0].training.seed}"
            curves.append(names | {"algorithm": name} | _of_one_seed(own))
    return curves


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
