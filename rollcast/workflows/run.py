"""`rollcast.run`: a whole run in one blocking call."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from rollcast.core.settings import Settings, check_amount
from rollcast.recording.summary import Summary
from rollcast.rollout.rollout import status_after
from rollcast.rollout.session import Session
from rollcast.rollout.tasks import LoopThread
from rollcast.rollout.lineup import CheckpointFolder

log = logging.getLogger("rollcast")


def run(
    env: Any, policy: Any = "random", *, episodes: int | None = None, steps: int | None = None, **options: Any
) -> Summary:
    """Play episodes, record them in a run folder, render the ranked ones, and return the summary.

    Keywords mirror the flags of `rollcast run`. Raises InputError before anything is recorded, and
    RunError if the run cannot go on. Episodes that could not be played are counted in `errors`.
    """
    session = Session(env, policy, {"progress": True} | options)
    play_out(session, episodes, steps)
    assert session.summary is not None
    return session.summary


def play_out(session: Session, episodes: int | None, steps: int | None) -> None:
    goal = session.aim(episodes, steps)
    with opened(session) as thread:
        thread.block(session.play(*goal))
        if session.lineup.folder:
            _follow(session, session.lineup.folder, thread)


def _follow(session: Session, folder: CheckpointFolder, thread: LoopThread) -> None:
    """Evaluate checkpoints as they arrive, until none is being written and `follow` seconds have brought no new one."""
    last = time.monotonic()
    while folder.expecting or time.monotonic() - last < (session.settings.follow or 0):
        time.sleep(0.5)
        if arrivals := folder.arrivals():
            log.info(f"New: {', '.join(arrivals)}")
            thread.block(session.enrol_policies(arrivals))
            thread.block(session.play(None, None))
            thread.block(session.render())
            last = time.monotonic()


@contextlib.contextmanager
def opened(session: Session) -> Iterator[LoopThread]:
    """The session, open on a loop of its own: this works where a loop is running already, as in a notebook."""
    thread, error = LoopThread(), None
    with _sigterm_as_ctrl_c():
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
def _sigterm_as_ctrl_c() -> Iterator[None]:
    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
