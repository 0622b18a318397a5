from typing import Any

import click

from rollcast.cli.options import (
    agent_options,
    env_options,
    frame_options,
    given,
    max_steps_option,
    model_options,
    request_options,
    seed_option,
)


@click.command()
@click.argument("env")
@click.option(
    "--policy", default="random", show_default=True, metavar="SPEC", help="The policy, named as for `rollcast run`."
)
@click.option("--envs", type=int, default=4, show_default=True, metavar="N", help="Environments in the window.")
@click.option("--episodes", type=int, metavar="N", help="Stop after episodes 0 to N-1.  [default: never]")
@seed_option
@max_steps_option
@env_options
@model_options
@agent_options
@request_options
@frame_options
def watch(env: str, policy: str, envs: int, episodes: int | None, **options: Any) -> None:
    """Show a policy playing ENV, live in a window. Escape or Q closes it."""
    from rollcast.runtime.console import logging_to_stderr
    from rollcast.workflows import watch

    with logging_to_stderr():
        watch.watch(env, policy, envs, episodes, given(options))
