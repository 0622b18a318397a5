"""Errors whose message says all that the user needs."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class RollcastError(Exception):
    """An error whose message is meant for the user as it stands."""


class InputError(RollcastError, ValueError):
    """Bad input, or a run that is refused because its results would be wrong. Exit status 2."""


class SwitchError(InputError):
    """The user's code has taken a text such as "no" for true."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the names nearest to `word`, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=3)
    return f" Did you mean {' or '.join(by_lower_case[name] for name in near)}?" if near else ""
