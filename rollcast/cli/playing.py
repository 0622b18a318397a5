"""The commands that play an environment: run, train, watch, serve and doctor."""

import json
import shlex
import sys
from typing import Any

import click

from rollcast.analysis.results import Summary
from rollcast.cli.options import (
    ENV_OPTIONS,
    MODEL_OPTIONS,
    POOL_OPTIONS,
    SectionedCommand,
    check_threshold,
    flags,
    given,
    host_option,
    json_option,
    output_to_stderr,
    pairs_option,
)
from rollcast.options.secrets import Scrubber
from rollcast.options.settings import CONFIGS, OPTIONS, VideoOptions
from rollcast.report.terminal import closing_lines, estimate, headline_lines, page_line, short_path

POLICY_HELP = """random (the default), file.py:name, module:name, a .zip, .onnx, .pt2 or .pt file, a folder of RLlib's
or LeRobot's, an s3:// or hf:// URL, or a ws:// address (ws://a,ws://b for replicas). For several, repeat it, or give a
folder or a quoted pattern such as 'logs/{algorithm}/{task}/seed{seed}/*.zip'."""
FLAGS = [each for each in OPTIONS.values() if "python only" not in each.tags]
COMMON = [each.name for each in FLAGS if "common" in each.tags]
SECTIONS = {
    "Common options": ["policies", "episodes", "steps", *COMMON, "as_json"],
    **{
        config.heading: [each.name for each in config.options if each in FLAGS and each.name not in COMMON]
        for config in CONFIGS
    },
}
EXAMPLES = (
    "# Evaluate your policy, and keep videos of its best and worst episodes:\n"
    "rollcast run CartPole-v1 --policy policy.py:act --episodes 200 --best 3 --worst 3",
    "# Evaluate a policy server on several tasks, and keep videos of five failures of each:\n"
    "rollcast run arm.py:Arm --cases tasks.csv --policy ws://localhost:8000 --failed 5",
    "# Play many episodes on a Ray cluster, and continue where the last try stopped:\n"
    "rollcast run LunarLander-v3 --policy agent.zip --episodes 100000 --address auto --out runs/big --resume",
)


