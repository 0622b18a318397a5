"""Plays a run block by block, until its decision is made."""

import logging

from rollcast.core.errors import InputError, RunError
from rollcast.core.stopping import block_ends
from rollcast.recording.decision import NEEDS_RANGE
from rollcast.recording.recorder import Recorder
from rollcast.rollout.runner import play_rounds
from rollcast.rollout.session import Session

log = logging.getLogger("rollcast")


async def play_until_decided(session: Session) -> None:
    """A resumed run goes through the same blocks from the first, and plays only what they lack."""
    with session.tasks.foreground():
        remaining = list(session.spec.policies)
        for end in block_ends(len(session.spec.cases), session.preflight.description["goal"]["rounds"]):
            groups = [number for number, spec in session.pool.specs.items() if spec.group.policy_label in remaining]
            await play_rounds(session, groups, end)
            decision = await session.recorder.call(Recorder.decision, end)
            if decision["problem"] == NEEDS_RANGE:
                raise InputError(" ".join([*decision["notes"][:1], NEEDS_RANGE, "Then continue with --resume."]))
            if decision["problem"]:
                raise RunError(f"No decision can be made. {decision['problem']}")
            if decision["outcome"]:
                return
            unbeaten = [each["name"] for each in decision["policies"] if each["beaten_by"] is None]
            if len(unbeaten) < len(remaining):
                log.info(f"After {decision['episodes']:,} episodes of each, {len(unbeaten):,} policies remain.")
            remaining = unbeaten
