"""What a reader of the benchmark's tables must know. A warning is about numbers that may mislead."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollcast.core.errors import first_few
from rollcast.core.statistics import MOST_ERRORS
from rollcast.recording.scores import Score

NAMED = 5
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
            "All episodes of {} are errors, so the tables and curves leave that out.": list(unscored),
        }
    )


def benchmark_notes(table: Table, tasks: list[dict[str, Any]], incomplete: list[str]) -> list[str]:
    by_run = [task for task in tasks if task["normalised_by"] == "run"]
    return _sentences(
        {
            "With one training seed for a task, there is no interval over seeds: {}.": [
                name for name, count in _fewest_seeds(table).items() if count == 1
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


def _fewest_seeds(table: Table) -> dict[str, int]:
    return {name: min(map(len, row.values())) for name, row in table.items()}


def _differing_settings(seeds: list[Score]) -> list[str]:
    known = [each.training.saved.settings for each in seeds if each.training.saved.settings]
    names = dict.fromkeys(name for settings in known for name in settings)
    differing = [name for name in names if len({settings.get(name) for settings in known}) > 1]
    return ["algorithm"] if "algorithm" in differing else differing


def _sentences(names_by_text: Mapping[str, list[str]]) -> list[str]:
    return [text.format(first_few(names, NAMED)) for text, names in names_by_text.items() if names]
