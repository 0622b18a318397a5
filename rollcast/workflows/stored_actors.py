"""Actors that work on a stored run's episodes, with no recorder: for exports, `verify` and `branch`."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from rollcast import usercode
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.messages import ActorConfig
from rollcast.core.records import ReplayJob
from rollcast.options.settings import Settings
from rollcast.rollout.pool import ActorPool, Worker
from rollcast.runtime.choice import open_backend
from rollcast.runtime.supervisor import ActorDiedError
from rollcast.runtime.tasks import LoopThread
from rollcast.runtime.threads import CallerThread

Result = TypeVar("Result")


class StoredActors:
    """Makes blocking calls to a pool of actors that hold a stored run's groups."""

    def __init__(self, thread: LoopThread, pool: ActorPool) -> None:
        self._thread, self._pool = thread, pool

    @property
    def size(self) -> int:
        return self._pool.size

    def map(self, method: Callable[..., Result], calls: Sequence[tuple[Any, ...]]) -> list[Result | ActorDiedError]:
        """Each call is a group's number, and then the arguments for that method of `Actor`."""

        def make(worker: Worker, call: tuple[Any, ...]) -> Awaitable[Result]:
            self._pool.assign(worker, call[0])
            return worker.call(method, *call[1:])

        return self._thread.block(self._pool.map(make, calls))


@contextlib.contextmanager
def stored_actors(specs: Sequence[GroupSpec], settings: Settings, named: Iterable[Any] = ()) -> Iterator[StoredActors]:
    """`named` are further values that may name a file which other nodes need."""
    files = usercode.named_files(
        [*(value for each in specs for value in (each.env.name, *each.group.named_values)), *named]
    )
    with contextlib.ExitStack() as stack:
        caller_thread = CallerThread.if_free()
        thread = LoopThread(caller_thread)
        stack.callback(thread.stop)
        backend = thread.block(open_backend(settings, files, caller_thread))
        stack.callback(lambda: thread.block(backend.close()))
        stack.callback(thread.submit(backend.relay_output()).cancel)
        pool = ActorPool(backend, ActorConfig.from_settings(settings), settings.actors)
        stack.callback(lambda: thread.block(pool.close()))
        thread.block(pool.grow())
        for spec in specs:
            pool.put_spec(spec)
        yield StoredActors(thread, pool)


class JobBatches(Iterator[list[ReplayJob]]):
    """Replay jobs of one group that add up to about `steps`, which may be changed on the way."""

    def __init__(self, replay_jobs: Iterator[ReplayJob], steps: int) -> None:
        self._jobs, self._next, self.steps = replay_jobs, next(replay_jobs, None), steps

    def __next__(self) -> list[ReplayJob]:
        batch, steps = list[ReplayJob](), 0
        while self._next and not (batch and (steps >= self.steps or self._next.group != batch[0].group)):
            batch.append(self._next)
            steps, self._next = steps + len(self._next.trace.rewards), next(self._jobs, None)
        if not batch:
            raise StopIteration
        return batch
