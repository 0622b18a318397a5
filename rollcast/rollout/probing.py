"""Has the actors probe new groups, and tells the user what they found."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rollcast.actors.actor import Actor
from rollcast.actors.camera import may_draw_from_states, plan_capture, replay_lacks_policy_draws
from rollcast.actors.probes.findings import PolicyProbeResult, ProbeResult, with_findings
from rollcast.analysis.counting import IGNORED_KEY, ORDER_REASONS, vector_reward_warning
from rollcast.data.groups import EnvTraits, StateUse
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError
from rollcast.options.settings import VideoSelection
from rollcast.policies.source import is_server_address
from rollcast.rollout.pool import ActorPool, Worker
from rollcast.rollout.progress import RunStats
from rollcast.runtime.supervisor import ActorDiedError

log = logging.getLogger("rollcast")
METHODS = {"reuse": "replay", "fresh": "replay in new environments", "states": "saved states", "live": "live capture"}
SHARED_STREAM = (
    "The environment seeds a global generator, and both it and the policy draw on that at each step. Episodes are "
    "those of a plain loop, but cannot be replayed without the policy, so videos are captured as they play."
)
IN_ORDER = "In {env}, {reason}. So one copy plays the episodes in order, as a plain loop does, except in training."
ON_A_GPU = "The simulator runs on a GPU, so one worker plays. For a worker on each GPU, give --gpus-per-worker 1."
SLOW_START_SECONDS = 10  # for a worker to build all its slots
FEW_SLOTS, SLOW_BUILD_SECONDS, SLOW_STEP_SECONDS = 2, 0.25, 0.0003


def _gains_by_few_slots(found: ProbeResult, policy: PolicyProbeResult) -> bool:
    """Whether more slots would only cost builds. It goes by timings, so it holds only where no episode changes."""
    repeats = found.seeded and not (found.traits.caveat or found.traits.copies_differ) and policy.repeats
    is_slow = found.build_seconds > SLOW_BUILD_SECONDS and policy.step_seconds > SLOW_STEP_SECONDS
    return repeats and is_slow and policy.is_row_wise and not found.traits.is_jax_env


class ProbeScheduler:
    """Runs the probes on the workers. Each environment is probed once, and only the first of a family in full."""

    def __init__(self, pool: ActorPool, videos: VideoSelection, stats: RunStats, may_narrow: bool = False) -> None:
        """`may_narrow` says that nothing but a policy could depend on the number of slots."""
        self._pool, self._videos, self._stats, self._may_narrow = pool, videos, stats, may_narrow
        self._by_env: dict[str, ProbeResult] = {}
        self._by_family: dict[str, EnvTraits] = {}
        self._by_policy: dict[tuple[str, str], PolicyProbeResult] = {}  # by environment and policy
        self._draws_from_states: dict[str, StateUse] = {}  # by scene
        self._scenes: dict[str, dict[object, GroupSpec]] = defaultdict(dict)  # by environment: those to try that on
        self._server_metadata: dict[str, dict[str, Any]] = {}  # by policy, as first seen
        self.versions: dict[str, str] = {}  # of the packages that supply the environments
        self._envs_to_probe, self._preloading = 0, list[asyncio.Task[None]]()
        self._logged: set[str] = set()

    def on(self, pool: ActorPool) -> "ProbeScheduler":
        """One that knows what this one does, and probes environments on other actors."""
        other = ProbeScheduler(pool, self._videos, RunStats())
        for name in ("_by_env", "_by_family", "_by_policy", "_draws_from_states", "_logged"):
            setattr(other, name, getattr(self, name).copy())
        return other

    def knows(self, spec: GroupSpec) -> bool:
        return (spec.env_key, spec.group.policy_label) in self._by_policy

    async def probe(self, specs: list[GroupSpec]) -> list[GroupSpec]:
        """The specs with their traits, spaces and method of capture. Raises InputError for what cannot work."""
        new: dict[str, dict[str, GroupSpec]] = defaultdict(dict)  # by environment, then by policy
        for spec in specs:
            if not self.knows(spec):
                new[spec.env_key].setdefault(spec.group.policy_label, spec)
                self._scenes[spec.env_key].setdefault((spec.scene_key, spec.group.policy_label), spec)
        firsts = list[list[GroupSpec]]()
        others = list[list[GroupSpec]]()
        families = set(self._by_family)
        for same_env in (list(by_policy.values()) for by_policy in new.values()):
            (others if same_env[0].env_family in families else firsts).append(same_env)
            families.add(same_env[0].env_family)
        self._stats.checked, self._envs_to_probe = 0, len(new)
        try:
            for stage in (firsts, others):
                results = await self._pool.map(self._probe_naming_the_case, stage)
                for same_env, result in zip(stage, results, strict=True):
                    if isinstance(result, ActorDiedError):
                        raise InputError(f"{same_env[0].env.name} could not be built. {result}")
                await self._limit_workers_on_gpu()
        finally:
            self._scenes.clear()
            for task in self._preloading:
                task.cancel()
        self._stats.wanted_checks = 0
        return list(map(self._with_findings, specs))

    async def _limit_workers_on_gpu(self) -> None:
        """So far only the probe has built the simulator. Every other worker would build one on the same GPU."""
        is_on_gpu = any(traits.tensor_device.startswith("cuda") for traits in self._by_family.values())
        if is_on_gpu and await self._pool.keep_one():
            self._log_once(logging.INFO, ON_A_GPU)

    async def _probe_naming_the_case(self, worker: Worker, same_env: list[GroupSpec]) -> None:
        try:
            await self._probe_one_env(worker, same_env)
        except InputError as error:
            case = same_env[0].group.case
            raise InputError(f"In the case {case!r}: {error}" if case else str(error)) from None

    async def _probe_one_env(self, worker: Worker, same_env: list[GroupSpec]) -> None:
        """A crash after the first build is left for the run, which can tell which episode is to blame."""
        first, put = same_env[0], self._pool.backend.put
        self._stats.wanted_checks = self._envs_to_probe  # only now, so that an actor's start is not shown as a build
        is_first_of_family = first.env_family not in self._by_family
        if first.env_key not in self._by_env:
            similar = self._by_family.get(first.env_family)
            without_weights = put(replace(first, weights=None))
            self._preload_on_others(worker, without_weights)
            found = await worker.call(Actor.measure_env, without_weights, similar)
            self.versions |= found.versions
            try:
                found = await worker.call(Actor.probe_env, without_weights, found, similar)
            except ActorDiedError:
                if first.group.observe:  # no policy can be built without the images' shapes
                    raise
            self._by_env[first.env_key] = found
            self._by_family.setdefault(first.env_family, found.traits)
            self._log_findings(first, found, is_first_of_family=not similar)
        for spec in same_env:
            key = spec.env_key, spec.group.policy_label
            self._by_policy[key] = PolicyProbeResult()
            with contextlib.suppress(ActorDiedError):
                if spec.policy:
                    self._by_policy[key] = await worker.call(
                        Actor.probe_policy, put(self._with_findings(spec)), spec.policy.holds(spec.env.load())
                    )
            if note := self._by_policy[key].note:
                self._log_once(logging.INFO, note)
            for warning in self._by_policy[key].warnings:
                self._log_once(logging.WARNING, warning)
        self._log_slow_builds(self._with_findings(first), self._by_env[first.env_key])
        with contextlib.suppress(ActorDiedError):
            await self._probe_states(worker, self._scenes[first.env_key].values())
            await worker.call(Actor.end_probe)
        if is_first_of_family:
            self._log_method(first, self._by_env[first.env_key])
        self._stats.checked += 1

    def _preload_on_others(self, prober: Worker, spec: Any) -> None:
        """They would otherwise begin their slow imports only when the probe is over."""

        async def preload(worker: Worker) -> None:
            with contextlib.suppress(Exception):  # it shows again when the worker plays
                await worker.call(Actor.preload, spec)

        if not self._preloading:
            self._preloading = [asyncio.create_task(preload(each)) for each in self._pool.workers if each is not prober]

    async def _probe_states(self, worker: Worker, specs: Iterable[GroupSpec]) -> None:
        for spec in map(self._with_findings, specs):
            is_live = spec.group.capture == "live" and may_draw_from_states(spec.group, self._videos)
            if is_live and spec.scene_key not in self._draws_from_states:
                self._draws_from_states[spec.scene_key] = ""  # if the trial kills its worker
                trial = self._pool.backend.put(replace(spec, weights=None))
                self._draws_from_states[spec.scene_key] = await worker.call(Actor.probe_states, trial, None)

    def _with_findings(self, spec: GroupSpec) -> GroupSpec:
        found = self._by_env[spec.env_key]
        policy = self._by_policy[spec.env_key, spec.group.policy_label]
        group = with_findings(spec.group, found, policy)
        traits = replace(group.traits, draws_from_states=self._draws_from_states.get(spec.scene_key, ""))
        if policy.server_metadata is not None:  # all groups expect the same, so a change between two probes shows too
            first_seen = self._server_metadata.setdefault(spec.group.policy_label, policy.server_metadata)
            traits = replace(traits, server_metadata=first_seen)
            self._stats.is_served = bool(spec.policy and is_server_address(spec.policy.name))
        if replay_lacks_policy_draws(traits):
            self._log_once(logging.INFO, SHARED_STREAM)
        if self._may_narrow and _gains_by_few_slots(found, policy):
            traits = replace(traits, width=min(traits.width, FEW_SLOTS))
        group = replace(group, traits=traits)
        if traits.order not in ("", "asked"):
            self._log_once(logging.INFO, IN_ORDER.format(env=group.env, reason=ORDER_REASONS[traits.order]))
        return replace(
            spec, group=replace(group, capture=plan_capture(group, self._videos).method), spaces=found.spaces
        )

    def _log_slow_builds(self, spec: GroupSpec, found: ProbeResult) -> None:
        width = spec.group.width
        if width > 1 and not found.traits.is_vector_env and found.build_seconds * width > SLOW_START_SECONDS:
            self._log_once(
                logging.INFO,
                f"Building {spec.group.env} is slow, and each worker builds up to {width} copies. "
                "Fewer slots would start sooner: try --envs-per-worker 1.",
            )

    def _log_findings(self, spec: GroupSpec, found: ProbeResult, is_first_of_family: bool) -> None:
        traits, env = found.traits, spec.group.env
        for warning in (*traits.env_warnings, *found.notes):
            self._log_once(logging.WARNING, warning)
        for key in traits.ignored_keys:
            self._log_once(logging.WARNING, IGNORED_KEY.format(key=key, env=env))
        if traits.reward_size > 1:
            self._log_once(logging.WARNING, vector_reward_warning(env, traits.reward_size))
        if is_first_of_family and traits.calls_seed:
            self._log_once(logging.INFO, f"{env} ignores reset(seed=), so its seed() is called before each episode.")

    def _log_method(self, spec: GroupSpec, found: ProbeResult) -> None:
        env, videos = spec.group.env, self._videos
        traits = replace(found.traits, draws_from_states=self._draws_from_states.get(spec.scene_key, ""))
        if traits.fresh or (videos.wants_episode_videos and not traits.render_problem):
            method = plan_capture(spec.with_group(traits=traits).group, videos).method
            lead = f"Videos by {METHODS[method]}" if videos.wants_episode_videos else f"In {env}"
            if videos.capture == "auto" or videos.wants_episode_videos:
                self._log_once(logging.INFO, f"{lead}: {found.reason if videos.capture == 'auto' else 'as asked'}.")

    def _log_once(self, level: int, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.log(level, message)
