"""The rollout actors: started, kept busy, replaced when they die, and ended. It needs no recorder."""

import asyncio
import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from rollcast.actors.actor import Actor
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.messages import ActorConfig
from rollcast.core.errors import RunError
from rollcast.core.settings import Settings
from rollcast.rollout.tasks import Signal, cancel
from rollcast.runtime.backend import Backend, Handle, LostError, Needs, Ref

Item = TypeVar("Item")
Result = TypeVar("Result")
log = logging.getLogger("rollcast")

LOOK_SECONDS = 2  # between looks at the cluster's size
PATIENCE_SECONDS = 10  # before saying that no worker is up
FAILED_STARTS = 6
DEATHS_PER_ITEM = 3


class ActorDiedError(Exception):
    """A worker died, and has been replaced."""

    def __init__(self, crash_log: str | None) -> None:
        self.crash_log = crash_log  # None if its node went, which no episode is to blame for

    def __str__(self) -> str:
        if not self.crash_log:
            return "The worker's process died without a traceback: it was killed, ran out of memory, or exited."
        if self.crash_log.startswith("Timeout"):
            return f"The worker hung. If a step can really take so long, raise --hang-timeout.\n{self.crash_log}"
        return f"The worker crashed.\n{self.crash_log}"


class Worker:
    """A numbered seat in the pool. The actor in it may be replaced."""

    def __init__(self, number: int, spawn: Callable[[int], Handle]) -> None:
        self.number, self._spawn = number, spawn
        self.deaths = 0
        self._seat()

    def _seat(self) -> None:
        self.handle = self._spawn(self.number)
        self.is_up = False
        self._told: dict[object, object] = {}

    def tell(self, topic: object, version: object, method: str, *args: Any) -> None:
        """Make a call unless this actor has had that version. A replacement hears it again."""
        if self._told.get(topic) != version:
            self.handle.call(method, *args)
            self._told[topic] = version

    async def ready(self) -> None:
        for _ in range(FAILED_STARTS):
            try:
                if not self.is_up:
                    await self.handle.ready()
                    self.is_up = True
                return
            except LostError as error:
                cause = error
                await self.replace()
        raise RunError(f"Worker {self.number} died {FAILED_STARTS} times while starting: {cause}")

    async def replace(self) -> ActorDiedError:
        dead = self.handle
        self.deaths += 1
        self._seat()
        return ActorDiedError(await dead.crash_log())

    async def ask(self, method: str, *args: Any) -> Any:
        try:
            return await self.handle.ask(method, *args)
        except LostError:
            raise await self.replace() from None


def needs_of(settings: Settings) -> Needs:
    return Needs(
        settings.actors.cpus_per_worker,
        settings.actors.gpus_per_worker,
        settings.actors.resources,
        hosts_environments=True,
    )


class ActorPool:
    def __init__(self, backend: Backend, config: ActorConfig) -> None:
        self.backend, self._config, self._settings = backend, config, config.settings
        self._needs = needs_of(config.settings)
        self.workers: list[Worker] = []
        self.size = 1  # workers that are up, or soon will be
        self._specs: dict[int, Ref] = {}
        self._serials: dict[int, int] = {}  # a group's changes whenever its assignment does
        self._counter = itertools.count()
        self._began, self._said = time.monotonic(), ""

    def _spawn(self, number: int) -> Handle:
        return self.backend.spawn(Actor, (replace(self._config, worker=number),), self._needs)

    async def grow(self) -> None:
        """Start the workers that were asked for, or as many as there is now room for."""
        room, asked = await self.backend.capacity(self._needs), self._settings.actors.workers
        for number in range(len(self.workers), max(1, room if asked is None else asked)):
            self.workers.append(Worker(number, self._spawn))
        count, up = len(self.workers), sum(worker.is_up for worker in self.workers)
        overdue = self.backend.elastic and time.monotonic() - self._began > PATIENCE_SECONDS
        self.size = max(1, up, 0 if overdue else min(room, count))
        news = ""
        if count > room and self.backend.elastic:
            news = (
                f"Waiting for resources: the cluster has room for {room} of {count} workers. Others join as it grows."
            )
        elif count > room:
            news = f"{count} workers share a machine with room for {room}. More workers than that rarely help."
        elif up < count and overdue and not any(worker.deaths for worker in self.workers):
            news = f"Waiting for resources that other work holds: {up} of {count} workers are up."
        if news and news != self._said:
            self._said = news
            log.warning(news)

    def assign(self, spec: GroupSpec) -> None:
        self._specs[spec.group.number] = self.backend.put(spec)
        self._serials[spec.group.number] = next(self._counter)

    def spec(self, group: int) -> Ref:
        return self._specs[group]

    def knows(self, group: int) -> bool:
        return group in self._specs

    def brief(self, worker: Worker, group: int) -> None:
        worker.tell("group", self._serials[group], "assign", self._specs[group])

    async def run_on_all(self, work: Callable[[Worker], Awaitable[bool]]) -> None:
        """Run `work` on each worker whenever it is up, until one call returns True. New workers join in."""

        async def keep_busy(worker: Worker) -> None:
            await worker.ready()
            while not await work(worker):
                await worker.ready()

        tasks: list[asyncio.Task[None]] = []
        try:
            while True:
                tasks += [asyncio.create_task(keep_busy(worker)) for worker in self.workers[len(tasks) :]]
                done, _ = await asyncio.wait(tasks, timeout=LOOK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
                if done:
                    return
                if self.backend.elastic:
                    await self.grow()
        finally:
            await cancel(tasks)

    async def map(
        self, function: Callable[[Worker, Item], Awaitable[Result]], items: Sequence[Item]
    ) -> list[Result | ActorDiedError]:
        """Results in the items' order. An item that keeps killing its worker gives the DiedError."""
        waiting, changed = deque(range(len(items))), Signal()
        results: dict[int, Result | ActorDiedError] = {}
        deaths: Counter[int] = Counter()

        async def work(worker: Worker) -> bool:
            while not waiting:
                await changed.wait()
            position = waiting.popleft()
            try:
                results[position] = await function(worker, items[position])
            except ActorDiedError as death:
                deaths[position] += DEATHS_PER_ITEM if death.crash_log else death.crash_log is not None
                if deaths[position] >= DEATHS_PER_ITEM:
                    results[position] = death
                else:
                    waiting.append(position)
                    changed.notify()
            return len(results) == len(items)

        if items:
            await self.run_on_all(work)
        return [results[position] for position in range(len(items))]

    async def close(self) -> None:
        workers, self.workers = self.workers, []
        await asyncio.gather(*(worker.handle.close() for worker in workers))
