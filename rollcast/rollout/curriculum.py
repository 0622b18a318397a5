"""The cases that a rollout's streams are drawn from, which may change while they run."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence
from dataclasses import fields, replace
from typing import cast

import numpy as np

from rollcast.actors.actor import Actor
from rollcast.actors.mixing import Shares
from rollcast.data.groups import Case, EnvTraits, Group
from rollcast.data.layout import Layout
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError, first_few, suggest
from rollcast.plan.cases import read_cases
from rollcast.plan.spec import RunSpec
from rollcast.recording.run_folder import numbered
from rollcast.rollout.pool import ActorPool, Worker
from rollcast.rollout.probing import ProbeScheduler
from rollcast.rollout.registry import PLAIN_GROUP, GroupRegistry
from rollcast.runtime.backend import Ref

# The traits that are the policy's or the batch's, and so the same in all of a stream's cases.
SHARED_TRAITS = [
    each.name for each in fields(EnvTraits) if each.name.startswith(("policy_", "width", "built_", "server_"))
]


def why_no_mixing(first: GroupSpec, others: Sequence[GroupSpec]) -> str:
    """Empty if one batch can play all of these side by side."""
    for spec in (first, *others):
        if not spec.group.traits.switches_cases:
            return f"{spec.group.env} steps a whole batch itself, so its slots cannot each play a case of their own"
        if _shapes(spec) != _shapes(first):
            return (
                f"the case {spec.group.case!r} has other spaces than the first: {spec.spaces}, and not {first.spaces}"
            )
        if spec.group.traits.one_slot and first.group.traits.width > 1:
            return f"only one copy of {spec.group.env} can exist at a time, which needs envs_per_worker=1"
    return ""


def _check_can_mix(first: GroupSpec, others: Sequence[GroupSpec]) -> None:
    if problem := why_no_mixing(first, others):
        raise InputError(f"These cases cannot be mixed in one stream: {problem}. Give each a Rollout of its own.")


def _shapes(spec: GroupSpec) -> object:
    """An observation's bounds may differ, since a batch holds it all the same."""
    assert spec.spaces
    layout = Layout(spec.spaces[0])
    return layout.dtype, layout.shape, spec.spaces[1], spec.group.traits.observed_shapes


def case_names(given: object) -> list[str]:
    """Empty unless `given` names cases, as opposed to describing them."""
    is_listed = isinstance(given, list | tuple | np.ndarray | KeysView) and all(isinstance(each, str) for each in given)
    return list(map(str, cast("Iterable[str]", given))) if is_listed else []


def read_shares(weights: object, names: Sequence[str]) -> list[float]:
    """The running sums of the weights, as shares."""
    if isinstance(weights, Mapping):
        if weights.keys() != set(names):
            raise InputError(f"The weights must name exactly these cases: {first_few(names, 12)}.")
        weights = [weights[name] for name in names]
    try:
        values = np.ones(len(names)) if weights is None else np.array(weights, float)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.shape != (len(names),) or not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
        raise InputError(f"Give a weight for each of the {len(names)} case(s): numbers from 0 up, not all 0.")
    sums = np.cumsum(values / values.max())
    bounds: list[float] = (sums / sums[-1]).tolist()
    return bounds


