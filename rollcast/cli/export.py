from typing import Any

import click

from rollcast.cli.options import (
    POOL_OPTIONS,
    flags,
    given,
    literal_option,
    moved_python_option,
    stand_in_option,
    stored_code_options,
)
from rollcast.cli.output import output_to_stderr


@click.command()
@click.argument("run")
@click.option("--to", required=True, metavar="lerobot|minari|parquet|csv|npz|npy", help="The format, or a plug-in's.")
@click.option("--out", metavar="PATH", help="The file or folder.  [default: under RUN/exports/]")
@literal_option("--best", "K|P%", "Only the best K episodes, or the best P percent.")
@click.option("--successes", is_flag=True, help="Only the episodes that succeeded.")
@click.option("--group", metavar="NAME", help="Only this case, checkpoint or generation.")
@click.option("--name", metavar="ID", help="The Minari data set's name.  [default: the folder's name, with -v0]")
@click.option(
    "--picture",
    multiple=True,
    metavar="[NAME=]SOURCE",
    help="Render this image into each observation, or `none`. Repeatable.  [default: those of the run's --observe]",
)
@click.option("--skip-diverged", is_flag=True, help="Leave out and count the episodes whose replay differs.")
@stand_in_option
@moved_python_option
@stored_code_options
@flags(*POOL_OPTIONS)
def export(run: str, env: str | None, python: str | None, **options: Any) -> None:
    """Write the episodes of the run folder RUN in another tool's format, and print the path."""
    from rollcast.runtime.console import logging_to_stderr
    from rollcast.runtime.tasks import sigterm_as_ctrl_c
    from rollcast.workflows.stored import open_run

    with output_to_stderr(), logging_to_stderr(), sigterm_as_ctrl_c():
        path = open_run(run, env, python).export(**given(options))
    click.echo(path)
