import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from rollcast.cli.closing import estimate, table_lines
from rollcast.cli.options import (
    POOL_OPTIONS,
    flags,
    given,
    json_option,
    literal_option,
    moved_python_option,
    stand_in_option,
    stored_code_options,
)
from rollcast.cli.output import output_to_stderr
from rollcast.core.printable import printable


@click.command()
@click.argument("run")
@click.argument("episode", type=int)
@click.option("--policy", metavar="SPEC", help="The policy that takes over.  [default: the run's policy]")
@click.option(
    "--points",
    type=int,
    metavar="N",
    help="How many steps to branch from. More are added where success drops.  [default: 9]",
)
@click.option("--tries", type=int, metavar="N", help="How many tries to play from each step.  [default: 20]")
@click.option("--reseed-env", is_flag=True, help="Give the environment new randomness at the branch too.")
@literal_option(
    "--success",
    "WHAT",
    "What counts as success: an info key, a return to reach, or file.py:function.  [default: the run's]",
)
@json_option
@flags("deterministic")
@stored_code_options
@stand_in_option
@moved_python_option
@flags(*POOL_OPTIONS)
def branch(run: str, episode: int, as_json: bool, **options: Any) -> None:
    """Find the step after which EPISODE of the run folder RUN could no longer succeed.

    It is replayed to each of several steps, and a policy carries on from there many times.
    """
    from rollcast.runtime.console import logging_to_stderr
    from rollcast.runtime.tasks import sigterm_as_ctrl_c
    from rollcast.workflows import branch

    with output_to_stderr(), logging_to_stderr(), sigterm_as_ctrl_c():
        result = branch.branch(run, episode, **given(options))
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(_branch_lines(result, run)))


def _branch_lines(result: Mapping[str, Any], run: str) -> Iterator[str]:
    from rollcast.recording.report.branches import branch_sentences

    table = [("from step", "success", "mean return")]
    for point in result["points"]:
        success = estimate(point["success_rate"], point["success_interval"], ".0%")
        table.append((f"{point['step']:,}", success, estimate(point["return"], point["return_interval"])))
    yield from table_lines(table)
    yield from branch_sentences(result)
    for note in result["notes"]:
        yield f"Note     {printable(note)}"
    if result["video"]:
        yield f"Video    {printable(Path(run, result['video']))}"
