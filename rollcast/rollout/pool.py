"""The rollout actors: how many there are, and the groups and the weights that they get."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from rollcast.actors.actor import Actor
from rollcast.actors.messages import ActorConfig
from rollcast.data.normaliser import Moments, Normaliser
from rollcast.envs.group_spec import GroupSpec
from rollcast.options.settings import WorkerConfig
from rollcast.policies.weights import Weights
from rollcast.runtime import slurm
from rollcast.runtime.backend import Backend, Needs, Ref
from rollcast.runtime.supervisor import ActorDiedError, SupervisedActor
from rollcast.runtime.tasks import Signal, task_group

Item = TypeVar("Item")
Result = TypeVar("Result")
Worker = SupervisedActor[Actor]  # its number stays the same when its actor is replaced
log = logging.getLogger("rollcast")
RESIZE_SECONDS = 2  # between checks of the cluster's size
PATIENCE_SECONDS = 10  # before saying that some workers are not up
DEATHS_PER_ITEM = 3
GIVING_UP = "The run was stopped, because its workers keep dying."
DEFAULT_SIZE = (
    "Without --workers, the run takes the room that the cluster has, which is now {room} worker(s). "
    "An autoscaler then adds one node at most. To have it add more, give the number that you want with --workers."
)


def needs_of(config: WorkerConfig) -> Needs:
    return Needs(config.cpus_per_worker, config.gpus_per_worker, config.resources, hosts_environments=True)


class ActorPool:
    """Starts the workers and runs tasks on them. It needs no recorder, so exports use it too."""

    def __init__(self, backend: Backend, config: ActorConfig, workers: WorkerConfig) -> None:
        self.backend, self._config = backend, config
        self._needs, self._wanted = needs_of(workers), workers.workers
        self.workers: list[Worker] = []
        self.size = 1  # the workers that are up, or soon will be
        self.specs: dict[int, GroupSpec] = {}  # by group
        self._spec_refs: dict[int, Ref] = {}
        self._began = time.monotonic()
        self._last_warning = ""
        self._has_said_size = False

    async def grow(self) -> None:
        """Starts the workers that were asked for, or as many as there is now room for."""
        room = await self.backend.capacity(self._needs)
        for number in range(len(self.workers), max(1, room if self._wanted is None else self._wanted)):
            args = (replace(self._config, worker=number),)
            self.workers.append(SupervisedActor(self.backend, Actor, args, self._needs, GIVING_UP, number))
        if self._wanted is None and self.backend.elastic and not (self._has_said_size or slurm.other_nodes()):
            self._has_said_size = True
            log.log(logging.INFO if room else logging.WARNING, DEFAULT_SIZE.format(room=room))
        count = len(self.workers)
        up = sum(worker.is_up for worker in self.workers)
        overdue = self.backend.elastic and time.monotonic() - self._began > PATIENCE_SECONDS
        self.size = max(1, up, 0 if overdue else min(room, count)) if self.backend.elastic else count
        warning = ""
        if count > room and self.backend.elastic:
            warning = (
                f"Waiting for resources: the cluster has room for {room} of {count} workers. Others join as it grows."
            )
        elif count > room:
            warning = f"{count} workers share a machine with room for {room}. More workers than that rarely help."
        elif up < count and overdue and not any(worker.deaths for worker in self.workers):
            warning = f"Waiting for resources that other work holds: {up} of {count} workers are up."
        if warning and warning != self._last_warning:
            self._last_warning = warning
            log.warning(warning)

    async def keep_one(self) -> bool:
        """Stops all workers but one, unless the user has chosen their number or their GPUs. Says whether it did."""
        if self._wanted is not None or self._needs.gpus:
            return False
        self._wanted = self.size = 1
        self.workers, others = self.workers[:1], self.workers[1:]
        await asyncio.gather(*(worker.close() for worker in others))
        return True

    def put_spec(self, spec: GroupSpec) -> None:
        """Adds a group, or replaces its spec. Each worker gets it with its next call for that group."""
        self.specs[spec.group.number], self._spec_refs[spec.group.number] = spec, self.backend.put(spec)

    def assign(self, worker: Worker, group: int) -> None:
        """The worker's next calls are about this group."""
        worker.configure(Actor.set_group, self._spec_refs[group])

    async def run_on_all(self, task: Callable[[Worker], Awaitable[bool]]) -> None:
        """Runs `task` on each worker again and again, until one call returns True. New workers join in."""
        finished, tasks = asyncio.Event(), list[asyncio.Task[None]]()

        async def repeat(worker: Worker) -> None:
            await worker.ready()
            while not await task(worker):
                await worker.ready()
            finished.set()

        async with task_group() as group:
            while not finished.is_set():
                tasks += [group.create_task(repeat(worker)) for worker in self.workers[len(tasks) :]]
                await asyncio.wait(tasks, timeout=RESIZE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                if self.backend.elastic and not finished.is_set():
                    await self.grow()
            for each in tasks:
                each.cancel()

    async def map(
        self, function: Callable[[Worker, Item], Awaitable[Result]], items: Sequence[Item]
    ) -> list[Result | ActorDiedError]:
        """The results in the items' order. An item that keeps killing its worker gives the ActorDiedError."""
        waiting, changed = deque(range(len(items))), Signal()
        results: dict[int, Result | ActorDiedError] = {}
        deaths: Counter[int] = Counter()

        async def do_next(worker: Worker) -> bool:
            while not waiting:
                await changed.wait()
            position = waiting.popleft()
            try:
                results[position] = await function(worker, items[position])
            except ActorDiedError as death:
                worker.deaths_in_a_row = 0  # the item takes the blame: all of it if there is a traceback
                if death.crash_log is not None:
                    deaths[position] += DEATHS_PER_ITEM if death.has_traceback else 1
                if deaths[position] >= DEATHS_PER_ITEM:
                    results[position] = death
                else:
                    waiting.append(position)
                    changed.notify()
            return len(results) == len(items)

        if items:
            await self.run_on_all(do_next)
        return [results[position] for position in range(len(items))]

    async def close(self) -> None:
        workers, self.workers = self.workers, []
        await asyncio.gather(*(worker.close() for worker in workers))


class WeightStore:
    """Holds the latest weights. Two threads use `latest`, so it is replaced whole and never changed in place."""

    def __init__(self, version: int) -> None:
        self.latest = Weights(version)  # its values are a reference to them
        self.normaliser: Normaliser | None = None  # it goes on gathering; that of `latest` stays as published
        self._has_published = False
        self.first_played: Weights | None = None  # the latest, when the first episode was recorded

    @property
    def have_changed(self) -> bool:
        """Whether there have been new weights since the first episode, as in training."""
        return self.first_played is not None and self.latest is not self.first_played

    def publish(self, values: Ref, version: int) -> None:
        self.latest = Weights(version, values, self.normaliser)
        self._has_published = True

    def deliver(self, worker: Worker) -> None:
        if self._has_published:
            latest = self.latest
            worker.configure(Actor.set_weights, latest.version, latest.values, latest.normaliser)

    def add_statistics(self, moments: Mapping[str, Moments]) -> None:
        if self.normaliser and moments:
            self.normaliser = self.normaliser.merged(moments)

    def normaliser_for_consumer(self) -> Normaliser | None:
        """It scales observations as the actors now do, and rewards by all that is known."""
        published = self.latest.normaliser
        return published.with_returns_of(self.normaliser) if published and self.normaliser else None
