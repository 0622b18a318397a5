"""The errors that Rollcast raises on purpose. Each says what was found and what to do."""

import contextlib
import errno
import re
import traceback
from collections.abc import Iterator, Sequence

from rollcast.standalone.errors import InputError as InputError
from rollcast.standalone.errors import RollcastError as RollcastError
from rollcast.standalone.errors import suggest as suggest

PATH_ADVICE = {
    errno.ENAMETOOLONG: "Choose a shorter path.",
    errno.EACCES: "Change its permissions, or choose another path.",
    errno.EROFS: "Choose a path that can be written.",
    errno.ELOOP: "Fix its symbolic links, or choose another path.",
}
MIRROR_PREFIX = "rollcast-files-"  # of the folder where another node keeps its copies of the caller's files


class UntrustedError(InputError):
    """A file or a folder would run code, and the user has not given --trust-code."""


class RunError(RollcastError, RuntimeError):
    """The run could not go on. What was recorded is kept. Exit status 1."""


@contextlib.contextmanager
def bad_paths_as_input_errors() -> Iterator[None]:
    """For a path that the user gave, and that the system refuses even to look up."""
    try:
        yield
    except OSError as error:
        if error.errno not in PATH_ADVICE or error.filename is None:
            raise
        path = str(error.filename)
        shown = path if len(path) <= 200 else f"{path[:100]}...{path[-50:]}"
        raise InputError(f"{shown} cannot be used: {error.strerror}. {PATH_ADVICE[error.errno]}") from None


def brief(error: BaseException) -> str:
    return str(error) if isinstance(error, RollcastError) else f"{type(error).__name__}: {error}"


def explain(error: BaseException) -> str:
    """The traceback from the first frame outside Rollcast; Rollcast's own errors need none."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("rollcast.", "importlib")):
        frames = frames.tb_next
    if isinstance(error, RollcastError) or frames is None:
        return brief(error)
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return with_users_paths(text)


def with_users_paths(traceback_text: str) -> str:
    """A traceback from another node, with the paths that the files have on the user's machine."""
    return re.sub(rf'File "[^"]*/{MIRROR_PREFIX}[\w-]+/', 'File "/', traceback_text)


def first_few(names: Sequence[str], most: int) -> str:
    """A list for a message, which counts the names that it leaves out."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def printable(text: object) -> str:
    """With each control character spelled out, so that nothing obeys it."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
