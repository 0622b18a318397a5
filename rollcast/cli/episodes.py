import json
from typing import Any

import click

from rollcast.core.printable import printable


@click.command()
@click.argument("run")
@click.option("--json", "as_json", is_flag=True, help="One JSON object for each line, with every column.")
@click.option("--errors", is_flag=True, help="Only the episodes that could not be played, with their tracebacks.")
def episodes(run: str, as_json: bool, errors: bool) -> None:
    """List the episodes of the run folder RUN, in order. It may still be running."""
    from rollcast.workflows.stored import open_run

    rows = (row for row in open_run(run).rows() if row["error"] or not errors)
    if not (as_json or errors):
        print(f"{'episode':>8} {'seed':>11} {'return':>12} {'length':>8}  outcome")
    for row in rows:
        if as_json:
            print(json.dumps(row))
        elif errors:
            print(*map(printable, row["error"].splitlines()), sep="\n", end="\n\n")
        else:
            print(_row_line(row))


def _row_line(row: dict[str, Any]) -> str:
    from rollcast.core.variation import shown_values

    start = f"{row['episode']:>8} {'' if row['seed'] is None else row['seed']:>11}"
    if row["error"]:
        notes = [f"error: {row['error'].splitlines()[-1].strip()}", row["group"], shown_values(row.get("values", {}))]
        return f"{start} {'':>21}  {printable(', '.join(filter(None, notes)))}"
    outcome = [
        "terminated" if row["terminated"] else "truncated",
        {True: "succeeded", False: "failed"}.get(row["success"]),
    ]
    notes = [
        *filter(None, outcome),
        row["group"],
        shown_values(row.get("values", {})),
        *(f"{key}={value}" for key, value in row["info"].items()),
    ]
    return f"{start} {row['return']:>12.2f} {row['length']:>8}  {printable(', '.join(filter(None, notes)))}"
