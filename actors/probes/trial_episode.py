"""A short episode with random actions, for nodes to compare where there is no recorded one."""

import contextlib
import threading
from dataclasses import replace

import numpy as np

from rollcast.actors.batches.kinds import open_batch
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.playback import Difference
from rollcast.actors.replay import Replayer
from rollcast.actors.scoring import ScoringConfig
from rollcast.core.records import ReplayJob, Traces

STEPS = 50


def _shortened(spec: GroupSpec) -> GroupSpec:
    return spec.with_group(max_steps=min(STEPS, spec.group.max_steps or STEPS), build_seed=0).narrowed(1)


def play_trial(spec: GroupSpec, scoring: ScoringConfig) -> ReplayJob | None:
    """None if it does not come to its end."""
    with contextlib.closing(open_batch(_shortened(spec))) as batch:
        actions, steps = batch.action_layout.random(STEPS, 0), np.arange(STEPS)
        blank = np.zeros((STEPS, 0))  # asks for a fingerprint at each step
        trace = Traces(steps[:1], np.array([STEPS]), actions, np.zeros(STEPS), blank, None, None, None, steps, blank)
        job = ReplayJob(0, spec.group.number, 0, 0, trace)
        result = Replayer(threading.Event()).measure(batch, job, scoring)
    if not result.has_ended:
        return None
    length, fingerprints = len(result.rewards), np.array(list(result.fingerprints.values()))
    played = replace(trace, actions=actions[:length], rewards=np.array(result.rewards), lengths=np.array([length]))
    played = replace(played, interim_steps=steps[:length], interim_fingerprints=fingerprints)
    return replace(job, trace=played, success=result.success, terminated=result.terminated)


def replay_trial(spec: GroupSpec, job: ReplayJob, scoring: ScoringConfig) -> Difference | None:
    with contextlib.closing(Replayer(threading.Event())) as replayer:
        return replayer.verify(_shortened(spec), job, scoring)
