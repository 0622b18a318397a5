import json
import sys
from typing import Any

import click

from rollcast.cli.closing import closing_lines
from rollcast.cli.options import SectionedCommand, check_threshold, flags, given, json_option
from rollcast.cli.output import output_to_stderr
from rollcast.options.settings import CONFIGS, OPTIONS

POLICY_HELP = """random (the default), file.py:name, module:name, a .zip, .onnx, .pt2 or .pt file, or a ws:// address
(ws://a,ws://b for replicas). For several, repeat it, or give a folder or a quoted pattern such as
'logs/{algorithm}/{task}/seed{seed}/*.zip'."""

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
    PettingZoo's. Give several to evaluate on several tasks.
    """
    from rollcast.rollout.preflight import Preflight
    from rollcast.rollout.session import Session
    from rollcast.workflows.run import run_session

    session, policy = None, policies if len(policies) > 1 else (*policies, None)[0]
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
