"""An actor's first look at a group, before any episode is recorded: its environment, and then its policies."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium as gym

from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.batches.vector_env import VectorEnvBatch, open_batch
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.messages import ActorConfig, PolicyProbeResult, ProbeResult
from rollcast.actors.probes.environment import EnvProbe, inherit
from rollcast.actors.probes.policy import probe_policy
from rollcast.actors.probes.rendering import time_frame, try_rendering
from rollcast.actors.probes.short_episodes import Sample, ShortEpisodes
from rollcast.actors.probes.vector_env import probe_vector_env
from rollcast.actors.replay import MOST_REPEATED_STEPS
from rollcast.core.errors import InputError
from rollcast.core.jobs import Group
from rollcast.policies.interface import Policy

NATIVE_WIDTH = 64
ALIKE = "Every episode starts alike, whatever its seed. A deterministic policy will play one episode over and over."
NOT_REPLAYABLE = ("unrepeatable", "copies", "one copy")
NO_SEEDS = "episodes have no seeds of their own"
RENDERING_CHANGES = "rendering changes the episode"
NOT_RESEEDED = (
    "{who} draws on {names}, which your own code shares when workers=0. Rollcast leaves it unseeded, so episodes will "
    "not repeat from their seeds. Use workers=1 or more, or rollcast.run."
)


class Prober:
    """The steps are separate calls, so that a crash in one spoils only that one. They pass one environment on."""

    def __init__(self, config: ActorConfig) -> None:
        self._config, self._settings = config, config.settings
        self._slots: SingleEnvBatch | None = None  # its row 0 holds that environment
        self._samples: list[Sample] = []

    def close(self) -> None:
        if self._slots:
            self._slots.close()
        self._slots, self._samples = None, []

    def _take_env(self) -> Any:
        return self._slots.release(0) if self._slots else None

    def measure(self, spec: GroupSpec, like: ProbeResult | None) -> ProbeResult:
        """Builds one copy, and reads its spaces and its step limit. `like` is for another group of its kind."""
        self.close()
        settings, group = self._settings, inherit(spec.group, like.group) if like else spec.group
        width = settings.actors.envs_per_worker or NATIVE_WIDTH
        slots = self._slots = SingleEnvBatch(replace(spec, group=replace(group, width=width)))
        env, spaces = slots.env(0), (slots.observation_layout.space, slots.action_layout.space)
        if isinstance(env, gym.vector.VectorEnv):
            if not spec.policy:
                raise InputError(f"{group.env} is a vector environment already. Give make_vec a single one.")
            if settings.videos.capture in ("reuse", "fresh"):
                raise InputError("A vector environment cannot seed one episode, so it cannot replay. Drop --capture.")
            group = replace(group, width=env.num_envs, native=True, seeded=False, step_limit=group.max_steps)
        else:
            # The width comes from facts alone, never from a timing: episodes depend on it.
            size = slots.observation_layout.row_bytes
            width = settings.actors.envs_per_worker or (16 if size <= 2**18 else 8 if size <= 2**20 else 4)
            group = replace(group, width=width, step_limit=_step_limit(env))
        replays = (group.seeded or not spec.policy) and settings.videos.capture != "live"
        group = replace(
            group, capture="reuse" if replays else "live", fresh=group.fresh or settings.videos.capture == "fresh"
        )
        return ProbeResult(group, spaces, build_seconds=slots.build_seconds)

    def probe(self, spec: GroupSpec, measured: ProbeResult, like: ProbeResult | None) -> ProbeResult:
        """The checks that need more copies, or frames, are made only for the first group of a kind."""
        spec = replace(spec, group=measured.group, spaces=measured.spaces)
        if measured.group.native:
            found = self._probe_vector_env(spec, measured, like)
        elif like and (like.group.fresh or like.group.caveat in NOT_REPLAYABLE):
            found = replace(measured, group=replace(measured.group, caveat=like.group.caveat))
        else:
            found = self._probe_single_env(spec, measured, like)
        group = found.group
        if like:
            capture = "live" if like.group.capture == "live" else group.capture
            group = replace(group, capture=capture, one_slot=like.group.one_slot)
            group = replace(group, width=1) if like.group.width == 1 and not group.native else group
        if self._settings.videos.capture in ("reuse", "fresh"):
            group = replace(group, capture="reuse")
        if group.fresh and group.capture == "reuse":
            group = replace(group, capture="fresh")
        return replace(
            found, group=group, reason=found.reason if self._settings.videos.capture == "auto" else "as asked"
        )

    def _probe_vector_env(self, spec: GroupSpec, measured: ProbeResult, like: ProbeResult | None) -> ProbeResult:
        if like:
            return replace(measured, group=replace(measured.group, caveat=like.group.caveat))
        slots = self._slots = VectorEnvBatch(spec, first=self._take_env())
        group = probe_vector_env(slots)
        slots.close()
        if self._settings.videos.wants_videos:
            slots = self._slots = VectorEnvBatch(replace(spec, group=group), render=True)
            with slots.global_generators.watching():
                group = replace(group, render_problem=time_frame(slots, 0, self._config.camera).problem)
        return replace(measured, group=group, reason=NO_SEEDS, warnings=_no_videos(group))

    def _probe_single_env(self, spec: GroupSpec, measured: ProbeResult, like: ProbeResult | None) -> ProbeResult:
        settings, driven = self._settings, not spec.policy
        constructor_draws = bool(self._slots and self._slots.constructor_draws)
        probe = EnvProbe(spec, self._take_env(), thorough=not like)
        self._slots, problem = probe.episodes.slots, ""
        self._slots.constructor_draws = constructor_draws
        may_rebuild = not driven and settings.videos.capture != "reuse"
        probe.check_seeding(may_reseed=not driven, may_rebuild=may_rebuild)
        self._samples = list(probe.episodes.samples)
        if probe.group.caveat == "copies" and probe.group.width == 1 and settings.actors.workers in (0, 1):
            probe.play_as_a_plain_loop()
        if not (like or driven) and probe.group.width > 1 and (problem := probe.try_second_copy(may_rebuild)):
            probe.warnings.append(f"In {probe.group.env}, {problem}.")
        if constructor_draws and not (like or driven or problem or probe.group.fresh or probe.group.caveat):
            probe.check_constructor_draws()
        # Such an environment has always had one slot by default, and a network's last bits depend on that.
        draws_from_own_seed = probe.group.seeds_global_generators and probe.steps_draw_globally
        one_slot = bool(problem) or (draws_from_own_seed and not settings.actors.envs_per_worker)
        warnings = [*probe.warnings, *_seeding_warnings(probe, spec)]
        if driven and settings.videos.capture == "auto" and settings.videos.wants_episode_videos:
            probe.check_replay_without_seeds()
            if probe.group.capture == "live":
                warnings.append(f"In {probe.group.env}, {probe.reason}.")
        group = replace(probe.group, width=1 if one_slot else probe.group.width, one_slot=bool(problem))
        if driven and group.caveat != "copies":  # the caller decides whether episodes have seeds
            group = replace(group, caveat="")
        reason = probe.reason if group.seeded or driven else NO_SEEDS
        found = replace(measured, group=group, reason=reason, warnings=tuple(warnings))
        found = replace(found, steps_draw_globally=probe.steps_draw_globally)
        return self._probe_rendering(spec, found, probe) if settings.videos.wants_videos and not like else found

    def _probe_rendering(self, spec: GroupSpec, found: ProbeResult, probe: EnvProbe) -> ProbeResult:
        probe.close()
        settings, group, reason = self._settings, found.group, found.reason
        episodes = ShortEpisodes(replace(spec, group=group), render=True)
        self._slots, episodes.steps = episodes.slots, probe.episodes.steps
        rendering = try_rendering(episodes, self._config.camera, probe.seeds[0], probe.traces[0])
        frame_seconds = rendering.frame_seconds / settings.frames.frame_every
        group = replace(group, frame_seconds=frame_seconds, render_problem=rendering.problem)
        warnings, repeats = [*found.warnings, *_no_videos(group)], probe.group.caveat not in NOT_REPLAYABLE
        if repeats and (rendering.disturbs or not rendering.replays):
            # A replay can undo each frame's effect by starting again, if the episodes are short enough for that.
            is_short = (group.step_limit or 0) ** 2 / settings.frames.frame_every / 2 <= MOST_REPEATED_STEPS
            if group.capture != "live" and rendering.replays and is_short:
                reason = f"{RENDERING_CHANGES}, so each frame gets a replay of its own"
            elif settings.videos.capture == "auto":
                group, reason = replace(group, capture="live"), RENDERING_CHANGES
            if group.capture == "live" or settings.videos.clip_when:
                cause = RENDERING_CHANGES if rendering.disturbs else "a copy that was built to render plays differently"
                warnings.append(f"In {group.env}, {cause}: a run without videos may give other results.")
        return replace(found, group=group, reason=reason, warnings=tuple(warnings))

    def try_policy(self, spec: GroupSpec, policy_for: Callable[[SingleEnvBatch], Policy]) -> PolicyProbeResult:
        trial = spec.with_group(first_seed=None, case=f"trial of {spec.group.case}")
        slots = self._slots = open_batch(trial, first=self._take_env())
        found = probe_policy(policy_for(slots), slots, self._samples, self._config)
        if found.global_generators and not spec.may_reseed:
            warning = NOT_RESEEDED.format(who="The policy", names=", ".join(found.global_generators))
            return replace(found, warnings=(*found.warnings, warning))
        return found


def probe_here(spec: GroupSpec, config: ActorConfig) -> ProbeResult:
    """Probes an environment in this process, for a command that has no actors."""
    with contextlib.closing(Prober(config)) as inspector:
        return inspector.probe(spec, inspector.measure(spec, None), None)


def _step_limit(env: Any) -> int | None:
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
        env = env.env
    return getattr(env, "_max_episode_steps", None) if isinstance(env, gym.Wrapper) else None


def _seeding_warnings(probe: EnvProbe, spec: GroupSpec) -> list[str]:
    group, warnings = probe.group, []
    if group.global_generators and group.caveat and not spec.may_reseed:
        warnings.append(NOT_RESEEDED.format(who=group.env, names=", ".join(group.global_generators)))
    if group.caveat == "copies" or (group.caveat == "unrepeatable" and group.seeded):
        warnings.append(f"In {group.env}, {probe.reason}.")
    if group.caveat in ("alike", "one draw") and spec.policy and not group.case:
        warnings.append(ALIKE)
    return warnings


def _no_videos(group: Group) -> tuple[str, ...]:
    warning = f"There will be no videos of {group.env} (--best 0 asks for none). {group.render_problem}"
    return (warning,) if group.render_problem else ()
