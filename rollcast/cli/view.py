import click

from rollcast.cli.options import host_option, stand_in_option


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
@click.option(
    "--trust-code", is_flag=True, help="Let the page render episodes, which runs the code that the run folder names."
)
@stand_in_option
def view(run: str, host: str, port: int | None, show: bool, trust_code: bool, env: str | None) -> None:
    """Serve the live page of the run folder RUN, or of a folder of runs, and print its address."""
    import asyncio
    from pathlib import Path

    from rollcast.runtime.console import logging_to_stderr
    from rollcast.runtime.tasks import sigterm_as_ctrl_c
    from rollcast.workflows.view import server

    if env and not trust_code:
        raise click.UsageError("--env is built with the folder's arguments, so it needs --trust-code too.")
    with logging_to_stderr(), sigterm_as_ctrl_c():
        asyncio.run(server.view(Path(run), host, port, trust_code, env, show))
