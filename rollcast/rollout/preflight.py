"""Has the actors look at new groups before any episode is played."""

import contextlib
import logging
from collections import defaultdict
from dataclasses import replace

from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.messages import PolicyProbeResult, ProbeResult
from rollcast.core.errors import InputError
from rollcast.core.jobs import PROBED_FIELDS
from rollcast.core.layout import Spaces
from rollcast.core.settings import Settings
from rollcast.rollout.pool import ActorDiedError, ActorPool, Worker
from rollcast.rollout.stats import RunStats

log = logging.getLogger("rollcast")
WAYS = {"reuse": "replay", "fresh": "replay in new environments", "live": "live capture"}
SHARED_STREAM = (
    "The environment seeds a global generator, and both it and the policy draw on that at each step. Episodes are "
    "those of a plain loop, but cannot be replayed without the policy, so videos are captured live."
)
SLOW_START_SECONDS = 10  # for a worker to build all its slots


class Preflight:
    """Each way of building an environment is looked at once, and only the first of each kind thoroughly."""

    def __init__(self, pool: ActorPool, settings: Settings, stats: RunStats) -> None:
        self._pool, self._settings, self._stats = pool, settings, stats
        self._by_construction: dict[str, ProbeResult] = {}
        self._by_kind: dict[str, ProbeResult] = {}
        self._by_policy: dict[tuple[str, str], PolicyProbeResult] = {}  # by construction and policy
        self._wanted_checks = 0
        self._said: set[str] = set()

    def spaces(self, construction: str) -> Spaces:
        return self._by_construction[construction].spaces

    async def examine(self, specs: list[GroupSpec]) -> list[GroupSpec]:
        """The assignments with their groups' findings. Raises InputError for what cannot work."""
        new: dict[str, dict[str, GroupSpec]] = defaultdict(dict)  # by construction, then by policy
        for each in specs:
            if (each.group.construction, each.group.policy_label) not in self._by_policy:
                new[each.group.construction].setdefault(each.group.policy_label, each)
        firsts, others, kinds = list[list[GroupSpec]](), list[list[GroupSpec]](), set(self._by_kind)
        for same_env in (list(by_policy.values()) for by_policy in new.values()):
            (others if same_env[0].group.kind in kinds else firsts).append(same_env)
            kinds.add(same_env[0].group.kind)
        self._stats.checked, self._wanted_checks = 0, len(new)
        for batch in (firsts, others):
            for same_env, result in zip(batch, await self._pool.map(self._inspect, batch), strict=True):
                if isinstance(result, ActorDiedError):
                    raise InputError(f"{same_env[0].env.name} could not be built. {result}")
        self._stats.wanted_checks = 0
        return list(map(self._informed, specs))

    async def _inspect(self, worker: Worker, same_env: list[GroupSpec]) -> None:
        """A crash after the first build is left for the run, which pins it on an episode."""
        group, put = same_env[0].group, self._pool.backend.put
        self._stats.wanted_checks = self._wanted_checks  # only now, so that an actor's start is not shown as a build
        if group.construction not in self._by_construction:
            like, without_weights = self._by_kind.get(group.kind), put(replace(same_env[0], weights=None))
            found: ProbeResult = await worker.ask("measure", without_weights, like)
            self._warn_of_slow_builds(found)
            with contextlib.suppress(ActorDiedError):
                found = await worker.ask("probe", without_weights, found, like)
            self._by_construction[group.construction] = found
            self._by_kind.setdefault(group.kind, found)
            self._tell(found, is_first=not like)
        for each in same_env:
            key = group.construction, each.group.policy_label
            self._by_policy[key] = PolicyProbeResult()
            with contextlib.suppress(ActorDiedError):
                if each.policy:
                    await worker.ready()
                    self._by_policy[key] = await worker.ask("try_policy", put(self._informed(each)))
            for warning in self._by_policy[key].warnings:
                self._say(logging.WARNING, warning)
        with contextlib.suppress(ActorDiedError):
            await worker.ready()
            await worker.ask("end_inspection")
        self._stats.checked += 1

    def _informed(self, spec: GroupSpec) -> GroupSpec:
        group = spec.group
        found = self._by_construction[group.construction]
        group = replace(group, **{name: getattr(found.group, name) for name in PROBED_FIELDS})
        policy = self._by_policy[group.construction, group.policy_label]
        group = replace(group, policy_generators=policy.global_generators, policy_warnings=policy.warnings)
        draws_on_the_same = not set(group.global_generators).isdisjoint(policy.global_generators)
        if group.seeds_global_generators and policy.repeats and draws_on_the_same:
            both = (*group.global_generators, *policy.global_generators)
            group = replace(group, policy_shares_stream=True, global_generators=both)
            if found.steps_draw_globally:  # a replay would lack the policy's draws between them
                group = replace(group, capture="live")
                self._say(logging.INFO, SHARED_STREAM)
        if policy.one_slot:
            if group.native:
                raise InputError(f"{policy.warnings[-1]} A vector environment cannot do that. Give a single one.")
            group = replace(group, width=1, one_slot=True)
        return replace(spec, group=group, spaces=found.spaces)

    def _warn_of_slow_builds(self, found: ProbeResult) -> None:
        seconds, width = found.build_seconds, found.group.width
        if width > 1 and not found.group.native and seconds * width > SLOW_START_SECONDS:
            self._say(
                logging.INFO,
                f"Building {found.group.env} is slow, and each worker builds up to {width} copies. "
                "Fewer slots would start sooner: try --envs-per-worker 1.",
            )

    def _tell(self, findings: ProbeResult, is_first: bool) -> None:
        group = findings.group
        if (slot := self._settings.videos.slot) is not None and slot >= group.width:
            raise InputError(f"--slot {slot} is beyond the batch of {group.width}. Slots count from 0.")
        for warning in findings.warnings:
            self._say(logging.WARNING, warning)
        if is_first and group.calls_seed:
            self._say(logging.INFO, f"{group.env} ignores reset(seed=), so its seed() is called before each episode.")
        wants_videos = self._settings.videos.wants_episode_videos
        if is_first and (group.fresh or (wants_videos and not group.render_problem)):
            lead = f"Videos by {WAYS[group.capture]}" if wants_videos else f"In {group.env}"
            self._say(logging.INFO, f"{lead}: {findings.reason}.")

    def _say(self, level: int, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            log.log(level, note)
