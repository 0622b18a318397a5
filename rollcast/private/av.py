"""Private names of PyAV. It keeps a scaler for each thread, and a forked child hangs when it frees another thread's."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any


def _per_thread_state() -> Any:
    return getattr(sys.modules.get("av.video.frame"), "_thread_local", None)


def free_this_threads_scaler() -> None:
    with contextlib.suppress(AttributeError):  # it has none
        del _per_thread_state().reformatter


@contextlib.contextmanager
def keeping_scalers() -> Iterator[None]:
    """A fork inside does not free the scalers that the user's own threads have made."""
    held = [_per_thread_state()]
    for _ in range(2):  # the table of threads, then each thread's own dict
        held += gc.get_referents(*held)
    yield
