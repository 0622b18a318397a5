"""The evaluations of a training run, as its folder lists them."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from rollcast.data.entries import Stage
from rollcast.errors import InputError
from rollcast.policies.ppo import CHECKPOINT, read_checkpoint
from rollcast.recording import run_folder as files
from rollcast.recording.tensorboard import EventFile
from rollcast.stats.intervals import rate_interval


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
    """Some environments give a signal only when they succeed. Once a stage has had one, a stage without it has 0%."""
    if all(stage.get("success_rate") is None for stage in stages):
        return stages
    return [
        stage | {"success_rate": 0.0, "success_interval": rate_interval(0, played)}
        if (played := stage.get("episodes", 0) + stage.get("errors", 0)) and stage.get("success_rate") is None
        else stage
        for stage in stages
    ]


def listed_stages(evaluation_folder: Path) -> list[Stage]:
    return list(files.read_json(evaluation_folder / files.STAGES).get("stages", []))


def add_evaluation(folder: Path, stage: Stage) -> Stage:
    """Gives the stage as it is listed."""
    *_, stage = stages = _with_success_rates([*listed_stages(folder / files.EVALUATION), stage])
    files.write_json(folder / files.EVALUATION / files.STAGES, {"stages": stages})
    scalars = {"eval/mean_reward": stage["mean"], "eval/success_rate": stage["success_rate"]}
    if stage["errors"]:
        scalars["eval/error_rate"] = stage["errors"] / (stage["episodes"] + stage["errors"])
    # TensorBoard follows only the newest file of a folder, so these must not lie beside the training's curves.
    with contextlib.closing(EventFile(folder / files.TENSORBOARD / files.EVALUATION)) as file:
        file.write_scalars(stage["steps"], {tag: value for tag, value in scalars.items() if value is not None})
    return stage
