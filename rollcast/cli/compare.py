import json
from collections.abc import Iterator, Mapping
from typing import Any

import click

from rollcast.cli.options import check_threshold, output_to_stderr, printable, stand_in_option, threshold_option


@click.command()
@click.argument("run_a")
@click.argument("run_b")
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
@click.option(
    "--videos", type=int, default=3, show_default=True, metavar="K", help="Make videos of the K worst changes."
)
@click.option("--out", metavar="DIR", help="For the page and the videos.  [default: a new folder under runs/]")
@stand_in_option
@threshold_option("--min-difference", "Exit with 3 if B's mean return minus A's is below this.")
def compare(run_a: str, run_b: str, as_json: bool, min_difference: float | None, **options: Any) -> None:
    """Compare RUN_B with RUN_A on the episodes that share a seed."""
    from rollcast.runtime.console import logging_to_stderr
    from rollcast.workflows import compare

    with output_to_stderr(), logging_to_stderr():
        result = compare.compare(run_a, run_b, **options)
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(_lines(result)))
    check_threshold("The difference", result["difference"]["mean"], min_difference)


def _lines(result: Mapping[str, Any]) -> Iterator[str]:
    difference = result["difference"]
    yield "Mean return   A {a:,.2f}, B {b:,.2f}".format(**result["means"])
    if difference["low"] is None:
        yield f"B minus A     {difference['mean']:+,.2f} (too few independent episodes for an interval)"
    else:
        verdict = (
            "B is better" if difference["low"] > 0 else "B is worse" if difference["high"] < 0 else "no clear change"
        )
        yield "B minus A     {mean:+,.2f} (95%: {low:+,.2f} to {high:+,.2f}): ".format(**difference) + verdict
    if result["paired"]:
        left_out = f"; {result['unpaired']:,} episodes have no partner" * bool(result["unpaired"])
        yield "{pairs:,} pairs: B wins {wins:,}, loses {losses:,} and ties {ties:,}".format(**result) + left_out
    for pair in result["worst"][:5]:
        video = f"  {result['folder']}/{pair['video']}" if pair["video"] else ""
        what = "episode {episode_b} (seed {seed}): {return_a:,.2f} to {return_b:,.2f}".format(**pair)
        yield f"Got worse     {printable(pair['case']) + ' ' if pair['case'] else ''}{what}{video}"
    if "folder" in result:
        yield f"Page          {result['folder']}/index.html"
