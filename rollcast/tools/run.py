"""`rollcast.run`: a whole run in one blocking call."""

import logging
import time
from typing import Unpack

from rollcast.analysis.results import Summary
from rollcast.options.keywords import RunOptions
from rollcast.options.settings import lists_keywords
from rollcast.plan.policy_search import CheckpointFolder
from rollcast.plan.preflight import Preflight
from rollcast.policies.finding import NO_POLICY
from rollcast.recording.recorder import Recorder
from rollcast.rollout.session import Session
from rollcast.runtime.tasks import sigterm_as_ctrl_c
from rollcast.standalone.generators import process_generators
from rollcast.standalone.global_generators import preserved

log = logging.getLogger("rollcast")


@lists_keywords(RunOptions)
def run(
    env: object,
    policy: object = NO_POLICY,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    **options: Unpack[RunOptions],
) -> Summary:
    """Play episodes, record them in a run folder, render the chosen videos, and return the summary.

    Args:
        env: A Gymnasium id, a name such as `"file.py:Name"`, a class, a function that builds an environment, or an
            environment, which is then copied. A list of ids or names is several tasks.
        policy: A function, an object, a class, a model file or a `ws://` address, or a list of several. By default
            the actions are random.
        episodes: How many to play of each case, by default 100.
        steps: In place of `episodes`, play the fewest episodes that reach this many steps.
        **options: The flags of `rollcast run`, with underscores, such as `best=3` or `env_args={"gravity": -5}`.

    Returns:
        The content of summary.json, as a dict whose keys are attributes too. Episodes that raised an exception are
            counted in its `errors`.

    Raises:
        InputError: For bad input, or where the result would not be a plain loop's. What was recorded is kept.
        RunError: If the run cannot go on. What was recorded is kept.
    """
    with preserved(process_generators().values()):
        session = Session(Preflight(env, policy, {"progress": True, **options}, caller_waits=True))
        run_session(session, episodes, steps)
    assert session.summary is not None
    return session.summary


def run_session(session: Session, episodes: int | None, steps: int | None) -> None:
    with session.preflight.warnings.current():
        _run_session(session, episodes, steps)


def _run_session(session: Session, episodes: int | None, steps: int | None) -> None:
    if session.settings.verdict.until_decided:
        session.spec.wait_for_checkpoints()
    goal = session.preflight.set_goal(episodes, steps)
    with sigterm_as_ctrl_c(), session:
        if session.settings.verdict.until_decided:
            session.thread.block(session.runner.play_until_decided())
            return
        session.thread.block(session.runner.play_episodes(*goal))
        if session.spec.checkpoints:
            _follow(session, session.spec.checkpoints)


def _follow(session: Session, folder: CheckpointFolder) -> None:
    """Evaluate checkpoints as they arrive, until none is being written and `follow` seconds have brought no new one."""
    last = time.monotonic()
    while folder.expecting or time.monotonic() - last < (session.settings.policy.follow or 0):
        time.sleep(0.5)
        if arrivals := session.spec.arrivals():
            log.info(f"New: {', '.join(arrivals)}")
            session.thread.block(session.runner.add_policies(arrivals))
            session.thread.block(session.runner.play_episodes(None, None))
            session.thread.block(session.recorder.call(Recorder.write_results))
            session.thread.block(session.render())
            last = time.monotonic()
