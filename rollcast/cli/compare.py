import json
from collections.abc import Iterator, Mapping
from typing import Any

import click

from rollcast.cli.closing import MOST_GROUPS, policy_name, table_lines
from rollcast.cli.options import (
    check_threshold,
    flags,
    json_option,
    stand_in_option,
    stored_code_options,
    threshold_option,
)
from rollcast.cli.output import output_to_stderr
from rollcast.core.errors import InputError
from rollcast.core.printable import printable

LISTED = 5
POLICY_HELP = "Choose one of a run's policies. Give it once for both runs, or twice for A and then B."
VIDEOS_HELP = "Make side-by-side videos of K lost successes, K gained ones, and the K largest falls in return."


@click.command()
@click.argument("run_a")
@click.argument("run_b", required=False)
@click.option("--policy", multiple=True, metavar="NAME", help=POLICY_HELP)
@json_option
@click.option("--videos", type=int, default=3, show_default=True, metavar="K", help=VIDEOS_HELP)
@click.option(
    "--out", metavar="DIR", help="The folder for the page and the videos.  [default: a new folder under runs/]"
)
@flags("team")
@stand_in_option
@stored_code_options
@threshold_option("--min-difference", "Exit with 3 if B's mean return minus A's is below this.")
@threshold_option(
    "--min-success-difference", "Exit with 3 if B's success rate minus A's is below this, from -1 to 1.", -1, 1
)
def compare(run_a: str, run_b: str | None, as_json: bool, **options: Any) -> None:
    """Compare RUN_B with RUN_A on the episodes that share a seed, or two policies of RUN_A."""
    from rollcast.runtime.console import logging_to_stderr
    from rollcast.workflows.compare import compare

    min_return, min_success = options.pop("min_difference"), options.pop("min_success_difference")
    with output_to_stderr(), logging_to_stderr():
        result = compare.compare(run_a, run_b, **options)
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(_comparison_lines(result)))
    if result["different_rules"] and (min_return is not None or min_success is not None):
        raise InputError(result["different_rules"])
    if result["errors"]["too_many"]:
        check_threshold("With so many errors, the difference", None, min_return)
    check_threshold("The difference", result["difference"]["mean"], min_return)
    check_threshold("The difference in success", result["success"] and result["success"]["difference"], min_success)


def _comparison_lines(result: Mapping[str, Any]) -> Iterator[str]:
    from rollcast.recording.report import comparison as words

    success, returns = result["success"], result["means"] | result["difference"]
    yield words.headline(result)
    for name in "ab":
        yield f"{name.upper():<14}{printable(result[name])}, with {policy_name(result['policies'][name])}"
    if "team" in result:
        yield f"Agents        {printable(', '.join(result['team']))}"
    if success:
        test = "" if success["p_value"] is None else f", p = {success['p_value']:.2g}"
        yield f"Success       A {success['a']:.1%}, B {success['b']:.1%}: {words.change(success, '.1%')}{test}"
    extent = f", {result['means_extent']}" if result["means_extent"] else ""
    legend = "" if returns["low"] is None else "  [95% intervals]"
    change = words.change(returns | {"difference": returns["mean"]}, ",.2f")
    yield f"Mean return   A {returns['a']:,.2f}, B {returns['b']:,.2f}: {change}{extent}{legend}"
    if result["paired"]:
        counts = "B wins {wins:,}, loses {losses:,} and ties {ties:,}".format(**result)
        counts = "B gains {gained:,} successes and loses {lost:,}".format(**success) if success else counts
        left_out = f"; {result['unpaired']:,} episodes have no partner" if result["unpaired"] else ""
        yield f"Pairs         {result['pairs']:,}: {counts}{left_out}"
    for note in filter(None, [*result["notes"], words.about_errors(result)]):
        yield f"Note          {note}"
    if rows := words.case_rows(result):
        yield from table_lines([*rows[:-1][: MOST_GROUPS + 1], rows[-1]])
        hidden = len(result["cases"]) - MOST_GROUPS
        more = f" --json has {hidden:,} more cases." if hidden > 0 else ""
        yield f"  The cases' intervals hold together at 95%.{more}"
    yield from _episode_lines(result)
    if "folder" in result:
        yield f"Page          {result['folder']}/index.html"


def _episode_lines(result: Mapping[str, Any]) -> Iterator[str]:
    has_changed_success = result["lost"] or result["gained"]
    titles = {"lost": "Lost", "gained": "Gained"} if has_changed_success else {"worst": "Got worse"}
    for kind, title in titles.items():
        for pair in result[kind][:LISTED]:
            video = f"  {result['folder']}/{pair['video']}" if pair["video"] else ""
            what = "{case} episode {episode_b} (seed {seed}): return {return_a:,.2f} to {return_b:,.2f}".format(**pair)
            yield f"{title:<14}{printable(what.lstrip())}{video}"
    for name in "ab":
        for error in [each for each in result["errors"]["first"] if each["side"] == name][:LISTED]:
            what = f"{error['case']} episode {error['episode']}: {error['error'].strip().splitlines()[-1]}"
            yield f"Error in {name.upper()}    {printable(what.lstrip())}"
