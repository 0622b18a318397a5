from typing import Any

import click

from rollcast.cli.options import format_option, given, output_to_stderr, picture_options, stand_in_option


@click.command()
@click.argument("run")
@click.argument("episode", type=int)
@click.option(
    "--out", metavar="FILE", help="A .mp4, .gif or .avi file, or a .frames folder.  [default: RUN/videos/episode-N.mp4]"
)
@stand_in_option
@picture_options
@format_option
def replay(run: str, episode: int, out: str | None, env: str | None, **look: Any) -> None:
    """Render any EPISODE of the run folder RUN, and print the video's path. By default it looks like the others."""
    from rollcast.runtime.console import logging_to_stderr
    from rollcast.workflows.stored import open_run

    with output_to_stderr(), logging_to_stderr():
        path = open_run(run, env).replay(episode, out, **given(look))
    click.echo(path)
