import faulthandler
import sys
from types import TracebackType
from typing import Any

import click

from rollcast.cli.options import (
    flags,
    given,
    moved_python_option,
    stand_in_option,
    stored_code_options,
)
from rollcast.cli.output import output_to_stderr
from rollcast.core.errors import InputError, explain
from rollcast.options.settings import VideoOptions


def _show_users_traceback(kind: object, error: BaseException, frames: TracebackType | None) -> None:
    while frames and frames.tb_frame.f_globals.get("__name__") != "rollcast.workflows.debugging":
        frames = frames.tb_next
    click.echo(explain(error.with_traceback(frames or error.__traceback__)), err=True)


@click.command()
@click.argument("run")
@click.argument("episode", type=int)
@click.option(
    "--out", metavar="FILE", help="A .mp4, .gif or .avi file, or a .frames folder.  [default: RUN/videos/episode-N.mp4]"
)
@stand_in_option
@moved_python_option
@click.option(
    "--policy",
    metavar="SPEC",
    help="If the episode is an error, play it again with this policy, in place of the run's.",
)
@stored_code_options
@flags(*(each.name for each in VideoOptions.options))
def replay(
    run: str, episode: int, out: str | None, env: str | None, python: str | None, policy: str | None, **options: Any
) -> None:
    """Render any EPISODE of the run folder RUN, and print the video's path. By default it has the run's video options.

    An episode that is an error is played again in this process, where breakpoints and pdb work.
    """
    from rollcast.runtime.console import logging_to_stderr
    from rollcast.workflows.replayable import OPENING_KEYWORDS
    from rollcast.workflows.stored import open_run

    with output_to_stderr(), logging_to_stderr():
        stored = open_run(run, env, python, **{name: options.pop(name) for name in OPENING_KEYWORDS})
        if stored.row(episode)["error"]:
            faulthandler.enable()  # for a crash in native code
            # The error leaves the program, for `python -m pdb` to catch. Otherwise it is shown from the user's code on.
            sys.excepthook = _show_users_traceback
            stored.debug(episode, policy)
            return
        if policy:
            raise InputError(f"Episode {episode} is no error, so its stored actions are replayed. Leave out --policy.")
        path = stored.replay(episode, out, **given(options))
    click.echo(path)
