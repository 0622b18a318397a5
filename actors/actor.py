"""The rollout actor. It holds samplers, a replayer and a prober, and passes each call on to one of them."""

import contextlib
import importlib
import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from gymnasium.envs.registration import load_env_creator

from rollcast import usercode
from rollcast.actors.actions import build_policy, close_policy
from rollcast.actors.audit import Audit, AuditResult
from rollcast.actors.branching import Brancher, BranchRequest, Try
from rollcast.actors.camera import plan_capture
from rollcast.actors.hooks import ClipRecorder
from rollcast.actors.messages import ActorConfig, SampleReport, SampleRequest
from rollcast.actors.mixing import Shares
from rollcast.actors.observer import policy_spaces
from rollcast.actors.playback import Difference
from rollcast.actors.probes.findings import PolicyProbeResult, ProbeResult
from rollcast.actors.probes.images import try_states
from rollcast.actors.probes.prober import Prober
from rollcast.actors.probes.start import Start, measure_start
from rollcast.actors.probes.trial import try_policy
from rollcast.actors.replay import DivergedError, Replayer
from rollcast.actors.sampler import Sampler
from rollcast.data.groups import EnvTraits, StateUse
from rollcast.data.normaliser import Normaliser
from rollcast.data.records import ALL_STEPS, Clip, Earlier, ReplayJob, StatesJob, Video
from rollcast.data.transitions import EpisodeArrays, FragmentPart, Transitions
from rollcast.envs.batch import EnvBatch
from rollcast.envs.external.process import interpreters_kept, set_crash_handler
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.installed import common_versions, prepare_rendering
from rollcast.envs.kinds import open_batch
from rollcast.envs.tensor_envs import lasting_simulator
from rollcast.errors import InputError, RunError, explain
from rollcast.policies.interface import Policy
from rollcast.policies.kinds import function_parts
from rollcast.policies.weights import Weights
from rollcast.runtime.machine import Memory
from rollcast.runtime.watchdog import watchdog

RESERVE = 0.1  # of the machine's memory. Ray ends processes at 5%
LEAST_GROWTH, SAFETY_FACTOR = 64 * 2**20, 6
SHORTEST_CALL, FIRST_CALL = 0.01, 0.1  # seconds of sampling


