"""Flags: those that follow from the declared options, and the few others that several commands share."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import click

from rollcast.options.checks import literal
from rollcast.options.declaration import Option
from rollcast.options.settings import OPTIONS

Command = TypeVar("Command", bound=Callable[..., object])
NUMBERS: dict[object, type] = {int: int, int | None: int, float: float, float | None: float}
ENV_OPTIONS = ("env_args", "wrappers", "python", "process_per_slot")
MODEL_OPTIONS = ("policy_args", "loader", "deterministic", "trust_code")
POOL_OPTIONS = ("workers", "address", "send_env")


def _pairs(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, object]:
    for text in texts:
        if "=" not in text.lstrip("="):
            raise click.BadParameter(f"write KEY=VALUE, not {text!r}.")
    return {key.strip(): literal(value) for key, value in (text.split("=", 1) for text in texts)}


def pairs_option(flag: str, name: str, help_text: str) -> Callable[[Command], Command]:
    return click.option(flag, name, multiple=True, metavar="KEY=VALUE", callback=_pairs, help=help_text)


def literal_option(flag: str, metavar: str, help_text: str) -> Callable[[Command], Command]:
    return click.option(flag, metavar=metavar, help=help_text, callback=lambda c, o, text: text and literal(text))


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda decorated, option: option(decorated), reversed(options), command)


def _flag(option: Option) -> Callable[[Command], Command]:
    """It is unset when absent, so that the declared default holds, or a stored run's choice."""
    flag, repeats = option.flag, isinstance(option.default, tuple | dict)
    help_text = option.help + (" Repeatable." if repeats else "")
    help_text += f"  [default: {option.default_text}]" if option.default_text else ""
    if not option.metavar:
        can_be_undone = "inherited" in option.tags and "fixed" not in option.tags
        flag = f"{flag}/--no-{flag[2:]}" if can_be_undone else flag
        return click.option(flag, option.name, is_flag=True, default=None, help=help_text)
    if option.metavar == "KEY=VALUE":
        return pairs_option(flag, option.name, help_text)
    kind = (float, float) if option.metavar == "LOW HIGH" else NUMBERS.get(option.kind, str)
    return click.option(flag, option.name, type=kind, multiple=repeats, metavar=option.metavar, help=help_text)


def flags(*names: str) -> Callable[[Command], Command]:
    """Gives a command the flags of these declared options."""
    return _together(*(_flag(OPTIONS[name]) for name in names))


stand_in_option = click.option(
    "--env", metavar="ENV", help="The environment, if it has moved or the run was given a Python object."
)
stored_code_options = _together(
    click.option("--trust-code", is_flag=True, help="Let a folder that someone else made run the code that it names."),
    pairs_option("--env-arg", "env_args", "A keyword for the environment, such as a secret. Repeatable."),
    pairs_option("--policy-arg", "policy_args", "A keyword for the policy, such as a secret. Repeatable."),
)
moved_python_option = click.option("--python", metavar="PATH", help="The environment's interpreter, if it has moved.")
host_option = click.option(
    "--host",
    default="127.0.0.1",
    metavar="HOST",
    show_default=True,
    help="The address to listen on. Any other than loopback needs a secret in $ROLLCAST_API_KEY.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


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
    if least is not None:
        click.echo(f"{what} is {value:g}, which reaches {least:g}.", err=True)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Without those left unset, so that defaults are stated once, in Settings."""
    return {name: value for name, value in options.items() if value not in (None, (), {})}


class SectionedCommand(click.Command):
    """`sections` has the parameters under each heading, in the order that is shown. `examples` end the help."""

    def __init__(
        self, *args: Any, sections: Mapping[str, Sequence[str]], examples: Sequence[str], **keywords: Any
    ) -> None:
        super().__init__(*args, **keywords)
        self._sections, self._examples = sections, examples

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(context) if isinstance(each, click.Option))
        records = {each.name: record for each in options if (record := each.get_help_record(context))}
        for heading, names in self._sections.items():
            with formatter.section(heading):
                formatter.write_dl([records.pop(name) for name in names])
        with formatter.section("Other options"):
            formatter.write_dl(list(records.values()))

    def format_epilog(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            indent = " " * formatter.current_indent
            formatter.write(
                "\n".join("".join(f"{indent}{line}\n" for line in each.splitlines()) for each in self._examples)
            )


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
