"""The evaluations of a training run, as its folder lists them."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from rollcast.data.entries import Results, Stage, StageResults
from rollcast.errors import InputError
from rollcast.policies.ppo import CHECKPOINT, read_checkpoint
from rollcast.recording import run_folder as files
from rollcast.recording.tensorboard import EventFile
from rollcast.stats.intervals import rate_interval

MOST_CURVES = 50


class TrainingProgress(NamedTuple):
    """How far a training run has come. Only `rollcast train` knows its steps, which include unfinished episodes'."""

    stages: list[Stage]
    steps: int | None


def read_progress(folder: Path) -> TrainingProgress:
    """`rollcast train` lists the stages in its checkpoint, so a resumed run has only those that led to its weights."""
    if (path := folder / CHECKPOINT).is_file() and not path.is_symlink():
        with contextlib.suppress(InputError):  # it is then no checkpoint of this run's
            notes = read_checkpoint(path.read_bytes(), path)[0]
            return TrainingProgress(_with_success_rates(notes["evaluations"]), notes["steps"])
    return TrainingProgress(_with_success_rates(listed_stages(folder / files.EVALUATION)), None)


def read_evaluations(folder: Path) -> list[Stage]:
    return read_progress(folder).stages


def _with_success_rates(stages: list[Stage]) -> list[Stage]:
    """Some environments give a signal only when they succeed. Once a stage has had one, another without it has 0%."""
    signalling = {_own_cases(stage) for stage in stages if stage.get("success_rate") is not None}
    return [
        stage | {"success_rate": 0.0, "success_interval": rate_interval(0, played)}
        if (played := stage.get("episodes", 0) + stage.get("errors", 0))
        and stage.get("success_rate") is None
        and _own_cases(stage) in signalling
        else stage
        for stage in stages
    ]


def _own_cases(stage: Stage) -> frozenset[str]:
    """Stages with other cases may be of another task."""
    return frozenset(stage.get("cases", ()) if stage.get("has_own_cases") else ())


def listed_stages(evaluation_folder: Path) -> list[Stage]:
    return list(files.read_json(evaluation_folder / files.STAGES).get("stages", []))


def add_evaluation(folder: Path, stage: Stage) -> Stage:
    """Gives the stage as it is listed."""
    *_, stage = stages = _with_success_rates([*listed_stages(folder / files.EVALUATION), stage])
    files.write_json(folder / files.EVALUATION / files.STAGES, {"stages": stages})
    # TensorBoard follows only the newest file of a folder, so these must not lie beside the training's curves.
    with contextlib.closing(EventFile(folder / files.TENSORBOARD / files.EVALUATION)) as file:
        file.write_scalars(stage["steps"], scalars_of(stage))
    return stage


def stage_results(results: Results) -> StageResults:
    return {
        "episodes": results["episodes"],
        "errors": results["errors"],
        "mean": results["return"]["mean"],
        "interval": results["return"]["intervals"]["mean"],
        "success_rate": results["success_rate"],
        "success_interval": results["success_interval"],
    }


def results_by_curve(stage: Stage) -> dict[str, StageResults]:
    """The curves that a stage is a point of: the rollout's own, which has no name, and each of its cases'."""
    own: dict[str, StageResults] = {} if stage.get("has_own_cases") else {"": stage}
    return own | dict(list(stage.get("cases", {}).items())[:MOST_CURVES])


def scalars_of(stage: Stage, with_intervals: bool = False) -> dict[str, float]:
    """Under the names that Stable-Baselines3 gives them."""
    found: dict[str, float] = {}
    for case, results in results_by_curve(stage).items():
        scalars = {"mean_reward": results["mean"], "success_rate": results.get("success_rate")}
        if errors := results.get("errors"):
            scalars["error_rate"] = errors / (results["episodes"] + errors)
        for name, interval in (
            ("mean_reward", results.get("interval")),
            ("success_rate", results.get("success_interval")),
        ):
            if with_intervals and interval:
                scalars[f"{name}_low"], scalars[f"{name}_high"] = interval
        prefix = f"eval/{files.safe_name(case)}/" if case else "eval/"
        found |= {prefix + name: value for name, value in scalars.items() if value is not None}
    return found
