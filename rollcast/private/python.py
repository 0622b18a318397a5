"""Private names of Python's standard library."""

import threading
from collections.abc import Callable


def call_before_threads_end(function: Callable[[], None]) -> None:
    """Like `atexit.register`, but early enough for the function to start threads."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
