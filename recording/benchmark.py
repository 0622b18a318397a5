"""The summary's "benchmark": algorithms by tasks, from the last checkpoint of each training seed."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.core.aggregates import SeedScores
from rollcast.core.statistics import mean_interval
from rollcast.recording.benchmark_notes import Table, benchmark_notes, benchmark_warnings
from rollcast.recording.scores import Score, one_for_each_step

ALL_PAIRS_UP_TO, PROFILE_POINTS = 10, 41


def benchmark(scores: Sequence[Score], unscored: Sequence[str] = ()) -> dict[str, Any] | None:
    """None unless there are several policies, and several tasks or seeds. `unscored` had only errors."""
    table = _last_checkpoints(one_for_each_step(scores))
    tasks = {name: _task(name, own) for name, own in _by_task(scores).items()}
    most_seeds = max((len(own) for row in table.values() for own in row.values()), default=0)
    if len({score.policy for score in scores}) < 2 or max(len(tasks), most_seeds) < 2:
        return None
    scaled = [task for task in tasks.values() if task["high"] > task["low"]]
    whole = {name: row for name, row in table.items() if scaled and all(task["name"] in row for task in scaled)}
    complete = {
        name: row for name, row in whole.items() if all(each.is_comparable for own in row.values() for each in own)
    }
    rng = np.random.default_rng(0)
    samples = {name: _normalised(row, scaled, rng) for name, row in complete.items()}
    extremes = [bound(own) for sample in samples.values() for own, _ in sample.tasks for bound in (min, max)]
    thresholds = np.linspace(min([0, *extremes]), max([1, *extremes]), PROFILE_POINTS)
    algorithms = {name: _algorithm(name, row, samples.get(name), thresholds) for name, row in table.items()}
    ranked = sorted(samples, key=lambda name: -algorithms[name]["iqm"]["value"])
    pairs = itertools.combinations(ranked, 2)
    return {
        "tasks": list(tasks.values()),
        "algorithms": list(algorithms.values()),
        "thresholds": thresholds.tolist(),
        "improvements": [
            {"a": a, "b": b, **samples[a].probability_of_improvement(samples[b])}
            for a, b in itertools.islice(pairs, None if len(ranked) <= ALL_PAIRS_UP_TO else len(ranked) - 1)
        ],
        "warnings": benchmark_warnings(table, unscored),
        "notes": benchmark_notes(table, list(tasks.values()), [name for name in table if scaled and name not in whole]),
    }


def _by_task(scores: Sequence[Score]) -> dict[str, list[Score]]:
    found = defaultdict(list)
    for score in scores:
        found[score.training.task].append(score)
    return found


def _last_checkpoints(scores: Sequence[Score]) -> Table:
    last: dict[tuple[str, str, str | None], Score] = {}
    for score in scores:
        key = score.training.algorithm, score.training.task, score.training.seed
        if key not in last or (score.training.steps or 0) > (last[key].training.steps or 0):
            last[key] = score
    table: Table = {}
    for (algorithm, task, _), score in last.items():
        table.setdefault(algorithm, {}).setdefault(task, []).append(score)
    return table


def _task(name: str, scores: list[Score]) -> dict[str, Any]:
    """`low` and `high` are the scores that are normalised to 0 and 1."""
    values, measure = [score.value for score in scores], scores[0].measure
    reference = next(filter(None, (score.reference for score in scores)), None)
    if measure == "success":
        source, (low, high) = "success", (0.0, 1.0)
    else:
        source, (low, high) = ("cases", reference) if reference else ("run", (min(values), max(values)))
    return {"name": name, "measure": measure, "low": low, "high": high, "normalised_by": source}


def _normalised(row: dict[str, list[Score]], tasks: list[dict[str, Any]], rng: np.random.Generator) -> SeedScores:
    cells = [sorted(row[task["name"]], key=lambda score: score.policy) for task in tasks]
    values = [
        (np.array([score.value for score in cell]) - task["low"]) / (task["high"] - task["low"])
        for cell, task in zip(cells, tasks, strict=True)
    ]
    return SeedScores(values, [tuple(score.policy for score in cell) for cell in cells], rng)


def _algorithm(name: str, row: dict[str, list[Score]], sample: SeedScores | None, thresholds: Any) -> dict[str, Any]:
    return {
        "name": name,
        "tasks": {task: _cell(own) for task, own in row.items()},
        "iqm": sample and sample.iqm(),
        "mean": sample and sample.mean(),
        "median": sample and sample.median(),
        "optimality_gap": sample and sample.optimality_gap(),
        "profile": sample and sample.profile(thresholds),
    }


def _cell(scores: list[Score]) -> dict[str, Any]:
    values = np.array([score.value for score in scores])
    interval = mean_interval(values) if all(each.is_comparable for each in scores) else None
    counts = {key: sum(getattr(each, key) for each in scores) for key in ("episodes", "errors", "mean_episodes")}
    return {
        **(counts if scores[0].measure == "return" else {}),
        "mean": float(values.mean()),
        "std": float(values.std(ddof=1)) if len(values) > 1 else None,
        "interval": np.clip(interval, 0, 1).tolist() if interval and scores[0].measure == "success" else interval,
        "seeds": [
            {"seed": each.training.seed, "steps": each.training.steps, "policy": each.policy, "score": each.value}
            for each in scores
        ],
    }
