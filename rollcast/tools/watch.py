"""`rollcast watch`: a policy at play, live in a window."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rollcast.actors.actions import build_policy, close_policy
from rollcast.actors.messages import ActorConfig, Budget
from rollcast.actors.probes.findings import with_findings
from rollcast.actors.probes.prober import Prober
from rollcast.actors.sampler import Sampler
from rollcast.data.records import Array, Clip, Jobs
from rollcast.envs.batch import EnvBatch
from rollcast.envs.external.process import interpreters_kept
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.kinds import open_batch
from rollcast.errors import InputError, RunError
from rollcast.media.frames import tiled
from rollcast.media.window import NO_DISPLAY, Window
from rollcast.options.checks import whole_number
from rollcast.options.settings import MOST_EPISODES, Settings, check_amount
from rollcast.plan.spec import RunSpec
from rollcast.standalone.rendering import has_display

log = logging.getLogger("rollcast")
MOST_ENVS = 256


class _Screen:
    """A `FrameSink` that keeps each slot's latest frame."""

    def __init__(self, every: int) -> None:
        self.images: dict[int, Array] = {}
        self._every, self._step = every, -1

    @property
    def due(self) -> bool:
        return self._step % self._every == 0

    def tick(self) -> None:
        self._step += 1

    def offer(self, batch: EnvBatch, slot: int, frame: Callable[[], Array]) -> None:
        if self.due:
            self.images[slot] = frame().copy()

    def take_clips(self) -> list[Clip]:
        return []


def watch(env: object, policy: object, envs: int, episodes: int | None, options: Mapping[str, object]) -> None:
    """Until the window is closed, or the episodes are over. They are those that `run` plays with the same seed."""
    check_amount(episodes, None)
    width = min(whole_number("envs", envs, 1, MOST_ENVS), episodes or MOST_ENVS)
    settings = Settings.from_keywords({**options, "best": 0, "envs_per_worker": width})
    run_spec = RunSpec(env, policy, settings)
    if not run_spec.is_plain:
        raise InputError("watch shows one policy. Name one checkpoint, and not their folder.")
    if not has_display():
        raise InputError(NO_DISPLAY)
    (spec,) = run_spec.group_specs(run_spec.policies, 0)
    config = ActorConfig.from_settings(settings)
    with contextlib.ExitStack() as stack:
        stack.enter_context(interpreters_kept())
        window = stack.enter_context(contextlib.closing(Window(run_spec.env.name)))
        batch = stack.enter_context(contextlib.closing(open_batch(_probed(spec, config), render=True)))
        assert spec.policy
        built = build_policy(spec.policy, batch)
        stack.callback(close_policy, built)
        screen = _Screen(settings.frames.frame_every)
        sampler = Sampler(batch, config, built, frame_sink=screen)
        batch.global_generators.isolate_all("env", "policy")
        _play(sampler, screen, window, episodes or MOST_EPISODES, 1 / config.camera.rate(batch, 0))


def _probed(spec: GroupSpec, config: ActorConfig) -> GroupSpec:
    """With what a run would find: how to seed it, and whether its environment or its policy needs one slot."""
    with contextlib.closing(Prober(config)) as prober:
        found = prober.measure_env(spec, None)
        if found.traits.is_vector_env:
            raise InputError("watch plays single environments. Give the single version of this vector environment.")
        found = prober.probe_env(spec, found, None)
        spec, source = replace(spec.with_group(traits=found.traits), spaces=found.spaces), spec.policy
        assert source
        tried = prober.probe_policy(spec, lambda batch: build_policy(source, batch))
    for warning in (*found.traits.env_warnings, *found.notes, *tried.warnings):
        log.warning(warning)
    return replace(spec, group=with_findings(spec.group, found, tried))


def _play(sampler: Sampler, screen: _Screen, window: Window, episodes: int, pause: float) -> None:
    width, due = sampler.batch.group.width, time.monotonic()
    jobs = np.arange(width)
    while len(jobs) or sampler.busy:
        sampler.submit(Jobs(0, jobs, jobs))
        sampler.sample(Budget(batch_steps=1), watch_generators=False)
        report, _ = sampler.flush()
        for fault in report.faults:
            raise (InputError if fault.bad_input else RunError)(f"Episode {fault.episode} failed:\n{fault.text}")
        ended = report.rows.table if report.rows else ()
        for row in ended:
            log.info(f"Episode {row['episode']}: return {row['return']:,.2f} in {row['length']:,} steps")
        jobs = np.array([row["episode"] + width for row in ended if row["episode"] + width < episodes], int)
        if screen.due:
            time.sleep(max(0.0, due - time.monotonic()))
            due = max(due + pause, time.monotonic())
            if not window.show(tiled([screen.images[slot] for slot in sorted(screen.images)])):
                return
