"""`rollcast.run`: a whole run in one blocking call."""

import logging
import time
from typing import Any

from rollcast.core.generators import process_generators
from rollcast.core.global_generators import preserved
from rollcast.policies.finding import NO_POLICY
from rollcast.recording.summary import Summary
from rollcast.rollout.blocking import opened
from rollcast.rollout.session import Session
from rollcast.rollout.spec import CheckpointFolder
from rollcast.rollout.tasks import LoopThread

log = logging.getLogger("rollcast")


def run(
    env: Any, policy: Any = NO_POLICY, *, episodes: int | None = None, steps: int | None = None, **options: Any
) -> Summary:
    """Play episodes, record them in a run folder, render the ranked ones, and return the summary.

    Keywords mirror the flags of `rollcast run`. Raises InputError before anything is recorded, and
    RunError if the run cannot go on. Episodes that could not be played are counted in `errors`.
    """
    with preserved(process_generators().values()):
        session = Session(env, policy, {"progress": True} | options, alone=True)
        play_out(session, episodes, steps)
    assert session.summary is not None
    return session.summary


def play_out(session: Session, episodes: int | None, steps: int | None) -> None:
    goal = session.aim(episodes, steps)
    with opened(session) as thread:
        thread.block(session.play(*goal))
        if session.spec.folder:
            _follow(session, session.spec.folder, thread)


def _follow(session: Session, folder: CheckpointFolder, thread: LoopThread) -> None:
    """Evaluate checkpoints as they arrive, until none is being written and `follow` seconds have brought no new one."""
    last = time.monotonic()
    while folder.expecting or time.monotonic() - last < (session.settings.policy.follow or 0):
        time.sleep(0.5)
        if arrivals := folder.arrivals():
            log.info(f"New: {', '.join(arrivals)}")
            thread.block(session.register_policies(arrivals))
            thread.block(session.play(None, None))
            thread.block(session.render())
            last = time.monotonic()
