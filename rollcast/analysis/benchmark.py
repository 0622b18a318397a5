"""Algorithms by tasks: each policy's score, the table over training seeds, its notes, and learning curves."""

import itertools
import math
import numbers
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rollcast.data.entries import Algorithm, Band, Benchmark, Curve, Interval, OverSeeds, Results, Task
from rollcast.data.groups import Group, filled_fields
from rollcast.data.records import Array
from rollcast.data.training import Training, name_algorithms
from rollcast.errors import InputError, first_few
from rollcast.stats.intervals import MOST_ERRORS, SeedScores, has_too_many_errors, mean_interval

REFERENCE_COLUMNS = ("score_low", "score_high")
Played = tuple[Group, Results]  # a group with its results
NAMED = 5
ALL_PAIRS_UP_TO, PROFILE_POINTS = 10, 41


@dataclass(frozen=True)
class Score:
    """A success rate, or a mean return."""

    policy: str
    training: Training
    measure: str
    value: float  # NaN for a return of which all episodes are errors
    interval: Interval
    episodes: int
    errors: int
    mean_episodes: int  # those that a mean return is over
    reference: tuple[float, float] | None  # the scores that the user maps to 0 and 1

    @property
    def is_comparable(self) -> bool:
        has_few_errors = self.measure == "success" or not has_too_many_errors(self.episodes, self.errors)
        return has_few_errors and not math.isnan(self.value)


def reference_scores(case: str, fields: Mapping[str, object]) -> tuple[float, float] | None:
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
        if group.training and (_has_estimate(results) or _has_only_errors(results)):
            parts[group.policy_label, group.training["task"]].append((group, results))
    with_signal = {task for (_, task), own in parts.items() if any(each["success_rate"] is not None for _, each in own)}
    by_success = {task for _, task in parts if measure == "success" or (measure == "auto" and task in with_signal)}
    scores = {key: score for key, own in parts.items() if (score := _score(own, key[1] in by_success))}
    named = name_algorithms([(score.policy, score.training) for score in scores.values()])
    return [replace(score, training=training) for score, training in zip(scores.values(), named, strict=True)]


def one_for_each_step(scores: Sequence[Score]) -> list[Score]:
    """A final file stands for a checkpoint of the same run and steps, which was saved before the last update."""
    kept: dict[tuple[object, ...], Score] = {}
    for score in scores:
        training = score.training
        key = training.algorithm, training.seed, training.task, training.steps
        if key not in kept or str(training.steps) not in score.policy:
            kept[key] = score
    return list(kept.values())


def without_a_score(played: Sequence[Played]) -> list[str]:
    """The groups whose episodes are all errors, and which have no success rate."""
    return [group.name for group, own in played if group.training and _has_only_errors(own) and not _has_estimate(own)]


def _has_only_errors(results: Results) -> bool:
    return bool(results["errors"]) and not results["episodes"]


def _has_estimate(results: Mapping[str, object]) -> bool:
    return bool(results["mean_episodes"] or results["success_episodes"])


def _score(parts: list[Played], by_success: bool) -> Score | None:
    """A task whose cases have no signal at all scores 0 by success, which only --measure success asks for."""
    (group, first), all_results = parts[0], [results for _, results in parts]
    weights = [each["success_episodes" if by_success else "mean_episodes"] for each in all_results]
    values = [(each["success_rate"] if by_success else each["return"]["mean"]) or 0.0 for each in all_results]
    if not (by_success or any(weights) or all(map(_has_only_errors, all_results))):
        return None
    mean = sum(value * (weight / sum(weights)) for value, weight in zip(values, weights, strict=True) if weight) + 0.0
    interval = first["success_interval"] if by_success else first["return"]["intervals"]["mean"]
    return Score(
        group.policy_label,
        Training.from_stored(group.training),
        "success" if by_success else "return",
        mean if any(weights) or (by_success and any(map(_has_estimate, all_results))) else math.nan,
        interval if len(parts) == 1 else None,
        sum(each["episodes"] for each in all_results),
        sum(each["errors"] for each in all_results),
        sum(each["mean_episodes"] for each in all_results),
        reference_scores(group.case, group.fields),
    )


Table = dict[str, dict[str, list[Score]]]  # by algorithm and task, one for each seed