class MemoryWatch:
    """A process leaks once it has grown by more than is now left.

    That counts from when its slots are built and an episode has ended, so a replacement always gets somewhere.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._memory = Memory()
        self._children = list[psutil.Process]()
        self._first: int | None = None
        self._last, self._builds, self._pace = self._size(), 0, 0.0  # the last in bytes a second
        self.safe_seconds = FIRST_CALL  # too few to use up what is left, at the latest pace
        self.leaked = 0  # in bytes, once it is too much

    def look(self, report: SampleReport, width: int) -> None:
        """After each call that sampled."""
        if report.builds:
            self._children = self._process.children(recursive=True)  # such as the interpreter of --python
        size = self._size()
        room = self._room()
        self._builds += report.builds
        pace = (size - self._last) / max(SHORTEST_CALL, report.elapsed - report.build_seconds)
        self._last, self._pace = size, max(1, pace, self._pace * 0.25**report.elapsed)  # an idle call shows no pace
        self.safe_seconds = max(SHORTEST_CALL, max(room, LEAST_GROWTH) / self._pace / SAFETY_FACTOR)
        if self._first is None or (report.builds and self._builds <= width):
            self._first = size if report.rows else None
        elif size - self._first > max(LEAST_GROWTH, room):
            self.leaked = size - self._first

    def _size(self) -> int:
        size = 0
        for process in (self._process, *self._children):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                size += memory.rss - getattr(memory, "shared", 0)  # without Ray's store
        return size

    def _room(self) -> int:
        own = self._process.memory_info()
        room = self._memory.free() - int(RESERVE * self._memory.total)
        for kind, used in (("RLIMIT_DATA", getattr(own, "data", 0)), ("RLIMIT_AS", own.vms)):
            if hasattr(psutil, kind) and (limit := self._process.rlimit(getattr(psutil, kind))[0]) > 0:
                room = min(room, limit - used)
        return room


class Actor:
    """Plays one group at a time, and keeps its environments and its policy if they also fit the next group."""

    def __init__(self, config: ActorConfig) -> None:
        prepare_rendering()
        self.stopping = threading.Event()  # set where the actor is a thread, which cannot be killed
        self._config, self._weights = config, Weights()
        self._work = -1  # the number of the work that the samplers belong to
        self._samplers: dict[int, Sampler] = {}  # by shard. Only fragments need more than one
        self._env_key = ""  # the `env_key` of the samplers' environments
        self._has_one_slot = False  # whether the samplers' group has a width of 1
        self._policy: Policy | None = None  # kept from one group's episodes to the next
        self._policy_key: object = None
        self._policy_has_weights = False
        self._shares: Shares | None = None
        self._clips: ClipRecorder | None = None
        self._brancher: Brancher | None = None
        self._memory: MemoryWatch | None = None
        self._caught_up: EnvBatch | None = None  # the copy that the next sampler of a run in order goes on with
        self._replayer, self._prober = Replayer(self.stopping), Prober(config)
        self._closing = contextlib.ExitStack()
        self._closing.enter_context(interpreters_kept())
        self._closing.enter_context(lasting_simulator.kept())

    def start_watchdog(self, crash_log: Path) -> None:
        """Called only on an actor that has a process of its own."""
        watchdog.start(self._config.settings.actors.hang_timeout, crash_log)
        set_crash_handler(watchdog.crash)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or each worker claims 75% of a shared GPU
        self._memory = MemoryWatch()

    def set_group(self, spec: GroupSpec) -> None:
        """Sets the group that later calls sample or replay."""
        self._spec = spec

    def set_weights(self, version: int, values: object, normaliser: Normaliser | None) -> None:
        self._weights = Weights(version, values, normaliser)

    def set_cases(self, specs: list[GroupSpec]) -> None:
        """Those that a mixed group's episodes are drawn from. They change less often than their shares."""
        self._cases = specs

    def set_shares(self, shares: Shares) -> None:
        self._shares = shares

    def sample(self, request: SampleRequest) -> tuple[SampleReport, Transitions | FragmentPart | None]:
        spec, sampler = self._spec, self._samplers.get(request.shard)
        if spec.group.holds_one_copy or self._has_one_slot:
            self._replayer.close()  # an actor with one slot never holds two environments
        if not sampler or request.work != self._work or request.group != sampler.batch.group.number:
            sampler = self._samplers[request.shard] = self._new_sampler(spec, request)
        weights = spec.weights or self._weights
        sampler.capture_as(plan_capture(spec.group, self._config.settings.videos))
        if spec.group.is_mixed and self._shares:
            sampler.batch.group = replace(sampler.batch.group, is_mixed=True)
            sampler.set_cases(self._cases, self._shares)
        if request.jobs:
            sampler.submit(request.jobs)
        sampler.set_weights(weights)
        # Replacing the one copy of a run in order would only replay its leak.
        memory = None if spec.group.in_order else self._memory
        budget = request.budget
        if memory and request.output != "fragments":
            budget = replace(budget, seconds=min(budget.seconds, memory.safe_seconds))
        with watchdog.watching():
            if not (memory and memory.leaked):
                sampler.sample(budget)
            report, arrays = sampler.flush()
        if memory:
            memory.look(report, spec.group.width * len(self._samplers))
        return replace(report, leaked_bytes=memory.leaked) if memory and memory.leaked else report, arrays

    def _new_sampler(self, spec: GroupSpec, request: SampleRequest) -> Sampler:
        assert spec.policy and request.jobs, "the first request for a sampler brings jobs"
        plan = plan_capture(spec.group, self._config.settings.videos)
        for_fragments = request.output == "fragments"
        # Clips show one batch of the run: that of the first shard, or of worker 0.
        has_clips = plan.records_clips and (request.shard if for_fragments else self._config.worker) == 0
        if has_clips and not self._clips:
            self._clips = ClipRecorder(self._config)
        if for_fragments:
            if request.work != self._work:
                self._close_samplers()
            batch = open_batch(spec.with_traits(width=len(request.jobs.indices)), plan.renders_episodes or has_clips)
            policy = build_policy(spec.policy, batch)  # its own, since its state must last from fragment to fragment
        else:
            batch = self._reuse_or_open_batch(spec, plan.renders_episodes or has_clips)
            policy = self._policy_for(spec, batch)
        self._work = request.work
        self._env_key = spec.env_key
        self._has_one_slot = spec.group.width == 1
        return Sampler(
            batch, self._config, policy, request.output, self._clips if has_clips else None, spec.group.width
        )

    def _reuse_or_open_batch(self, spec: GroupSpec, render: bool) -> EnvBatch:
        if caught_up := self._caught_up:
            self._caught_up = None
            return caught_up
        last = self._samplers.get(0)
        kinds = {(each.in_order, each.is_mixed) for each in (spec.group, last.batch.group)} if last else ()
        if last and last.output != "fragments" and len(kinds) == 1:
            batch, render = last.batch, render or bool(spec.group.observe)
            if (self._env_key, batch.group.width, batch.renders) == (spec.env_key, spec.group.width, render):
                last.player.drop_all()
                batch.group = spec.group
                return batch
        self._close_samplers()
        return open_batch(spec, render)

    def episodes_played(self) -> int | None:
        """How many episodes of a group in order this actor's copy has played, if it holds one that can go on."""
        sampler = self._samplers.get(0)
        if sampler and sampler.batch.group.number == self._spec.group.number:
            return None if sampler.jobs.in_play.any() else sampler.batch.episodes_begun or None
        return None

    def catch_up(self, earlier: Earlier) -> str:
        """Builds the one copy of a group in order, and replays its episodes so far. Says how one differed, if any."""
        spec = self._spec
        plan = plan_capture(self._spec.group, self._config.settings.videos)
        self._replayer.close()
        self._close_samplers()
        if spec.group.traits.policy_carries_state:
            self._policy_key = None
        self._caught_up = open_batch(spec, plan.records_live or plan.records_clips)
        try:
            with watchdog.watching():
                self._replayer.catch_up(self._caught_up, earlier)
        except DivergedError as error:
            return error.what
        return ""

    def audit(self, job: ReplayJob, best: list[ReplayJob], planned_episodes: int, work: int | None) -> AuditResult:
        with watchdog.watching():
            self._make_room_for_replay(work)
            if self._spec.group.width == 1:
                self._replayer.close()
            weights = self._spec.weights or self._weights
            return Audit(self._replayer, self._spec, job, self._config, weights).run(best, planned_episodes)

    def _policy_for(self, spec: GroupSpec, batch: EnvBatch) -> Policy:
        assert spec.policy
        spaces = policy_spaces(batch)
        # The key has both: `==` on spaces ignores the order of keys, and `repr` leaves out the middle of an array.
        key = spec.policy.name, spec.policy.checksum, spec.group.policy_label, batch.group.width, spaces, repr(spaces)
        has_weights = (spec.weights or self._weights).values is not None
        # A group with no weights must not play on with those of the last individual.
        if self._policy is None or key != self._policy_key or (self._policy_has_weights and not has_weights):
            close_policy(self._policy)
            self._policy = None  # in case the build fails
            self._policy = build_policy(spec.policy, batch)
            self._policy_key = key
        self._policy_has_weights = has_weights
        return self._policy

    def _close_samplers(self) -> None:
        """Their policies stay open: a copy of the user's object shares its files and connections."""
        if self._caught_up:
            self._caught_up.close()
            self._caught_up = None
        while self._samplers:
            self._samplers.popitem()[1].close()

    def finish_clips(self) -> list[Clip]:
        if not self._clips:
            return []
        self._clips.finish()
        return self._clips.take_clips()

    def render_replay(self, job: ReplayJob | StatesJob, work: int | None, part: range = ALL_STEPS) -> Video:
        """`work` is the number of the work that this actor is sampling for meanwhile, if any."""
        with watchdog.watching():
            self._make_room_for_replay(work)
            return self._replayer.render(self._spec, job, self._config.camera, part)

    def probe_states(self, spec: GroupSpec, work: int | None) -> StateUse:
        with watchdog.watching():
            self._prober.close()
            self._replayer.close()
            if self._samplers:
                self._make_room_for_replay(work)
            return try_states(spec, self._config.camera)

    def check_replay(self, job: ReplayJob, work: int | None) -> Video | None:
        with watchdog.watching():
            self._make_room_for_replay(work)
            return self._replayer.check(self._spec, job)

    def _make_room_for_replay(self, work: int | None) -> None:
        """An actor with one slot never holds two environments. The sampler builds its own again when it needs it."""
        if not (self._spec.group.holds_one_copy or self._has_one_slot):
            return
        for sampler in self._samplers.values():
            if work != self._work:
                sampler.close()
            elif sampler.output != "fragments":
                sampler.finish_episodes(self.stopping)
                sampler.close()

    def replay_observations(self, jobs: list[ReplayJob], images: dict[str, Any]) -> list[EpisodeArrays | str]:
        """Rebuilds each episode's arrays. For one whose replay diverges, gives a sentence on how it differs."""
        results: list[EpisodeArrays | str] = []
        with watchdog.watching():
            for job in jobs:
                try:
                    results.append(self._replayer.observe(self._spec, job, images, self._config.scoring.success_rule))
                except DivergedError as error:
                    results.append(error.finding)
                except Exception as error:
                    kind = InputError if isinstance(error, InputError) else RunError
                    raise kind(f"Episode {job.episode} cannot be rebuilt. {explain(error)}") from None
        return results

    def verify(self, jobs: list[ReplayJob], work: int | None = None) -> list[Difference]:
        """Gives the episodes that differ."""
        with watchdog.watching():
            self._make_room_for_replay(work)
            found = (self._replayer.verify(self._spec, job, self._config.scoring) for job in jobs)
            return [difference for difference in found if difference]

    def package_versions(self) -> dict[str, str]:
        """The versions, on this node, of the packages that affect the group's environment."""
        return common_versions() | self._replayer.package_versions(self._spec)

    def branch(self, request: BranchRequest) -> list[Try]:
        """An actor that branches does so for one group only."""
        if not self._brancher:
            self._replayer.close()
            batch = open_batch(self._spec)
            if function_parts(policy := self._policy_for(self._spec, batch)):
                with watchdog.watching():
                    try_policy(policy, batch, self._config)  # it may be another than the one that the run probed
            self._brancher = Brancher(batch, self._config, policy)
            self._samplers[0] = self._brancher.sampler
        with watchdog.watching():
            return self._brancher.play(request, self.stopping)

    def preload(self, spec: GroupSpec) -> None:
        """Imports what the group will need. An error is left for whoever plays it."""
        with contextlib.suppress(Exception):
            if isinstance(constructor := spec.env.constructor(), str):
                load_env_creator(constructor)
            spec.group.values_at(0)
            if spec.policy:
                usercode.resolve(spec.policy.code)
                if spec.policy.library:
                    importlib.import_module(spec.policy.library)

    def measure_start(self, spec: GroupSpec) -> Start:
        with watchdog.watching():
            return measure_start(spec)

    def measure_env(self, spec: GroupSpec, similar: EnvTraits | None) -> ProbeResult:
        self._replayer.close()
        if self._has_one_slot:
            self._close_samplers()
        return self._prober.measure_env(spec, similar)

    def probe_env(self, spec: GroupSpec, measured: ProbeResult, similar: EnvTraits | None) -> ProbeResult:
        with watchdog.watching():
            return self._prober.probe_env(spec, measured, similar)

    def probe_policy(self, spec: GroupSpec, holds_env: bool) -> PolicyProbeResult:
        with watchdog.watching():
            return self._prober.probe_policy(spec, lambda batch: self._policy_for(spec, batch), holds_env)

    def end_probe(self) -> None:
        self._prober.close()

    def close(self) -> None:
        self.finish_clips()  # which removes their scratch files
        self._prober.close()
        self._replayer.close()
        self._close_samplers()
        self._closing.close()
        close_policy(self._policy)
