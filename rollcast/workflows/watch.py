"""`rollcast watch`: a policy at play, live in a window."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rollcast.actors.assignment import Assignment
from rollcast.actors.inspection import Inspector
from rollcast.actors.messages import Terms
from rollcast.actors.player import Player, build_policy
from rollcast.actors.scribe import Scribe
from rollcast.actors.slots import Slots
from rollcast.core.checks import whole_number
from rollcast.core.errors import InputError, RunError
from rollcast.core.jobs import Jobs
from rollcast.core.records import Array, Clip
from rollcast.core.settings import MOST_EPISODES, Settings, check_amount
from rollcast.envs.headless import has_display
from rollcast.media.frames import tiled
from rollcast.media.window import NO_DISPLAY, Window
from rollcast.rollout.lineup import Lineup

log = logging.getLogger("rollcast")
MOST_ENVS = 256


class _Screen:
    """Each slot's latest picture."""

    def __init__(self, every: int) -> None:
        self.pictures: dict[int, Array] = {}
        self._every, self._step = every, -1

    @property
    def due(self) -> bool:
        return self._step % self._every == 0

    def tick(self) -> None:
        self._step += 1

    def offer(self, row: int, env: Any, frame: Callable[[], Array]) -> None:
        if self.due:
            self.pictures[row] = frame().copy()

    def take(self) -> list[Clip]:
        return []


def watch(env: Any, policy: Any, envs: int, episodes: int | None, options: Mapping[str, Any]) -> None:
    """Until the window is closed, or the episodes are over. They are those that `run` plays with the same seed."""
    check_amount(episodes, None)
    settings = Settings.from_keywords({**options, "best": 0})
    width, lineup = min(whole_number("envs", envs, 1, MOST_ENVS), episodes or MOST_ENVS), Lineup(env, policy, settings)
    if not lineup.is_plain:
        raise InputError("watch shows one policy. Name one checkpoint, and not their folder.")
    if not has_display():
        raise InputError(NO_DISPLAY)
    assignment, terms = lineup.entries(lineup.policies, 0)[0].assignment, Terms.from_settings(settings)
    with contextlib.ExitStack() as stack:
        window = stack.enter_context(contextlib.closing(Window(lineup.env.name)))
        slots = stack.enter_context(contextlib.closing(Slots(_probed(assignment, terms, width), render=True)))
        built = build_policy(lineup.policies[""], slots)
        stack.callback(getattr(built, "close", object))
        screen = _Screen(settings.frame_every)
        player = Player(slots, built, Scribe(slots, terms, audience=screen), settings.seed)
        names = [name for name, _ in slots.global_generators.all()]
        slots.global_generators.isolate("env", names)
        slots.global_generators.isolate("policy", names)
        _play(player, screen, window, episodes or MOST_EPISODES, 1 / terms.camera.rate(slots.env(0)))


def _probed(assignment: Assignment, terms: Terms, width: int) -> Assignment:
    """With what a run would find: how to seed it, and whether its environment or its policy needs one slot."""
    with contextlib.closing(
        Inspector(replace(terms, settings=replace(terms.settings, envs_per_worker=width)))
    ) as inspector:
        found = inspector.measure(assignment, None)
        if found.group.native:
            raise InputError("watch plays single environments. Name the one that this engine batches.")
        found = inspector.probe(assignment, found, None)
        assignment, source = replace(assignment, group=found.group, spaces=found.spaces), assignment.policy
        assert source
        tried = inspector.try_policy(assignment, lambda slots: build_policy(source, slots))
    for warning in (*found.warnings, *tried.warnings):
        log.warning(warning)
    return assignment.with_group(capture="reuse", width=1 if tried.one_slot else found.group.width)


def _play(player: Player, screen: _Screen, window: Window, episodes: int, pause: float) -> None:
    width, due = player.group.width, time.monotonic()
    jobs = np.arange(width)
    while len(jobs) or player.busy:
        player.take(Jobs(0, jobs, jobs))
        player.step()
        report, _ = player.report()
        for fault in report.faults:
            raise (InputError if fault.bad_input else RunError)(f"Episode {fault.episode} failed:\n{fault.text}")
        ended = report.rows.table if report.rows else ()
        for row in ended:
            log.info(f"Episode {row['episode']}: return {row['return']:,.2f} in {row['length']:,} steps")
        jobs = np.array([row["episode"] + width for row in ended if row["episode"] + width < episodes], int)
        if screen.due:
            time.sleep(max(0.0, due - time.monotonic()))
            due = max(due + pause, time.monotonic())
            if not window.show(tiled([screen.pictures[row] for row in sorted(screen.pictures)])):
                return
