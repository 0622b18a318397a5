"""The errors that Rollcast raises on purpose. Each says what was found and what to do."""

import difflib
import traceback
from collections.abc import Iterable


class RollcastError(Exception):
    """An error whose message is meant for the user as it stands."""


class InputError(RollcastError, ValueError):
    """Bad input, found before any episode was recorded. Exit status 2."""


class RunError(RollcastError, RuntimeError):
    """The run could not go on. What was recorded is kept. Exit status 1."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the names nearest to `word`, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=3)
    return f" Did you mean {' or '.join(by_lower_case[name] for name in near)}?" if near else ""


def brief(error: BaseException) -> str:
    return str(error) if isinstance(error, RollcastError) else f"{type(error).__name__}: {error}"


def explain(error: BaseException) -> str:
    """The traceback from the first frame outside Rollcast; Rollcast's own errors need none."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("rollcast."):
        frames = frames.tb_next
    if isinstance(error, RollcastError) or frames is None:
        return brief(error)
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
