from typing import Any

import click

from rollcast.cli.options import (
    host_option,
    stand_in_option,
    stored_code_options,
)


@click.command()
@click.argument("run")
@host_option
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="The port to listen on; 0 takes a free one.  [default: 8765, if it is free]",
)
@click.option("--open", "show", is_flag=True, help="Open the page in a browser.")
@stored_code_options
@stand_in_option
def view(run: str, host: str, port: int | None, show: bool, **opening: Any) -> None:
    """Serve the live page of the run folder RUN, or of a folder of runs, and print its address."""
    import asyncio
    from pathlib import Path

    from rollcast.runtime.console import logging_to_stderr
    from rollcast.runtime.tasks import sigterm_as_ctrl_c
    from rollcast.workflows.view import server

    with logging_to_stderr(), sigterm_as_ctrl_c():
        asyncio.run(server.view(Path(run), host, port, show, opening))
