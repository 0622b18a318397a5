"""What several commands share: kinds of option, and keeping standard output clean."""

import ast
import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def literal(text: str) -> Any:
    """A number, truth value, list or dict where the text reads as one; otherwise the text."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    return text


def _pairs(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    for text in texts:
        if "=" not in text.lstrip("="):
            raise click.BadParameter(f"write KEY=VALUE, not {text!r}.")
    return {key.strip(): literal(value) for key, value in (text.split("=", 1) for text in texts)}


def pairs_option(flag: str, name: str, help_text: str) -> Callable[[Command], Command]:
    return click.option(flag, name, multiple=True, metavar="KEY=VALUE", callback=_pairs, help=help_text)


def literal_option(flag: str, metavar: str, help_text: str) -> Callable[[Command], Command]:
    return click.option(flag, metavar=metavar, help=help_text, callback=lambda c, o, text: text and literal(text))


def model_options(command: Command) -> Command:
    for option in (
        click.option("--trust-code", is_flag=True, help="Let an agent's file run the code that it needs."),
        click.option(
            "--deterministic/--stochastic", default=None, help="How a model file acts.  [default: deterministic]"
        ),
        pairs_option("--policy-arg", "policy_args", "A keyword for the policy. Repeatable."),
    ):
        command = option(command)
    return command


def threshold_option(
    flag: str, help_text: str, low: float = -math.inf, high: float = math.inf
) -> Callable[[Command], Command]:
    def check(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
        if value is not None and not (math.isfinite(value) and low <= value <= high):
            raise click.BadParameter(f"{value} is not a finite number from {low} to {high}.")
        return value

    return click.option(flag, type=float, metavar="X", callback=check, help=help_text)


def check_threshold(what: str, value: float | None, least: float | None) -> None:
    if least is not None and (value is None or value < least):
        click.echo(f"{what} is {'unknown' if value is None else f'{value:g}'}, and had to reach {least:g}.", err=True)
        sys.exit(3)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Without those left unset, so that defaults are stated once, in Settings."""
    return {name: value for name, value in options.items() if value is not None}


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """What environments and policies print must not mix with a command's result."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def printable(text: object) -> str:
    """Users' text, with nothing that a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
