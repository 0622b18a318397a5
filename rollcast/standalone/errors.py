"""Errors whose message says all that the user needs."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """The user's input cannot work. It is shown without a traceback."""


class SwitchError(UsageError):
    """The user's code has taken a text such as "no" for true."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the names nearest to `word`, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=3)
    return f" Did you mean {' or '.join(by_lower_case[name] for name in near)}?" if near else ""
