import json
import os
import re
import sys
from typing import Any

import click

from rollcast.cli.closing import closing_lines
from rollcast.cli.help_sections import SectionedCommand
from rollcast.cli.options import (
    agent_options,
    allow_changes_option,
    check_threshold,
    env_options,
    format_option,
    frame_options,
    given,
    literal_option,
    max_steps_option,
    model_options,
    pairs_option,
    pool_options,
    request_options,
    seed_option,
    seeding_option,
    threshold_option,
    trigger_options,
)
from rollcast.cli.output import output_to_stderr
from rollcast.core.errors import InputError

POLICY_HELP = """random (the default), file.py:name, module:name, a .zip, .onnx, .pt2 or .pt file, or a ws:// address
(ws://a,ws://b for replicas). For several, repeat it, or give a folder or a quoted pattern such as
'logs/{algorithm}/{task}/seed{seed}/*.zip'."""

VARY_HELP = """Give each episode its own value of an environment argument, or of options.KEY for reset, from a range
or a list. Repeatable."""

SUCCESS_HELP = """What counts as success: an info key, a return to reach, or file.py:function.
[default: info's is_success or success]"""

UNTIL_DECIDED_HELP = """Stop once one policy is clearly the best, or a single policy is clearly above or below
--min-success or --min-return. --episodes is then the most to play, by default 1,000."""