@click.command(cls=SectionedCommand, sections=SECTIONS, examples=EXAMPLES)
@click.argument("env", nargs=-1, required=True)
@click.option("--policy", "policies", metavar="SPEC", multiple=True, help=POLICY_HELP)
@click.option("--episodes", type=int, metavar="N", help="How many episodes to play, of each case.  [default: 100]")
@click.option("--steps", type=int, metavar="N", help="In place of --episodes: play whole episodes until N steps.")
@json_option
@flags(*(each.name for each in FLAGS))
def run(
    env: tuple[str, ...],
    policies: tuple[str, ...],
    episodes: int | None,
    steps: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Play a policy in ENV, record every episode, and keep videos of the best.

    ENV is a Gymnasium id, module:EnvId, gymnax:Id, or a factory or class as file.py:name or module:name, which may be
    PettingZoo's. Give several to evaluate on several tasks, or suite:NAME for a published benchmark.
    """
    from rollcast.plan.preflight import Preflight
    from rollcast.rollout.session import Session
    from rollcast.tools.run import run_session

    session = None
    policy = policies if len(policies) > 1 else (*policies, None)[0]
    thresholds = {measure: options.pop(f"min_{measure}") for measure in ("return", "success")}
    for measure, least in thresholds.items():
        OPTIONS[f"min_{measure}"].checked(least)
    if options["until_decided"]:
        options |= {f"min_{measure}": least for measure, least in thresholds.items()}
    if options["vary"]:
        options["min_success"] = thresholds["success"]
    try:
        with output_to_stderr():
            session = Session(Preflight(env, policy, given(options) | {"progress": True}, caller_waits=True))
            run_session(session, episodes, steps)
    finally:
        if session and session.summary:
            click.echo(json.dumps(session.summary, indent=2) if as_json else "\n".join(closing_lines(session.summary)))
    assert session.summary
    if session.summary["errors"]:
        sys.exit(1)
    _check_thresholds(session.summary, thresholds)


def _check_thresholds(summary: Summary, thresholds: dict[str, float | None]) -> None:
    """For each policy, so that a good one cannot hide a bad one. Those that --until-decided dropped do not count."""
    decision = summary["decision"] or {"policies": [], "outcome": None}
    beaten = {each["name"] for each in decision["policies"] if each["beaten_by"] is not None}
    for results in (each for each in summary["policies"] or [summary] if each.get("name") not in beaten):
        values = {"return": results["return"]["mean"], "success": results["success_rate"]}
        whose = f" of {results['name']}" if "name" in results else ""
        if decision["outcome"] in ("above", "below"):
            values[decision["by"]], whose = decision["policies"][0]["mean"], f"{whose} at the decision"
        check_threshold(f"The mean return{whose}", values["return"], thresholds["return"])
        check_threshold(f"The success rate{whose}", values["success"], thresholds["success"])


@click.command()
@click.argument("env")
@click.option("--steps", type=int, required=True, metavar="N", help="Train until N steps have been played.")
@flags("seed")
@click.option(
    "--out", metavar="DIR", help="The run folder. It can later be given as --policy.  [default: a new one under runs/]"
)
@click.option("--resume", is_flag=True, help="Continue from the checkpoint in --out.")
@flags("allow_changes", "track")
@json_option
@pairs_option("--set", "settings", "A setting of PPO, such as learning_rate=3e-4. Repeatable.")
@click.option("--config", metavar="FILE", help="Settings in YAML or JSON. --set overrides them.")
@click.option(
    "--device", default="cpu", show_default=True, metavar="DEVICE", help="The learner's device, such as cuda:1."
)
@click.option(
    "--best",
    type=int,
    default=1,
    show_default=True,
    metavar="K",
    help="Keep videos of the best K and the worst K of each evaluation.",
)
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
    from rollcast.report.command import flags_for
    from rollcast.runtime.tasks import sigterm_as_ctrl_c
    from rollcast.tools.train import Training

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


@click.command()
@click.argument("env")
@click.option(
    "--policy", default="random", show_default=True, metavar="SPEC", help="The policy, named as for `rollcast run`."
)
@click.option("--envs", type=int, default=4, show_default=True, metavar="N", help="Environments in the window.")
@click.option("--episodes", type=int, metavar="N", help="Stop after episodes 0 to N-1.  [default: never]")
@flags(
    "seed",
    "max_steps",
    *ENV_OPTIONS,
    *MODEL_OPTIONS,
    "policy_for",
    "team",
    "observe",
    "latency",
    *(each.name for each in VideoOptions.options if each.name != "video_format"),
)
def watch(env: str, policy: str, envs: int, episodes: int | None, **options: object) -> None:
    """Show a policy playing ENV, live in a window. Escape or Q closes it."""
    from rollcast.runtime.output import logging_to_stderr
    from rollcast.tools import watch

    with logging_to_stderr():
        watch.watch(env, policy, envs, episodes, given(options))


@click.command()
@click.argument("spec")
@host_option
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    metavar="PORT",
    help="The port to listen on; 0 takes a free one.",
)
@click.option(
    "--env", metavar="ENV", help="The environment whose spaces the policy gets. Rollcast's clients send theirs."
)
@flags(*ENV_OPTIONS, *MODEL_OPTIONS)
@click.option(
    "--batch",
    type=click.IntRange(1, 4096),
    default=32,
    show_default=True,
    metavar="N",
    help="The most clients to answer with one call of the policy.",
)
@click.option(
    "--max-message-mb",
    type=click.FloatRange(0.001, 4096),
    default=64,
    show_default=True,
    metavar="MB",
    help="The size of the largest request to accept.",
)
def serve(
    spec: str, host: str, port: int, env: str | None, batch: int, max_message_mb: float, **options: object
) -> None:
    """Serve the policy SPEC over WebSocket, in the openpi protocol."""
    import asyncio

    from rollcast.options.settings import Settings
    from rollcast.runtime.output import logging_to_stderr
    from rollcast.tools import serve

    with logging_to_stderr():
        asyncio.run(
            serve.serve(
                spec, env, Settings.from_keywords(given(options)), host, port, batch, int(max_message_mb * 2**20)
            )
        )


@click.command()
@click.argument("env", default="CartPole-v1")
@flags(*ENV_OPTIONS)
@click.option("--address", metavar="ADDRESS", help="Check every node of this Ray cluster.")
def doctor(env: str, env_args: dict[str, Any], address: str | None, **options: object) -> None:
    """Show versions and cores, and check that ENV (by default CartPole-v1) can render and encode here."""
    from rollcast.tools.doctor import examine

    with output_to_stderr():
        checks = examine(env, env_args, address, **given(options))
    for check in checks:
        click.echo(f"{'ok' if check.passed else 'PROBLEM':<8}{check.topic:<11}{check.finding}")
    sys.exit(0 if all(check.passed for check in checks) else 1)
