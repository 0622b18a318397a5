import sys
from typing import Any

import click

from rollcast.cli.options import ENV_OPTIONS, flags, given
from rollcast.cli.output import output_to_stderr


@click.command()
@click.argument("env", default="CartPole-v1")
@flags(*ENV_OPTIONS)
@click.option("--address", metavar="ADDRESS", help="Check every node of this Ray cluster.")
def doctor(env: str, env_args: dict[str, Any], address: str | None, **options: Any) -> None:
    """Show versions and cores, and check that ENV (by default CartPole-v1) can render and encode here."""
    from rollcast.workflows.doctor import examine

    with output_to_stderr():
        checks = examine(env, env_args, address, **given(options))
    for check in checks:
        click.echo(f"{'ok' if check.passed else 'PROBLEM':<8}{check.topic:<11}{check.finding}")
    sys.exit(0 if all(check.passed for check in checks) else 1)
