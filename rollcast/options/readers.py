"""Checks of the options' values. Each takes the keyword and what the user gave, and gives the value to keep."""

import functools
import os
import re
from collections.abc import Mapping, Sequence

from rollcast.errors import InputError
from rollcast.options.checks import flag, literal, real_number, whole_number
from rollcast.options.declaration import Check

IMAGE_NAME = r"[\w./-]+"
MOST_VIDEOS, LARGEST_SIDE, MOST_MILESTONES = 100_000, 8192, 15


def whole(low: int, high: int) -> Check:
    return functools.partial(whole_number, low=low, high=high)


def at_least(low: float) -> Check:
    def check(name: str, value: object) -> object:
        real_number(name, value, low)
        return value

    return check


def mapping(name: str, value: object) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict, not {value!r}.")
    return value


def texts(name: str, value: object) -> tuple[str, ...]:
    found = [value] if isinstance(value, str) else value or ()
    if not isinstance(found, Sequence) or not all(isinstance(each, str) for each in found):
        raise InputError(f"{name} takes a text or a list of texts, not {value!r}.")
    return tuple(found)


def milestones(name: str, value: object) -> tuple[str, ...]:
    keys = tuple(key.strip() for each in texts(name, value) for key in each.split(","))
    if not all(keys) or len(set(keys)) < len(keys) or len(keys) > MOST_MILESTONES:
        raise InputError(
            f"--milestones takes up to {MOST_MILESTONES} different keys, such as "
            f"reached,grasped; not {','.join(keys)!r}."
        )
    return keys


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{flag(name)} takes a text, not {value!r}.")
    return value


def _as_typed(value: object) -> object:
    return literal(value) if isinstance(value, str) else value


def vary(name: str, value: object) -> Mapping[str, object]:
    if value == {}:
        return {}
    from rollcast.data.variation import read_vary  # it needs NumPy

    return read_vary(value)


def variable_names(name: str, value: object) -> tuple[str, ...]:
    if any("=" in each for each in texts(name, value)):
        raise InputError("--send-env takes the name of an environment variable, with no value. Set that in your shell.")
    return texts(name, value)


def count_or_all(name: str, value: object) -> object:
    return value if value == "all" else whole_number(name, _as_typed(value), 0, MOST_VIDEOS)


def trigger(name: str, value: object) -> object:
    value = _as_typed(value)
    return value if isinstance(value, str) or callable(value) else whole_number(name, value, 1, 2**62)


def success(name: str, value: object) -> object:
    """Text that reads as a number is a return to reach."""
    value = number if isinstance(number := _as_typed(value), int | float) else value
    return value if isinstance(value, str) or callable(value) else real_number(name, value)


def image_sources(name: str, value: object) -> tuple[object, ...]:
    return tuple(map(_as_typed, value if isinstance(value, list | tuple) else [value])) or ("render",)


def interpreter(name: str, value: object) -> str:
    """A path is made absolute with its links kept, since a virtual environment's Python is a link."""
    if not isinstance(value, str | os.PathLike) or not (given := os.fspath(value)):
        raise InputError(f"--python takes the path of a Python interpreter, not {value!r}.")
    is_command_name = os.sep not in given and not os.path.exists(given)
    return str(given if is_command_name else os.path.abspath(os.path.expanduser(given)))


def named_sources(name: str, value: object) -> dict[str, object]:
    """From a dict, or from texts of the form NAME=SOURCE."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        given = value if isinstance(value, list | tuple) else [value]
        pairs = [each.partition("=")[::2] if isinstance(each, str) else (each, "") for each in given]
    for key, source in pairs:
        if not (isinstance(key, str) and re.fullmatch(IMAGE_NAME, key) and source != ""):
            shown = f"{key}={source}" if source else key
            raise InputError(f"--observe takes NAME=SOURCE, such as image=render or wrist=camera:hand; not {shown!r}.")
        if sum(key == other for other, _ in pairs) > 1:
            raise InputError(f"--observe names {key!r} twice. Give each image a name of its own.")
    return dict(pairs)


def agent_policies(name: str, value: object) -> dict[str, object]:
    """From a dict, or from texts of the form AGENT=SPEC."""
    given = value if isinstance(value, list | tuple) else [value]
    pairs: list[tuple[str, object]] = [str(each).partition("=")[::2] for each in given]
    if isinstance(value, Mapping):
        pairs = [(str(agent), policy) for agent, policy in value.items()]
    for pattern, policy in pairs:
        if not pattern or (isinstance(policy, str) and not policy):
            raise InputError(f"--policy-for takes AGENT=SPEC, such as 'adversary_*=chase.py:policy'; not {value!r}.")
        if sum(pattern == other for other, _ in pairs) > 1:
            raise InputError(f"--policy-for names {pattern} twice. Give it one policy.")
    return dict(pairs)


def resources(name: str, value: object) -> object:
    for amount in mapping(name, value).values():
        real_number("resource", amount, low=0)
    return value


def rank_by(name: str, value: object) -> object:
    if not (isinstance(value, str) or callable(value)):
        raise InputError(f"--rank-by takes return, length, an info key or a function, not {value!r}.")
    return value


def return_range(name: str, value: object) -> tuple[float, float]:
    limits = [real_number(name, each) for each in value] if isinstance(value, list | tuple) else []
    if len(limits) != 2 or not 0 < limits[1] - limits[0] < 1e100:
        raise InputError(f"--return-range takes the lowest possible return and then a higher one, not {value!r}.")
    return limits[0], limits[1]


def share(name: str, value: object) -> float:
    if (number := real_number(name, value, 0)) > 1:
        raise InputError(f"{flag(name)} must be from 0 to 1, not {value!r}.")
    return number


def path(name: str, value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"out must be a path, not {value!r}.")
    return value


def sinks(name: str, value: object) -> object:
    if not (isinstance(value, list | tuple) and all(callable(getattr(sink, "add", sink)) for sink in value)):
        raise InputError(f"sinks must be a list of functions, or of objects with add(row); not {value!r}.")
    return value


def frame_rate(name: str, value: object) -> object:
    if real_number(name, value, 0.01) > 1000:
        raise InputError(f"--fps must be from 0.01 to 1000, not {value}.")
    return value


def read_size(name: str, value: object) -> tuple[int, ...]:
    if isinstance(value, str):
        if not re.fullmatch(r"\d{1,9}([xX]\d{1,9})?", value):
            raise InputError(f"A size is WIDTH or WIDTHxHEIGHT, such as 320x240, not {value!r}.")
        value = [int(part) for part in value.lower().split("x")]
    sides = value if isinstance(value, list | tuple) and 0 < len(value) <= 2 else [value]
    return tuple(whole_number("size", side, 2, LARGEST_SIDE) for side in sides)


def pixel_range(name: str, value: object) -> tuple[float, ...]:
    bounds = tuple(real_number("pixel_range", each) for each in value) if isinstance(value, list | tuple) else ()
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise InputError(f"--pixel-range takes the values of black and of white, such as -1 1, not {value!r}.")
    return bounds
