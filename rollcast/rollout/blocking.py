"""A session for code that does not use asyncio."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from rollcast.rollout.session import Session
from rollcast.rollout.tasks import LoopThread


def status_after(error: BaseException | None) -> str:
    return "finished" if error is None else "failed" if isinstance(error, Exception) else "interrupted"


@contextlib.contextmanager
def opened(session: Session) -> Iterator[LoopThread]:
    """The session, open on a loop of its own: this works where a loop is running already, as in a notebook."""
    thread, error = LoopThread(session.caller_thread), None
    with sigterm_as_ctrl_c():
        try:
            thread.block(session.open())
            yield thread
            thread.block(session.render())
        except BaseException as caught:
            error = caught
            raise
        finally:
            try:
                thread.block(session.close(status_after(error)))
            finally:
                thread.stop()


@contextlib.contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
