from typing import Any

import click

from rollcast.cli.options import (
    ENV_OPTIONS,
    MODEL_OPTIONS,
    flags,
    given,
)
from rollcast.options.settings import VideoOptions


@click.command()
@click.argument("env")
@click.option(
    "--policy", default="random", show_default=True, metavar="SPEC", help="The policy, named as for `rollcast run`."
)
@click.option("--envs", type=int, default=4, show_default=True, metavar="N", help="Environments in the window.")
@click.option("--episodes", type=int, metavar="N", help="Stop after episodes 0 to N-1.  [default: never]")
@flags(
    "seed",
    "max_steps",
    *ENV_OPTIONS,
    *MODEL_OPTIONS,
    "policy_for",
    "team",
    "observe",
    "latency",
    *(each.name for each in VideoOptions.options if each.name != "video_format"),
)
def watch(env: str, policy: str, envs: int, episodes: int | None, **options: Any) -> None:
    """Show a policy playing ENV, live in a window. Escape or Q closes it."""
    from rollcast.runtime.console import logging_to_stderr
    from rollcast.workflows import watch

    with logging_to_stderr():
        watch.watch(env, policy, envs, episodes, given(options))
