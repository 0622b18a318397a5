"""`rollcast watch`: a policy at play, live in a window."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.collectors.episodes import EpisodeCollector
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.messages import ActorConfig
from rollcast.actors.probes.prober import Prober
from rollcast.actors.sampler import Sampler, build_policy
from rollcast.core.checks import whole_number
from rollcast.core.errors import InputError, RunError
from rollcast.core.jobs import Jobs
from rollcast.core.records import Array, Clip
from rollcast.core.settings import MOST_EPISODES, Settings, check_amount
from rollcast.envs.headless import has_display
from rollcast.media.frames import tiled
from rollcast.media.window import NO_DISPLAY, Window
from rollcast.rollout.spec import RunSpec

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
    width, run_spec = (
        min(whole_number("envs", envs, 1, MOST_ENVS), episodes or MOST_ENVS),
        RunSpec(env, policy, settings),
    )
    if not run_spec.is_plain:
        raise InputError("watch shows one policy. Name one checkpoint, and not their folder.")
    if not has_display():
        raise InputError(NO_DISPLAY)
    spec, config = run_spec.entries(run_spec.policies, 0)[0].spec, ActorConfig.from_settings(settings)
    with contextlib.ExitStack() as stack:
        window = stack.enter_context(contextlib.closing(Window(run_spec.env.name)))
        slots = stack.enter_context(contextlib.closing(SingleEnvBatch(_probed(spec, config, width), render=True)))
        built = build_policy(run_spec.policies[""], slots)
        stack.callback(getattr(built, "close", object))
        screen = _Screen(settings.frames.frame_every)
        player = Sampler(slots, built, EpisodeCollector(slots, config, audience=screen), settings.env.seed)
        names = [name for name, _ in slots.global_generators.all()]
        slots.global_generators.isolate("env", names)
        slots.global_generators.isolate("policy", names)
        _play(player, screen, window, episodes or MOST_EPISODES, 1 / config.camera.rate(slots.env(0)))


def _probed(spec: GroupSpec, config: ActorConfig, width: int) -> GroupSpec:
    """With what a run would find: how to seed it, and whether its environment or its policy needs one slot."""
    with contextlib.closing(
        Prober(
            replace(
                config, settings=replace(config.settings, actors=replace(config.settings.actors, envs_per_worker=width))
            )
        )
    ) as inspector:
        found = inspector.measure(spec, None)
        if found.group.native:
            raise InputError("watch plays single environments. Name the one that this engine batches.")
        found = inspector.probe(spec, found, None)
        spec, source = replace(spec, group=found.group, spaces=found.spaces), spec.policy
        assert source
        tried = inspector.try_policy(spec, lambda slots: build_policy(source, slots))
    for warning in (*found.warnings, *tried.warnings):
        log.warning(warning)
    return spec.with_group(capture="reuse", width=1 if tried.one_slot else found.group.width)


def _play(player: Sampler, screen: _Screen, window: Window, episodes: int, pause: float) -> None:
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
