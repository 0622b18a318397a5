"""The options that several commands share."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from rollcast.core.literals import literal

Command = TypeVar("Command", bound=Callable[..., Any])


def _pairs(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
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


def _switch(flag: str, help_text: str) -> Callable[[Command], Command]:
    """Unset when absent, so that a stored run's choice holds."""
    return click.option(f"{flag}/--no-{flag[2:]}", default=None, help=help_text)


seed_option = click.option(
    "--seed", type=int, metavar="SEED", help="The run's seed, from which each episode's seed is derived.  [default: 0]"
)
max_steps_option = click.option("--max-steps", type=int, metavar="N", help="Truncate each episode after N steps.")
seeding_option = click.option(
    "--seeding", metavar="episode|worker", help="Seed each episode (the default), or each environment once."
)
allow_changes_option = click.option(
    "--allow-changes", is_flag=True, help="Resume although code, weights or files have changed. The summary says so."
)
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
pool_options = _together(
    click.option(
        "--workers",
        type=int,
        metavar="N",
        help="How many worker processes play; 0 plays in this process.  [default: one for each core]",
    ),
    click.option("--address", metavar="ADDRESS", help="Join this Ray cluster.  [default: $RAY_ADDRESS, or none]"),
    click.option(
        "--send-env", multiple=True, metavar="NAME", help="Send this environment variable to other nodes. Repeatable."
    ),
)
env_options = _together(
    pairs_option("--env-arg", "env_args", "A keyword for the environment. Repeatable."),
    click.option(
        "--wrapper",
        "wrappers",
        multiple=True,
        metavar="'NAME(ARGS)'",
        help="Atari, StackFrames, FlattenPaths, one of Gymnasium's, or file.py:name. Repeatable, innermost first.",
    ),
    click.option("--python", metavar="PATH", help="Run the environment in this Python, which needs only NumPy."),
    click.option(
        "--process-per-slot", is_flag=True, default=None, help="With --python: a process for each environment."
    ),
)
deterministic_option = click.option(
    "--deterministic/--stochastic",
    default=None,
    help="Play a model's most likely action, or sample one.  [default: deterministic]",
)
model_options = _together(
    pairs_option("--policy-arg", "policy_args", "A keyword for the policy. Repeatable."),
    deterministic_option,
    click.option("--trust-code", is_flag=True, help="Let a model file, or a folder that is resumed, run its code."),
)
team_option = click.option(
    "--team", multiple=True, metavar="AGENT", help="Score only these agents, by name or pattern.  [default: all]"
)
agent_options = _together(
    click.option(
        "--policy-for",
        multiple=True,
        metavar="'AGENT=SPEC'",
        help="Play some of several agents with another policy, such as 'adversary_*=chase.py:policy'. Repeatable.",
    ),
    team_option,
)
request_options = _together(
    click.option(
        "--observe",
        multiple=True,
        metavar="NAME=SOURCE",
        help="Give the policy this image too, rendered only when the policy is asked. SOURCE is as for --picture. "
        "Repeatable.",
    ),
    click.option("--latency", type=int, metavar="STEPS", help="Delay each of the policy's replies by this many steps."),
)
frame_options = _together(
    click.option(
        "--picture",
        multiple=True,
        metavar="SOURCE",
        callback=lambda context, option, texts: tuple(map(literal, texts)),
        help="render (the default), obs:PATH, camera:NAME, render()'s arguments as JSON, or file.py:function. "
        "It may end in ,flip ,rotate=180 or ,size=WIDTHxHEIGHT. Repeat it for several side by side.",
    ),
    pairs_option("--render-arg", "render_args", "A keyword for render(). Repeatable."),
    click.option(
        "--adjust-camera", metavar="FILE.py:NAME", help="A function to call with the environment before each frame."
    ),
    _switch("--bgr", "The source gives blue, green, red, as OpenCV does."),
    click.option("--pixel-range", type=(float, float), metavar="LOW HIGH", help="The pixel values of black and white."),
    _switch("--caption", "Write the episode, step, return, case, prompt and outcome on each frame."),
    click.option(
        "--overlay", metavar="EXTRA", help="Draw one of the policy's extras as a heat map, such as attention."
    ),
    click.option(
        "--overlay-style", metavar="blend|beside", help="Draw the map over the frame, or beside it.  [default: blend]"
    ),
    click.option("--frame-every", type=int, metavar="N", help="Render only every N-th frame."),
    click.option("--size", metavar="WIDTH[xHEIGHT]", help="The size of each frame, in pixels."),
    click.option("--fps", type=float, metavar="X", help="Frames a second.  [default: real time]"),
)
format_option = click.option(
    "--video-format", metavar="mp4|gif|avi|png", help="png gives a folder of frames.  [default: mp4]"
)
trigger_options = _together(
    click.option("--rank-every", type=int, metavar="N", help="Rank only every N-th episode."),
    click.option("--every", type=int, metavar="N", help="Also keep a video of every N-th episode."),
    literal_option("--clip-when", "N|FILE.py:NAME", "Start a clip every N batch steps, or when a function says so."),
    click.option("--clip-length", type=int, metavar="FRAMES", help="The length of each clip.  [default: 200]"),
    click.option("--slot", type=int, metavar="S", help="Take --every and clips from this slot alone."),
    _switch("--grid", "Tile each clip's slots, and also each ranking, as one video."),
)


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
    return {name: value for name, value in options.items() if value not in (None, (), {})}