SECTIONS = {
    "Common options": "--policy --episodes --out --seed --env-arg --success --best --worst --failed --workers",
    "Environment": "--cases --vary --wrapper --max-steps --steps --seeding --in-order --python --process-per-slot",
    "Policy": "--policy-arg --deterministic --trust-code --follow --observe --latency --policy-for --team",
    "Scores and decisions": "--success-when --record --min-success --min-return --until-decided --interval-width "
    "--return-range --measure --no-audit",
    "Which videos to keep": "--rank-by --every --rank-every --clip-when --clip-length --slot --grid --capture",
    "What videos show": "--picture --caption --size --fps --frame-every --video-format --render-arg --adjust-camera "
    "--overlay --overlay-style --bgr --pixel-range",
    "Workers and clusters": "--address --send-env --envs-per-worker --cpus-per-worker --gpus-per-worker --resource "
    "--hang-timeout --shared-inference --inference-gpus",
    "The run folder": "--resume --allow-changes --json --keep-actions --keep-observations --plot-interval",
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
@seed_option
@click.option("--out", metavar="DIR", help="The run folder.  [default: a new one under runs/]")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@click.option("--resume", is_flag=True, help="Finish or extend the run in --out.")
@allow_changes_option
@env_options
@click.option("--vary", multiple=True, metavar="KEY=LOW:HIGH|A,B,C", help=VARY_HELP)
@model_options
@agent_options
@request_options
@click.option("--cases", metavar="FILE", help="Scenarios to play, in a CSV, JSON, JSON Lines or YAML file.")
@click.option(
    "--follow", type=float, metavar="SECONDS", help="Keep evaluating new checkpoints; stop after SECONDS without one."
)
@max_steps_option
@seeding_option
@click.option("--best", type=int, metavar="K", help="Keep videos of the best K episodes.  [default: 3]")
@click.option("--worst", type=int, metavar="K", help="Keep videos of the worst K episodes.")
@literal_option("--failed", "K|all", "Keep videos of K episodes that did not succeed.")
@click.option(
    "--rank-by",
    metavar="WHAT",
    help="What makes an episode the best: return (the default), length, an info key, or file.py:function.",
)
@trigger_options
@frame_options
@format_option
@click.option(
    "--capture",
    metavar="auto|reuse|fresh|live",
    help="Render by replay, in a reused or a fresh environment, or live as episodes play.  [default: auto]",
)
@click.option(
    "--keep-observations", is_flag=True, default=None, help="Store the observations, so that an export needs no replay."
)
@click.option("--keep-actions", metavar="all|ranked", help="Which episodes can be replayed later.  [default: all]")
@click.option(
    "--record",
    multiple=True,
    metavar="[start:|sum:][obs:]PATH",
    help="Store values from info with each episode. Repeatable.",
)
@literal_option("--success", "WHAT", SUCCESS_HELP)
@click.option(
    "--success-when",
    metavar="end|any",
    help="Count success at the last step, or at any.  [default: any for info's success, otherwise end]",
)
@click.option(
    "--in-order",
    is_flag=True,
    default=None,
    help="Play one copy of the environment, episode after episode, as a plain loop does.",
)
@click.option("--no-audit", is_flag=True, help="Do not check episodes by playing them again in a new environment.")
@threshold_option("--min-return", "Exit with 3 if the mean return is below this.")
@threshold_option("--min-success", "Exit with 3 if the success rate is below this, from 0 to 1.", 0, 1)
@click.option("--until-decided", is_flag=True, help=UNTIL_DECIDED_HELP)
@click.option(
    "--interval-width",
    type=float,
    metavar="X",
    help="With --until-decided and one policy: stop once the interval is this narrow.",
)
@click.option(
    "--return-range",
    type=(float, float),
    metavar="LOW HIGH",
    help="The lowest and highest possible return, which --until-decided needs to decide by return.",
)
@click.option(
    "--measure",
    metavar="success|return",
    help="What decisions, tables and curves go by.  [default: success, if there is a signal]",
)
@click.option(
    "--plot-interval",
    type=float,
    metavar="SECONDS",
    help="The time between updates of the plots and the page.  [default: 30]",
)
@pool_options
@click.option(
    "--envs-per-worker",
    type=int,
    metavar="N",
    help="Environments in each worker, which is the policy's batch size.  [default: 16]",
)
@click.option("--cpus-per-worker", type=float, metavar="N", help="CPUs for each worker.  [default: 1]")
@click.option("--gpus-per-worker", type=float, metavar="N", help="GPUs for each worker; fractions work.")
@pairs_option("--resource", "resources", "A custom Ray resource for each worker. Repeatable.")
@click.option(
    "--hang-timeout", type=float, metavar="SECONDS", help="Replace a worker whose step takes longer.  [default: 600]"
)
@click.option(
    "--shared-inference", is_flag=True, help="Keep one copy of the policy, in an actor that serves the workers."
)
@click.option(
    "--inference-gpus", type=float, metavar="N", help="GPUs for --shared-inference.  [default: 1 where there is one]"
)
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
    PettingZoo's. Give several to evaluate on several tasks.
    """
    from rollcast.rollout.preflight import Preflight
    from rollcast.rollout.session import Session
    from rollcast.workflows.run import run_session

    session, policy = None, policies if len(policies) > 1 else (*policies, None)[0]
    thresholds = {measure: options.pop(f"min_{measure}") for measure in ("return", "success")}
    if options["until_decided"]:
        options |= {f"min_{measure}": least for measure, least in thresholds.items()}
    if options["vary"]:
        options["min_success"] = thresholds["success"]
    if len(env) > 1:
        options["cases"] = _tasks(env, options["cases"])
    try:
        with output_to_stderr():
            session = Session(Preflight(env[0], policy, given(options) | {"progress": True}, caller_waits=True))
            run_session(session, episodes, steps)
    finally:
        if session and session.summary:
            click.echo(json.dumps(session.summary, indent=2) if as_json else "\n".join(closing_lines(session.summary)))
    assert session.summary
    if session.summary["errors"]:
        sys.exit(1)
    _check_thresholds(session.summary, thresholds)


def _tasks(envs: tuple[str, ...], cases: str | None) -> Any:
    from rollcast.envs.cases import Tasks

    if files := [env for env in envs if os.path.exists(env) and not re.search(r"-v\d+$", env)]:
        raise InputError(
            f"{files[0]} is a path, not an environment. If the shell expanded a pattern for --policy, put it in quotes."
        )
    if cases is not None:
        raise InputError(
            "Give several ENV or --cases, not both. A cases file can name each case's environment in a column env."
        )
    return Tasks.of(envs)


def _check_thresholds(summary: dict[str, Any], thresholds: dict[str, float | None]) -> None:
    """For each policy, so that a good one cannot hide a bad one. Those that --until-decided dropped do not count."""
    decision = summary["decision"] or {"policies": [], "outcome": None}
    beaten = {each["name"] for each in decision["policies"] if each["beaten_by"] is not None}
    for results in (each for each in summary["policies"] or [summary] if each.get("name") not in beaten):
        values = {"return": results["return"]["mean"], "success": results["success_rate"]}
        if decision["outcome"] in ("above", "below"):
            values[decision["by"]] = decision["policies"][0]["mean"]
        whose = f" of {results['name']}" if "name" in results else ""
        check_threshold(f"The mean return{whose}", values["return"], thresholds["return"])
        check_threshold(f"The success rate{whose}", values["success"], thresholds["success"])
