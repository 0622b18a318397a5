"""What `episodes`, `fragments` and `generation` return."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Generic, TypeVar

from rollcast.core.errors import InputError
from rollcast.learner.feed import EpisodeFeed
from rollcast.learner.feed_item import FeedItem
from rollcast.rollout.session import Session

T = TypeVar("T")


class Stream(Generic[T]):
    """For one `async for` or plain `for`. It owns the task that plays its items, and leaving the loop ends that."""

    def __init__(
        self, session: Callable[[], Session], play: Callable[[EpisodeFeed], Coroutine[Any, Any, None]]
    ) -> None:
        """`session` raises once the rollout has been left."""
        self._session, self._play = session, play
        self._task: asyncio.Task[None] | None = None
        self.generation: int | None = None  # its number, once a generation has begun

    async def __aiter__(self) -> AsyncIterator[T]:
        try:
            while feed_item := await self._session().thread.wait(self.next_feed_item()):
                for item in feed_item.open():
                    yield item
        finally:
            self.stop()

    def __iter__(self) -> Iterator[T]:
        try:
            while feed_item := self._session().thread.block(self.next_feed_item()):
                yield from feed_item.open()
        finally:
            self.stop()

    @property
    def has_started(self) -> bool:
        return self._task is not None

    def stop(self) -> None:
        if self._task and not self._task.done() and not self._task.get_loop().is_closed():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def next_feed_item(self, by_reference: bool = False) -> FeedItem | None:
        """Runs on the session's loop."""
        if self._task is None:
            session = self._session()
            await session.tasks.cancel_foreground()  # an earlier loop that was left with `break`
            bound = max(2, session.pool.size)
            self._feed = EpisodeFeed(bound, session.settings.output, session.stats.add_dropped, by_reference)
            self._task = asyncio.create_task(self._play(self._feed))
            self._task.add_done_callback(lambda _: self._feed.end())
        feed_item = await self._feed.get()
        if feed_item is None:
            if self._task.cancelled():
                raise InputError(
                    "This loop was ended by another one, or used before: a Rollout plays one stream at a time. "
                    "To evaluate in the middle of a loop, use a second Rollout."
                )
            self._task.result()
        return feed_item
