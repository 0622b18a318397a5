from typing import Any

import click

from rollcast.cli.options import (
    ENV_OPTIONS,
    MODEL_OPTIONS,
    flags,
    given,
    host_option,
)


@click.command()
@click.argument("spec")
@host_option
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    metavar="PORT",
    help="The port to listen on; 0 takes a free one.",
)
@click.option(
    "--env", metavar="ENV", help="The environment whose spaces the policy gets. Rollcast's clients send theirs."
)
@flags(*ENV_OPTIONS, *MODEL_OPTIONS)
@click.option(
    "--batch",
    type=click.IntRange(1, 4096),
    default=32,
    show_default=True,
    metavar="N",
    help="The most clients to answer with one call of the policy.",
)
@click.option(
    "--max-message-mb",
    type=click.FloatRange(0.001, 4096),
    default=64,
    show_default=True,
    metavar="MB",
    help="The size of the largest request to accept.",
)
def serve(spec: str, host: str, port: int, env: str | None, batch: int, max_message_mb: float, **options: Any) -> None:
    """Serve the policy SPEC over WebSocket, in the openpi protocol."""
    import asyncio

    from rollcast.options.settings import Settings
    from rollcast.runtime.console import logging_to_stderr
    from rollcast.workflows import serve

    with logging_to_stderr():
        asyncio.run(
            serve.serve(
                spec, env, Settings.from_keywords(given(options)), host, port, batch, int(max_message_mb * 2**20)
            )
        )
