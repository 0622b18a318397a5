"""The rollout actor. It only moves messages: playing, probing and replay live beside it."""

import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.batches.vector_env import open_batch
from rollcast.actors.clips import ClipRecorder
from rollcast.actors.collectors.episodes import EpisodeCollector
from rollcast.actors.collectors.fragments import FragmentSampler
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.messages import (
    ActorConfig,
    FragmentRequest,
    PolicyProbeResult,
    ProbeResult,
    SampleReport,
    SampleRequest,
)
from rollcast.actors.probes.prober import Prober
from rollcast.actors.replay import Replayed, Replayer
from rollcast.actors.sampler import Sampler, build_policy
from rollcast.actors.watchdog import watchdog
from rollcast.core.errors import RunError, explain
from rollcast.core.fragments import FragmentPart
from rollcast.core.jobs import Group
from rollcast.core.normaliser import Normaliser
from rollcast.core.records import Clip, ReplayJob, Video
from rollcast.core.transitions import Transitions
from rollcast.envs.headless import prepare_rendering
from rollcast.policies.interface import Policy
from rollcast.policies.weights import Weights


class Actor:
    """Plays one group at a time, and keeps its environments and policy while they fit the next."""

    def __init__(self, config: ActorConfig) -> None:
        prepare_rendering()
        self.stopping = threading.Event()
        self._config = config
        self._weights = Weights()
        self._own_weights: Weights | None = None  # of the group in play
        self._teams: dict[tuple[int, int], FragmentSampler] = {}  # by request and team
        self._has_weights = False
        self._request = -1
        self._player: Sampler | None = None
        self._policy: tuple[object, Policy] | None = None
        self._replayer = Replayer(self.stopping)
        self._inspector = Prober(config)
        self._clips: ClipRecorder | None = None

    def guard(self, crash_log: Path) -> None:
        """Called only on an actor that has a process of its own."""
        watchdog.start(self._config.settings.actors.hang_timeout, crash_log)

    def assign(self, spec: GroupSpec) -> None:
        """The group that the next jobs or replay belong to."""
        self._spec = spec

    def set_weights(self, version: int, values: Any, normaliser: Normaliser | None) -> None:
        self._weights = Weights(version, values, normaliser)

    def measure(self, spec: GroupSpec, like: ProbeResult | None) -> ProbeResult:
        self._replayer.close()
        if self._player and self._player.group.width == 1:
            self._close_player_slots()
        return self._inspector.measure(spec, like)

    def probe(self, spec: GroupSpec, measured: ProbeResult, like: ProbeResult | None) -> ProbeResult:
        with watchdog.watching():
            return self._inspector.probe(spec, measured, like)

    def try_policy(self, spec: GroupSpec) -> PolicyProbeResult:
        with watchdog.watching():
            return self._inspector.try_policy(spec, lambda slots: self._policy_for(spec, slots))

    def end_inspection(self) -> None:
        self._inspector.close()

    def capture_live(self, kind: str) -> None:
        """Replays of this kind of environment diverge, so its episodes are filmed as they play from now on."""
        for player in filter(None, (self._player, *self._teams.values())):
            if player.group.kind == kind:
                player.scribe.capture_live()

    def play(self, order: SampleRequest) -> tuple[SampleReport, Transitions | None]:
        player = self._player
        if self._spec.group.width == 1 or (player and player.group.width == 1):
            self._replayer.close()
        if order.jobs and (not player or (order.request, order.jobs.group) != (self._request, player.group.number)):
            player = self._player = self._next_player(self._spec, order.transitions)
            self._request = order.request
        assert player, "the first order of a request brings jobs"
        if order.jobs:
            player.take(order.jobs)
        player.use(self._own_weights or self._weights)
        with watchdog.watching():
            player.play(order.seconds, order.most_bytes)
            return player.report()

    def play_stint(self, stint: FragmentRequest) -> tuple[SampleReport, list[int], FragmentPart]:
        if (stint.request, stint.team) not in self._teams:
            self._dismiss_teams(but=stint.request)
            spec = self._spec
            assert spec.policy
            group = replace(spec.group, width=len(stint.indices))
            clips = self._clips_of(group, stint.team)
            slots = open_batch(replace(spec, group=group), self._films_live(group) or bool(clips))
            # A policy of its own, since its rows' state must last from one stint to the next.
            policy = build_policy(spec.policy, slots)
            scribe, seed = (
                EpisodeCollector(slots, self._config, False, clips, spec.group.width),
                self._config.settings.env.seed,
            )
            self._teams[stint.request, stint.team] = FragmentSampler(slots, policy, scribe, seed, stint)
        player = self._teams[stint.request, stint.team]
        player.use(self._weights)
        with watchdog.watching():
            part, moments, indices = player.play_stint(stint)
            return replace(player.report()[0], moments=moments), indices, part

    def _dismiss_teams(self, but: int | None = None) -> None:
        for key in [key for key in self._teams if key[0] != but]:
            self._teams[key].scribe.abandon()
            self._teams.pop(key).slots.close()

    def _films_live(self, group: Group) -> bool:
        return (
            group.capture == "live" and self._config.settings.videos.wants_episode_videos and not group.render_problem
        )

    def _clips_of(self, group: Group, batch: int) -> ClipRecorder | None:
        """Clips show one batch: that of worker 0, or of the first team."""
        if batch or group.render_problem or self._config.settings.videos.clip_when is None:
            return None
        self._clips = self._clips or ClipRecorder(self._config)
        return self._clips

    def finish_clips(self) -> list[Clip]:
        if self._clips:
            self._clips.finish()
        return self._clips.take() if self._clips else []

    def _next_player(self, spec: GroupSpec, sending: bool) -> Sampler:
        group, slots = spec.group, None
        clips = self._clips_of(group, self._config.worker)
        render, self._own_weights = self._films_live(group) or bool(clips), spec.weights
        self._dismiss_teams()
        if self._has_weights and (spec.weights or self._weights).values is None:
            self._close_policy()  # or it would play on with the last individual's
        self._has_weights = bool(spec.weights and spec.weights.values is not None)
        if last := self._player:
            last.scribe.abandon()
            same_size = (last.group.width, last.slots.render) == (group.width, render)
            if same_size and last.group.construction == group.construction:
                slots, last.slots.group = last.slots, group
            else:
                last.slots.close()
        slots = slots or open_batch(spec, render)
        scribe = EpisodeCollector(slots, self._config, sending, clips)
        return Sampler(slots, self._policy_for(spec, slots), scribe, self._config.settings.env.seed)

    def _policy_for(self, spec: GroupSpec, slots: SingleEnvBatch) -> Policy:
        source = spec.policy
        assert source, "only replay goes without a policy"
        spaces = slots.observation_layout.space, slots.action_layout.space
        key = source.name, source.checksum, slots.group.policy_label, slots.group.width, repr(spaces)
        if self._policy is None or self._policy[0] != key:
            self._close_policy()
            self._policy = key, build_policy(source, slots)
        return self._policy[1]

    def render(self, replay_job: ReplayJob, request: int | None) -> Video:
        """`request` is the one that is being played meanwhile, if any."""
        with watchdog.watching():
            self._make_room_for_replay(request)
            return self._replayer.render(self._spec, replay_job, self._config.camera)

    def check_replay(self, replay_job: ReplayJob, request: int | None) -> Video | None:
        with watchdog.watching():
            self._make_room_for_replay(request)
            return self._replayer.check(self._spec, replay_job)

    def _make_room_for_replay(self, request: int | None) -> None:
        """An actor with one slot never holds two environments."""
        if self._player and 1 in (self._player.group.width, self._spec.group.width):
            if request == self._request:
                self._player.finish_episodes(self.stopping)
            self._close_player_slots()
        if request is None and self._spec.group.width == 1:
            self._dismiss_teams()

    def _close_player_slots(self) -> None:
        assert self._player
        self._player.scribe.abandon()
        self._player.slots.close()

    def observe(self, replay_jobs: list[ReplayJob]) -> list[Replayed]:
        replayed = []
        with watchdog.watching():
            for replay_job in replay_jobs:
                try:
                    replayed.append(self._replayer.observe(self._spec, replay_job))
                except Exception as error:
                    raise RunError(f"Episode {replay_job.episode} cannot be rebuilt. {explain(error)}") from None
        return replayed

    def close(self) -> None:
        self.finish_clips()  # for their scratch files
        self._inspector.close()
        self._replayer.close()
        self._dismiss_teams()
        if self._player:
            self._close_player_slots()
        self._close_policy()

    def _close_policy(self) -> None:
        if self._policy and hasattr(self._policy[1], "close"):
            self._policy[1].close()
        self._policy = None