class Curriculum:
    """All episodes have the plain group's numbers, and play in its batches. Each is recorded in its own case's group.

    A case that comes again with other values is a new group, so that every recorded episode still replays.
    """

    def __init__(
        self,
        spec: RunSpec,
        seed: int,
        pool: ActorPool,
        registry: GroupRegistry,
        new_probes: Callable[[], tuple[ActorPool, ProbeScheduler]],
        stored: Mapping[int, Group],
    ) -> None:
        """`new_probes` run on an actor of their own, so that no stream waits for one or is disturbed by it."""
        self._spec, self._seed, self._pool, self._registry, self._new_probes = spec, seed, pool, registry, new_probes
        self._names = {group.definition: group.name for group in stored.values() if group.definition}
        self._by_definition: dict[str, int] = {}  # the groups that this process has probed
        self._latest = {case.name: case for case in spec.cases}
        self._untried_names: dict[str, Iterator[str]] = {}
        self._probes: tuple[ActorPool, ProbeScheduler] | None = None
        self._numbers: list[int] = []
        self._sent: tuple[Ref, Shares] | None = None
        self._turn = asyncio.Lock()

    @property
    def is_set(self) -> bool:
        return self._sent is not None

    def deliver(self, worker: Worker) -> None:
        if self._sent:
            worker.configure(Actor.set_cases, self._sent[0])
            worker.configure(Actor.set_shares, self._sent[1])

    def group_at(self, index: int) -> int:
        return self._numbers[self._sent[1].draw(index)] if self._sent else PLAIN_GROUP

    async def begin_with(self, specs: list[GroupSpec]) -> None:
        """The rollout's own cases, which have been probed."""
        numbers = await self._add(specs)
        await self._publish(numbers, read_shares(None, [spec.group.case for spec in specs]))

    def read(self, given: object) -> list[Case]:
        """A name stands for the latest case that has had it."""
        names = case_names(given)
        for name in names:
            if name not in self._latest:
                raise InputError(f"There is no case {name!r} yet. Give it as a dict.{suggest(name, self._latest)}")
        return [self._latest[name] for name in names] or read_cases(given)

    async def set(self, given: object, weights: object) -> None:
        async with self._turn:
            cases = self.read(given)
            bounds = read_shares(weights, [case.name for case in cases])
            definitions = [case.digest() for case in cases]
            if new := [case for case, each in zip(cases, definitions, strict=True) if each not in self._by_definition]:
                await self._add(await self._probed(new))
            numbers = [self._by_definition[each] for each in definitions]
            self._latest |= {case.name: case for case in cases}
            return await self._publish(numbers, bounds)

    async def _probed(self, cases: list[Case]) -> list[GroupSpec]:
        first = self._pool.specs[PLAIN_GROUP]
        _check_can_mix(first, [])
        specs = self._spec.stream_specs({self._name_for(case): case for case in cases})
        pool, probes = self._probes = self._probes or self._new_probes()
        if not (pool.workers or all(map(probes.knows, specs))):
            await pool.grow()
        probed = await probes.probe([replace(spec, policy=None) for spec in specs])
        _check_can_mix(first, probed)
        shared = {name: getattr(first.group.traits, name) for name in SHARED_TRAITS}
        return [replace(spec.with_traits(**shared), policy=first.policy) for spec in probed]

    def _name_for(self, case: Case) -> str:
        if known := self._names.get(case.digest()):
            return known
        names = self._untried_names.setdefault(case.name, numbered(case.name, "{} ({})"))
        return next(name for name in names if not self._registry.has_group(name))

    async def _add(self, specs: list[GroupSpec]) -> list[int]:
        numbers = await self._registry.add(specs)
        for spec, number in zip(specs, numbers, strict=True):
            self._by_definition[spec.group.definition] = number
        return numbers

    async def _publish(self, numbers: list[int], bounds: list[float]) -> None:
        if self._sent and numbers == self._numbers:
            self._sent = self._sent[0], Shares(bounds, self._seed)
            return
        specs = [self._pool.specs[number] for number in numbers]
        first = self._pool.specs[PLAIN_GROUP].group
        # The batch keeps frames or states in one way for all of its slots.
        methods = {spec.group.capture for spec in specs if spec.group.captures_as_it_plays}
        wanted = replace(first, is_mixed=True, capture=first.capture if methods <= {first.capture} else "live")
        if (wanted.is_mixed, wanted.capture) != (first.is_mixed, first.capture):
            await self._registry.replace_group(wanted)
        sent = self._pool.backend.put([replace(spec, policy=None) for spec in specs])
        self._numbers, self._sent = numbers, (sent, Shares(bounds, self._seed))

    async def close(self) -> None:
        if self._probes:
            await self._probes[0].close()
