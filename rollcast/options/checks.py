"""Checks of single values, with messages that name the flag."""

import ast
import contextlib
import json
import math
import numbers
from collections.abc import Collection
from typing import Any

from rollcast.errors import InputError


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def whole_number(name: str, value: object, low: int, high: int, has_flag: bool = True) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        shown = flag(name) if has_flag else name
        raise InputError(f"{shown} must be a whole number from {low} to {high:,}, not {value!r}.")
    return int(value)


def real_number(name: str, value: object, low: float = -math.inf, has_flag: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value) or float(value) < low:
        bound = f" of at least {low:g}" if math.isfinite(low) else ""
        raise InputError(f"{flag(name) if has_flag else name} must be a finite number{bound}, not {value!r}.")
    return float(value)


def truth_value(name: str, value: object) -> bool:
    """Any text would count as true."""
    if value not in (True, False, None):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}.")


def label(value: object) -> object:
    """A function as its name in angle brackets; anything else as it is."""
    return f"<{getattr(value, '__qualname__', type(value).__name__)}>" if callable(value) else value


def is_label(name: object) -> bool:
    """Whether a stored name only stands for a Python object, which nobody can load by it."""
    return isinstance(name, str) and name.startswith("<")


def literal(text: str) -> Any:
    """A number, truth value, list or dict where the text reads as one; otherwise the text."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text
