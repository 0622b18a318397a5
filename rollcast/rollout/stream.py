"""What `episodes`, `fragments` and `generation` return."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar

from rollcast.core.errors import InputError, RunError
from rollcast.learner.feed_item import FeedItem
from rollcast.learner.learner_actor import LearnerActor
from rollcast.rollout.feed import EpisodeFeed
from rollcast.rollout.session import Session
from rollcast.rollout.tasks import LoopThread, cancel
from rollcast.runtime.backend import Handle, LostError, Needs
from rollcast.usercode import Portable

T = TypeVar("T")
log = logging.getLogger("rollcast")
LEARNER_DEATHS = 3  # in a row


class Stream(Generic[T]):
    """For one `async for` or plain `for`. It owns the task that plays its items, and leaving the loop ends that."""

    def __init__(
        self,
        session: Session,
        thread: Callable[[], LoopThread],
        play: Callable[[EpisodeFeed], Coroutine[Any, Any, None]],
    ) -> None:
        self._session, self._thread, self._play = session, thread, play
        self._task: asyncio.Task[None] | None = None
        self.generation: int | None = None  # its number, once a generation has begun

    async def __aiter__(self) -> AsyncIterator[T]:
        try:
            while feed_item := await self._thread().wait(self._next()):
                for item in feed_item.open():
                    yield item
        finally:
            self._leave()

    def __iter__(self) -> Iterator[T]:
        try:
            while feed_item := self._thread().block(self._next()):
                yield from feed_item.open()
        finally:
            self._leave()

    def _leave(self) -> None:
        if self._task and not self._task.done() and not self._task.get_loop().is_closed():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def _next(self, by_reference: bool = False) -> FeedItem | None:
        session = self._session
        if self._task is None:
            await session.stop()  # an earlier loop that was left with `break`
            self._feed = EpisodeFeed(max(2, session.crew.pool.size), session.settings, session.stats, by_reference)
            self._task = asyncio.create_task(self._play(self._feed))
            self._task.add_done_callback(lambda _: self._feed.end())
        feed_item = await self._feed.take()
        if feed_item is None:
            if self._task.cancelled():
                raise InputError(
                    "This loop was ended by another one, or used before: a Rollout plays one stream at a time. "
                    "To evaluate in the middle of a loop, use a second Rollout."
                )
            self._task.result()
        return feed_item

    async def feed_actor(self, recipe: Portable, needs: Needs) -> tuple[Any, Any]:
        """Parcels go to a learner actor, and its weights back, by reference. Gives its result and last weights."""
        if self._task:
            raise InputError("This stream has been started already. Give the learner a new one.")
        publisher, learner, latest, deaths = self._session.crew.publisher, None, None, 0
        try:
            while feed_item := await self._next(by_reference=True):
                try:
                    learner = learner or await self._start_learner(recipe, needs)
                    changed, weights = learner.call(
                        "learn", replace(feed_item, contents=()), *feed_item.contents, returns=2
                    )
                    if await learner.get(changed):
                        publisher.publish(latest := weights, publisher.edition.version + 1)
                    deaths = 0
                except LostError:
                    if (deaths := deaths + 1) == LEARNER_DEATHS:
                        raise RunError(
                            "The learner keeps dying. Check its memory, or run it in this process."
                        ) from None
                    log.warning("The learner died. A new one starts from the current weights.")
                    self._session.stats.dropped += len(feed_item)
                    await learner.close() if learner else None
                    learner = None
            learner = learner or await self._start_learner(recipe, needs)
            return await learner.ask("result"), latest and await learner.get(latest)
        finally:
            await cancel([self._task] if self._task else [])
            await learner.close() if learner else None

    async def _start_learner(self, recipe: Portable, needs: Needs) -> Handle:
        crew = self._session.crew
        learner = crew.pool.backend.spawn(LearnerActor, (recipe,), needs)
        try:
            await learner.ready()
            await learner.ask("restore", crew.publisher.edition.values)
        except BaseException:
            await learner.close()
            raise
        return learner
