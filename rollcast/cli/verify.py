import json
import sys
from typing import Any

import click

from rollcast.cli.options import (
    POOL_OPTIONS,
    flags,
    given,
    stored_code_options,
)
from rollcast.cli.output import output_to_stderr
from rollcast.core.printable import printable

LISTED = 5


@click.command()
@click.argument("run")
@click.option("--episodes", type=int, metavar="N", help="Check only N episodes, spread over the cases.  [default: all]")
@click.option("--python", metavar="PATH", help="Replay in this Python, which has another version of the simulator.")
@click.option("--env", metavar="ENV", help="Replay in this environment, in place of the run's.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, with every episode that differs.")
@stored_code_options
@flags(*POOL_OPTIONS)
def verify(run: str, as_json: bool, **options: Any) -> None:
    """Replay the stored actions of the run folder RUN, to see whether the simulator has changed.

    The exit status is 3 if any episode differs.
    """
    from rollcast.recording.report.verification import difference_rows, verification_sentences
    from rollcast.runtime.console import logging_to_stderr
    from rollcast.runtime.tasks import sigterm_as_ctrl_c
    from rollcast.workflows import verify

    with output_to_stderr(), logging_to_stderr(), sigterm_as_ctrl_c():
        result = verify.verify(run, **given(options))
    lines = list(verification_sentences(result))
    for episode, step, detail, evidence, stored, replayed in difference_rows(result, LISTED)[1:]:
        lines.append(
            f"  Episode {episode}, step {step}: {detail}. The sum of rewards goes from {stored} to {replayed}."
        )
        lines.append(f"    {evidence}")
    if len(result["differing"]) > LISTED:
        lines.append(f"  --json lists the other {len(result['differing']) - LISTED:,}.")
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(map(printable, lines)))
    sys.exit(3 if result["differing"] else 0)
