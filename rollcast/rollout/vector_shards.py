"""The actors behind a vector environment, and the lines to them."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from rollcast.actors.vector_actor import VectorActor
from rollcast.core.errors import RollcastError, RunError
from rollcast.rollout.pool import ActorDiedError, Worker, needs_of
from rollcast.rollout.session import Session
from rollcast.rollout.tasks import LoopThread
from rollcast.runtime.backend import Channel, Handle, LostError

log = logging.getLogger("rollcast")


class VectorShard:
    """One actor, and the slots that it holds."""

    line: Channel

    def __init__(self, worker: Worker, slots: range, episodes: list[int]) -> None:
        self.worker, self.slots, self.episodes = worker, slots, episodes
        self.owes = False  # an answer


class VectorShards(list[VectorShard]):
    """`send` and `receive` block, and are for one thread at a time. The coroutines run on the session's loop."""

    def __init__(self, session: Session, thread: LoopThread) -> None:
        self._session, self._thread = session, thread
        self.steps = 0  # of the batch, so that a new actor's clips fall in with the others'
        self.in_step = False  # with the caller: all have been reset, and no answer has been lost since

    async def open(self, size: int) -> dict[str, Any]:
        """Gives the environment's metadata."""
        crew, settings = self._session.crew, self._session.settings
        backend, needs = crew.pool.backend, needs_of(settings)
        room = await backend.capacity(needs) - bool(needs.gpus or needs.resources)  # one is kept for replays
        count = min(size, max(1, room if settings.actors.workers is None else settings.actors.workers))
        if count > room and backend.elastic:
            log.warning(f"Waiting for resources: the cluster has room for {max(0, room)} of {count} workers.")

        def spawn(number: int) -> Handle:
            return backend.spawn(VectorActor, (replace(self._session.config, worker=number),), needs)

        first = -(-await crew.recorder.ask("read", "next_number") // size) * size
        for number, (start, stop) in enumerate(itertools.pairwise(n * size // count for n in range(count + 1))):
            self.append(
                VectorShard(Worker(number, spawn), range(start, stop), list(range(first + start, first + stop)))
            )
        self._session.workers = [post.worker for post in self]
        return dict((await asyncio.gather(*map(self._man, self)))[0])

    async def _man(self, post: VectorShard) -> Any:
        await post.worker.ready()
        try:
            metadata = await post.worker.ask(
                "open", self._session.crew.pool.spec(0), post.slots[0], post.episodes, self.steps
            )
        except ActorDiedError as death:
            raise RunError(f"The environments could not be built. {death}") from None
        post.line = await post.worker.handle.line()
        return metadata

    def share_out(self, values: Mapping[int, Any]) -> Iterator[dict[int, Any]]:
        """From values by slot to each actor's, by its own rows."""
        for post in self:
            yield {slot - post.slots[0]: value for slot, value in values.items() if slot in post.slots}

    def by_slot(self, slots: Iterable[int], answers: Iterable[list[Any]]) -> dict[int, Any]:
        asked = [slot for post in self for slot in slots if slot in post.slots]
        return dict(zip(asked, itertools.chain.from_iterable(answers), strict=True))

    def send(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> None:
        for post, args in zip(self, arguments, strict=True):
            if post.owes:  # Ctrl-C caught an earlier exchange
                self.in_step = False
                with contextlib.suppress(RollcastError, LostError):
                    post.line.receive()
            post.line.send(method, *args)
            post.owes = True

    def outcomes(self, replacing: bool = True) -> list[Any]:
        """Each actor's answer or error. All are taken, so that none is mistaken for a later one."""
        found: list[Any] = []
        for post in self:
            try:
                found.append(post.line.receive())
            except LostError:
                found.append(self._replace(post) if replacing else RunError("The actor died."))
            except RollcastError as error:
                found.append(error)
            post.owes = False
        return found

    def receive(self) -> list[Any]:
        answers = self.outcomes()
        for answer in answers:
            if isinstance(answer, RollcastError):
                raise answer
        return answers

    def _replace(self, post: VectorShard) -> RunError:
        self.in_step = False
        post.line.close()
        death = self._thread.block(post.worker.replace())
        self._thread.block(self._man(post))
        lost = f"Environments {post.slots[0]} to {post.slots[-1]} were lost, and have been built anew"
        return RunError(f"{lost}: call reset() to go on. {death}")

    async def close(self) -> None:
        posts, self[:] = list(self), []
        for post in posts:
            if hasattr(post, "line"):
                post.line.close()
        await asyncio.gather(*(post.worker.handle.close() for post in posts))