def benchmark_warnings(table: Table, unscored: Sequence[str]) -> list[str]:
    cells = {f"{name} on {task}": own for name, row in table.items() for task, own in row.items()}
    steps = {name: [each.training.steps for each in own if each.training.steps] for name, own in cells.items()}
    seeds = {name: [each.training.saved.seed for each in own] for name, own in cells.items()}
    seeds = {name: [seed for seed in own if seed is not None] for name, own in seeds.items()}
    return _sentences(
        {
            "Files that were trained with different settings are pooled as seeds of one algorithm: {}. To part them, "
            "name {{algorithm}} in the pattern of --policy, or use a cases file.": [
                f"{name} ({', '.join(found)})" for name, own in cells.items() if (found := _differing_settings(own))
            ],
            "Files that were trained with the same seed are counted as different seeds: {}.": [
                name for name, own in seeds.items() if len(set(own)) < len(own)
            ],
            "The seeds' last checkpoints are more than a tenth apart in training steps: {}.": [
                name for name, own in steps.items() if own and min(own) < 0.9 * max(own)
            ],
            f"Over {MOST_ERRORS:.0%} of the episodes are errors, so the mean return enters no aggregate: {{}}.": [
                name for name, own in cells.items() if not all(each.is_comparable for each in own)
            ],
            "All episodes of {} are errors, so the tables and curves leave that out. If it is a seed's last "
            "checkpoint, its algorithm has no aggregates.": list(unscored),
        }
    )


def benchmark_notes(table: Table, tasks: list[Task], incomplete: list[str]) -> list[str]:
    by_run = [task for task in tasks if task["normalised_by"] == "run"]
    return _sentences(
        {
            "With one training seed for a task, there is no interval over seeds: {}.": [
                name for name, row in table.items() if min(map(len, row.values())) == 1
            ],
            "Returns are normalised from this run's lowest score to its highest on {}, so the aggregates only compare "
            "these policies. For fixed ones, give the cases score_low and score_high.": [
                task["name"] for task in by_run if task["high"] > task["low"]
            ],
            "There is only one score on {}, or all are equal. That cannot be normalised, so the aggregates leave it "
            "out.": [task["name"] for task in by_run if task["high"] == task["low"]],
            "There are no aggregates for algorithms that lack a task: {}.": incomplete,
        }
    )


def _differing_settings(seeds: list[Score]) -> list[str]:
    known = [each.training.saved.settings for each in seeds if each.training.saved.settings]
    names = dict.fromkeys(name for settings in known for name in settings)
    differing = [name for name in names if len({settings.get(name) for settings in known}) > 1]
    return ["algorithm"] if "algorithm" in differing else differing


def _sentences(names_by_text: Mapping[str, list[str]]) -> list[str]:
    return [text.format(first_few(names, NAMED)) for text, names in names_by_text.items() if names]


def benchmark(scores: Sequence[Score], unscored: Sequence[str] = ()) -> Benchmark | None:
    """None unless there are several policies, and several tasks or seeds. `unscored` had only errors."""
    # The other seeds alone, or an earlier checkpoint, would flatter an algorithm of which one always crashes.
    crashed = {
        name: {task: errors for task, own in row.items() if (errors := _errors_without_score(own))}
        for name, row in _last_checkpoints(one_for_each_step(scores)).items()
    }
    scores = [score for score in scores if not math.isnan(score.value)]
    table = _last_checkpoints(one_for_each_step(scores))
    tasks = {name: _task(name, own) for name, own in _by_task(scores).items()}
    most_seeds = max((len(own) for row in table.values() for own in row.values()), default=0)
    if len({score.policy for score in scores}) < 2 or max(len(tasks), most_seeds) < 2:
        return None
    scaled = [task for task in tasks.values() if task["high"] > task["low"]]
    whole = {name: row for name, row in table.items() if scaled and all(task["name"] in row for task in scaled)}
    complete = {
        name: row
        for name, row in whole.items()
        if not crashed.get(name) and all(each.is_comparable for own in row.values() for each in own)
    }
    rng = np.random.default_rng(0)
    samples = {name: _normalised(row, scaled, rng) for name, row in complete.items()}
    extremes = [bound(own) for sample in samples.values() for own, _ in sample.tasks for bound in (min, max)]
    thresholds = np.linspace(min([0, *extremes]), max([1, *extremes]), PROFILE_POINTS)
    algorithms = {name: _algorithm(name, row, samples.get(name), thresholds) for name, row in table.items()}
    for name, row in table.items():
        for task in row.keys() & crashed.get(name, {}):
            cell = algorithms[name]["tasks"][task]
            cell["interval"] = None
            cell["errors"] = cell.get("errors", 0) + crashed[name][task]
    iqms = {name: iqm["value"] for name, each in algorithms.items() if (iqm := each["iqm"])}
    ranked = sorted(samples, key=lambda name: -iqms[name])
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


def _errors_without_score(scores: Sequence[Score]) -> int:
    return sum(score.errors for score in scores if math.isnan(score.value))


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


def _task(name: str, scores: list[Score]) -> Task:
    values, measure = [score.value for score in scores], scores[0].measure
    reference = next(filter(None, (score.reference for score in scores)), None)
    if measure == "success":
        source, (low, high) = "success", (0.0, 1.0)
    else:
        source, (low, high) = ("cases", reference) if reference else ("run", (min(values), max(values)))
    return {"name": name, "measure": measure, "low": low, "high": high, "normalised_by": source}


