"""What `episodes`, `fragments` and `generation` return."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from rollcast.core.errors import InputError
from rollcast.learner.feed import EpisodeFeed
from rollcast.learner.feed_item import FeedItem
from rollcast.runtime.tasks import LoopThread

T = TypeVar("T")
ONE_AT_A_TIME = "a Rollout plays one stream at a time. To evaluate in the middle of a loop, call evaluate()."


class Stream(Generic[T]):
    """For one `async for` or plain `for`. It owns the task that plays its items, and leaving the loop ends that.

    A new stream replaces the one before it, unless someone is waiting for that one's next item.
    """

    def __init__(
        self,
        thread: Callable[[], LoopThread],
        play: Callable[[EpisodeFeed], Coroutine[Any, Any, None]],
        start: Callable[["Stream[T]", bool], tuple[EpisodeFeed, asyncio.Task[None]]],
    ) -> None:
        """`thread` raises once the rollout has been left. `start` has `play` fill a new feed."""
        self._thread, self.play, self._start = thread, play, start
        self._task: asyncio.Task[None] | None = None
        self._waiters = 0
        self._iterator: AsyncIterator[T] | None = None
        self.generation: int | None = None  # its number, once a generation has begun

    def __aiter__(self) -> AsyncIterator[T]:
        begun, self._iterator = self._iterator, None  # by `anext`, which may have left an item in it
        return begun or _AsyncItems(self, lambda: self._thread().submit(self.next_feed_item()))

    async def __anext__(self) -> T:
        """For `anext(stream)` with no loop around it."""
        self._iterator = aiter(self)
        return await anext(self._iterator)

    def __iter__(self) -> Iterator[T]:
        try:
            while True:
                with self.awaited():
                    feed_item = self._thread().block(self.next_feed_item())
                if feed_item is None:
                    return
                yield from feed_item.open()
        finally:
            self.stop()

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        self._waiters += 1
        try:
            yield
        finally:
            self._waiters -= 1

    @property
    def has_started(self) -> bool:
        return self._task is not None

    @property
    def is_in_use(self) -> bool:
        return bool(self._waiters and self._task and not self._task.done())

    def stop(self) -> None:
        if self._task and not self._task.done() and not self._task.get_loop().is_closed():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def next_feed_item(self, by_reference: bool = False) -> FeedItem | None:
        """Runs on the session's loop."""
        if not self._task:
            self._feed, self._task = self._start(self, by_reference)
            self._task.add_done_callback(lambda _: self._feed.end())
        feed_item = await self._feed.get()
        if feed_item is None:
            if self._task.cancelled():
                raise InputError(f"This loop was ended by another one, or used before: {ONE_AT_A_TIME}")
            self._task.result()
        return feed_item


class _AsyncItems(AsyncIterator[T]):
    """A stream's items. Unlike a generator, it goes on after a wait was cancelled, as by `asyncio.wait_for`."""

    def __init__(self, stream: Stream[T], request: Callable[[], Future[FeedItem | None]]) -> None:
        self._stream, self._request = stream, request
        self._items: Iterator[T] = iter(())
        self._pending: Future[FeedItem | None] | None = None  # it outlasts a cancelled wait, so no item is lost
        self._has_ended = False

    async def __anext__(self) -> T:
        while not self._has_ended:
            for item in self._items:
                return item
            with self._stream.awaited():
                if self._pending is None:
                    self._pending = self._request()
                    self._arrival = asyncio.wrap_future(self._pending)
                    self._arrival.add_done_callback(lambda arrival: arrival.cancelled() or arrival.exception())
                pending = self._pending
                await asyncio.wait([self._arrival])
            if pending is self._pending:  # or another task has taken it
                self._pending, self._has_ended = None, True
                if feed_item := pending.result():
                    self._items, self._has_ended = iter(feed_item.open()), False
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._end()

    def _end(self) -> None:
        self._has_ended = True
        if self._pending:
            self._pending.cancel()
        self._stream.stop()

    __del__ = _end  # `break` in an `async for` gives no other sign
