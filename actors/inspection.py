"""The first look at a group: does the policy fit, how wide is a batch, and how will frames be had?"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

import gymnasium as gym
import numpy as np

from rollcast.actors.judge import Rules
from rollcast.actors.messages import Assignment, Findings, Terms
from rollcast.actors.player import Player
from rollcast.actors.probe import REASONS, Probe, time_frame
from rollcast.actors.scribe import Scribe
from rollcast.actors.slots import Slots
from rollcast.actors.vector_slots import VectorSlots, open_slots
from rollcast.core.errors import InputError
from rollcast.core.jobs import Capture, Group, Jobs
from rollcast.core.layout import Spaces
from rollcast.core.settings import Settings
from rollcast.policies.interface import Policy

TRIAL_STEPS, TRIAL_SECONDS = 10, 0.5
NATIVE_WIDTH = 64
ALIKE = "Every episode starts alike, whatever its seed. A deterministic policy will play one episode over and over."


def measure(assignment: Assignment, settings: Settings) -> tuple[Group, Spaces]:
    """The group, with what a built environment tells."""
    group = assignment.group
    env = assignment.env.make(replace(group, width=settings.envs_per_worker or NATIVE_WIDTH))
    if isinstance(env, gym.vector.VectorEnv):
        with contextlib.closing(env):
            if not assignment.policy:
                raise InputError(f"{group.env} is a vector environment already. Give make_vec a single one.")
            if settings.capture in ("reuse", "fresh"):
                raise InputError("A vector environment cannot seed one episode, so it cannot replay. Drop --capture.")
            group = replace(group, width=env.num_envs, native=True, seeded=False, capture="live")
            return replace(group, step_limit=group.max_steps), (env.single_observation_space, env.single_action_space)
    with contextlib.closing(Slots(assignment.env, group, first=env)) as slots:
        # The width comes from facts alone, never from a timing: episodes depend on it.
        size = slots.observation_layout.row_bytes
        width = settings.envs_per_worker or (16 if size <= 2**18 else 8 if size <= 2**20 else 4)
        while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
            env = env.env
        limit = getattr(env, "_max_episode_steps", None) if isinstance(env, gym.Wrapper) else None
    capture: Capture = "reuse" if settings.capture == "auto" else settings.capture
    replays = group.seeded or not assignment.policy
    group = replace(group, width=width, step_limit=limit, capture=capture if replays else "live")
    return group, (slots.observation_layout.space, slots.action_layout.space)


def try_policy(assignment: Assignment, policy_for: Callable[[Slots], Policy], terms: Terms) -> None:
    """Play a few steps, so that a misfit is bad input and not a run full of errors."""
    group = replace(assignment.group, first_seed=None, case=f"trial of {assignment.group.case}")
    with contextlib.closing(open_slots(assignment.env, group)) as slots:
        policy = policy_for(slots)
        if hasattr(policy, "check_ready"):
            policy.check_ready()
        player = Player(slots, policy, Scribe(slots, replace(terms, rules=Rules()), sending=True), terms.settings.seed)
        player.take(Jobs(group.number, np.zeros(1, int), np.zeros(1, int)))
        deadline = time.perf_counter() + TRIAL_SECONDS
        for _ in range(TRIAL_STEPS):
            if player.step() > deadline:
                break
        for fault in player.report()[0].faults:
            if fault.bad_input:
                raise InputError(fault.text)


def choose_capture(assignment: Assignment, terms: Terms) -> Findings:
    group, settings, warnings = assignment.group, terms.settings, []
    driven = not assignment.policy
    automatic = settings.capture == "auto" and (settings.wants_episode_videos if driven else group.seeded)
    reason = "as asked" if group.seeded or driven else "episodes have no seeds of their own"
    if not (automatic or settings.wants_videos):
        return Findings(group, reason)
    if group.native:
        with contextlib.closing(VectorSlots(assignment.env, group, render=True)) as slots:
            group = replace(group, render_problem=time_frame(slots, 0, terms.camera)[1])
        return Findings(group, reason, _no_videos(group))
    with contextlib.closing(Probe(assignment.env, group, terms.camera)) as probe:
        if automatic:
            capture, why = probe.choose_unseeded() if driven else probe.choose()
            group, reason = replace(group, capture=capture), REASONS[why]
            if why == "shared" and settings.envs_per_worker is None:
                group = replace(group, width=1)
            warnings += [f"In {group.env}, {reason}."] * (capture == "live") + [ALIKE] * (
                probe.starts_alike and not group.case
            )
        if settings.wants_videos:
            seconds, problem, disturbs = probe.try_rendering()
            group = replace(group, frame_seconds=seconds / settings.frame_every, render_problem=problem)
            warnings += _no_videos(group)
            if disturbs and automatic and group.capture != "live":
                group, reason = replace(group, capture="live"), REASONS["render"]
                warnings.append(f"In {group.env}, {reason}: a run without videos will give other results.")
    return Findings(group, reason, tuple(warnings))


def _no_videos(group: Group) -> tuple[str, ...]:
    warning = f"There will be no videos of {group.env} (--best 0 asks for none). {group.render_problem}"
    return (warning,) if group.render_problem else ()