def _normalised(row: dict[str, list[Score]], tasks: list[Task], rng: np.random.Generator) -> SeedScores:
    cells = [sorted(row[task["name"]], key=lambda score: score.policy) for task in tasks]
    values = [
        (np.array([score.value for score in cell]) - task["low"]) / (task["high"] - task["low"])
        for cell, task in zip(cells, tasks, strict=True)
    ]
    return SeedScores(values, [tuple(score.policy for score in cell) for cell in cells], rng)


def _algorithm(name: str, row: dict[str, list[Score]], sample: SeedScores | None, thresholds: Array) -> Algorithm:
    return {
        "name": name,
        "tasks": {task: _cell(own) for task, own in row.items()},
        "iqm": sample.iqm() if sample else None,
        "mean": sample.mean() if sample else None,
        "median": sample.median() if sample else None,
        "optimality_gap": sample.optimality_gap() if sample else None,
        "profile": sample.profile(thresholds) if sample else None,
    }


def _cell(scores: list[Score]) -> OverSeeds:
    values = np.array([score.value for score in scores])
    interval = mean_interval(values) if all(each.is_comparable for each in scores) else None
    cell: OverSeeds = {
        "mean": float(values.mean()),
        "std": float(values.std(ddof=1)) if len(values) > 1 else None,
        "interval": np.clip(interval, 0, 1).tolist() if interval and scores[0].measure == "success" else interval,
        "seeds": [
            {"seed": each.training.seed, "steps": each.training.steps, "policy": each.policy, "score": each.value}
            for each in scores
        ],
    }
    if scores[0].measure == "return":
        for key in ("episodes", "errors", "mean_episodes"):
            cell[key] = sum(getattr(each, key) for each in scores)
    return cell


def learning_curves(scores: Sequence[Score]) -> list[Curve]:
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
    curves: list[Curve] = []
    for (algorithm, task), by_seed in runs.items():
        seeds = [sorted(own, key=lambda score: score.training.steps or 0) for own in by_seed.values()]
        if max(map(len, seeds)) < 2:
            continue
        assumed = [score.policy for own in seeds for score in own if algorithm in joined]
        if len(seeds) == 1:
            bands = {algorithm: _of_one_seed(seeds[0])}
        elif together := _over_seeds(seeds):
            bands = {algorithm: together}
        else:
            bands = {f"{algorithm}, seed {own[0].training.seed}": _of_one_seed(own) for own in seeds}
        measure, count = seeds[0][0].measure, len(seeds) // len(bands)
        for name, band in bands.items():
            curves.append(
                {"algorithm": name, "task": task, "measure": measure, "assumed_from": assumed, **band, "seeds": count}
            )
    return curves


def _folders_of_one_run(scores: Sequence[Score]) -> set[str]:
    """Files such as early.zip and late.zip are taken for checkpoints if they differ in nothing but name and steps."""
    runs = defaultdict[tuple[str | None, str | None, str], list[Training]](list)
    for each in (score.training for score in scores if score.training.folder):
        runs[each.folder, each.seed, each.task].append(each)
    counts = Counter((each.algorithm, each.seed, each.task) for each in (score.training for score in scores))
    alike, unlike = set[str](), set[str]()
    for (folder, _, _), files in runs.items():
        steps = {each.steps for each in files}
        same_settings = all(each.saved.settings and each.saved.settings == files[0].saved.settings for each in files)
        has_no_curve = all(counts[each.algorithm, each.seed, each.task] == 1 for each in files)
        if len(files) > 1:
            (alike if same_settings and has_no_curve and len(steps) == len(files) else unlike).add(str(folder))
    return alike - unlike - {score.training.algorithm for score in scores}


def _steps(checkpoints: list[Score]) -> Array:
    return np.array([score.training.steps for score in checkpoints])


def _of_one_seed(checkpoints: list[Score]) -> Band:
    low, high = zip(*(score.interval or (score.value, score.value) for score in checkpoints), strict=True)
    means = [score.value for score in checkpoints]
    return Band(steps=_steps(checkpoints).tolist(), mean=means, low=list(low), high=list(high))


def _over_seeds(seeds: list[list[Score]]) -> Band | None:
    """Over the steps that all seeds cover, with each seed's score interpolated. None if there are no such steps."""
    steps = np.unique(np.concatenate(list(map(_steps, seeds))))
    steps = steps[(steps >= max(_steps(own)[0] for own in seeds)) & (steps <= min(_steps(own)[-1] for own in seeds))]
    if len(steps) < 2:
        return None
    values = np.array([np.interp(steps, _steps(own), [score.value for score in own]) for own in seeds])
    mean, low, high = (over(values, axis=0).tolist() for over in (np.mean, np.min, np.max))
    return Band(steps=steps.tolist(), mean=mean, low=low, high=high)
