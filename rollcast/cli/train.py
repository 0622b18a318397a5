import json
import shlex
from typing import Any

import click

from rollcast.cli.closing import estimate, headline_lines, page_line, short_path
from rollcast.cli.options import (
    ENV_OPTIONS,
    POOL_OPTIONS,
    flags,
    given,
    json_option,
    pairs_option,
)
from rollcast.cli.output import output_to_stderr
from rollcast.core.secrets import Scrubber


@click.command()
@click.argument("env")
@click.option("--steps", type=int, required=True, metavar="N", help="Train until N steps have been played.")
@flags("seed")
@click.option(
    "--out", metavar="DIR", help="The run folder. It can later be given as --policy.  [default: a new one under runs/]"
)
@click.option("--resume", is_flag=True, help="Continue from the checkpoint in --out.")
@flags("allow_changes")
@json_option
@pairs_option("--set", "settings", "A setting of PPO, such as learning_rate=3e-4. Repeatable.")
@click.option("--config", metavar="FILE", help="Settings in YAML or JSON. --set overrides them.")
@click.option(
    "--device", default="cpu", show_default=True, metavar="DEVICE", help="The learner's device, such as cuda:1."
)
@click.option("--best", type=int, default=1, show_default=True, metavar="K", help="Videos to keep of each evaluation.")
@flags(*ENV_OPTIONS, "max_steps", "seeding", *POOL_OPTIONS)
def train(
    env: str,
    steps: int,
    as_json: bool,
    settings: dict[str, Any],
    config: str | None,
    device: str,
    best: int,
    **options: Any,
) -> None:
    """Train a policy for ENV with PPO."""
    import asyncio

    from rollcast.learner.hyperparameters import read_settings
    from rollcast.recording.report.command import flags_for
    from rollcast.runtime.tasks import sigterm_as_ctrl_c
    from rollcast.workflows.train import Training

    training = None
    try:
        with output_to_stderr(), sigterm_as_ctrl_c():
            settings = (read_settings(config) if config else {}) | settings
            training = Training(env, steps, settings, device, best, given(options) | {"progress": True})
            asyncio.run(training.run())
    finally:
        if training and (summary := training.rollout.summary):
            folder = short_path(summary["folder"])
            result = {"trained_steps": training.steps, "evaluations": training.evaluations}
            lines = [
                f"{each['steps']:>12,} steps: mean return {estimate(each['mean'], None)}"
                for each in training.evaluations
            ]
            if best and training.evaluations:
                lines.append(f"Videos   {folder}/evaluation/videos")
            again = ["rollcast", "run", env, "--policy", folder]
            again += [word for each in options["wrappers"] for word in ("--wrapper", each)]
            for name in ("env_args", "max_steps", "python", "process_per_slot"):
                again += flags_for(name, options[name])
            lines += headline_lines(summary) if training.evaluations else []
            lines.append(page_line(folder))
            lines.append(
                f"Trained for {training.steps:,} steps. Evaluate with: {shlex.join(Scrubber().command(again))}"
            )
            click.echo(json.dumps(summary | result, indent=2) if as_json else "\n".join(lines))
