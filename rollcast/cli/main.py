"""The `rollcast` program: its commands, and how errors become exit statuses."""

import os
import select
import sys
from typing import Any

import click

from rollcast.cli.playing import doctor, run, serve, train, watch
from rollcast.cli.stored import best, branch, compare, episodes, export, replay, verify, view
from rollcast.errors import InputError, RollcastError, bad_paths_as_input_errors

STANDARD_OUTPUT = 1


def _output_is_closed() -> bool:
    """As after `| head`."""
    poll = select.poll()
    poll.register(STANDARD_OUTPUT, select.POLLERR)
    return bool(poll.poll(0))


class Program(click.Group):
    """Turns Rollcast's errors into messages and exit statuses."""

    def invoke(self, context: click.Context) -> Any:
        try:
            with bad_paths_as_input_errors():
                return super().invoke(context)
        except RollcastError as error:
            from rollcast.runtime.store import with_urls

            click.echo(f"Error: {with_urls(error)}", err=True)
            sys.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt:
            sys.exit(130)
        except BrokenPipeError as error:
            if not _output_is_closed():  # a simulator's own pipe
                raise RuntimeError("A pipe to another process broke.") from error
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(
    cls=Program,
    commands=[run, episodes, replay, compare, best, branch, verify, view, export, watch, train, serve, doctor],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="rollcast")
def main() -> None:
    """Play a policy in Gymnasium environments, record every episode, and keep the best videos."""
