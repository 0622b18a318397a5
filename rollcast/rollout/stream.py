"""What `episodes`, `fragments` and `generation` return, and how it is fed to a learner in an actor of its own."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Generic, TypeVar

from rollcast.errors import InputError
from rollcast.learner.feed import EpisodeFeed, FeedItem, LearnerActor
from rollcast.rollout.pool import WeightStore
from rollcast.rollout.progress import RunStats
from rollcast.runtime.backend import Backend, LostValueError, Needs
from rollcast.runtime.supervisor import ActorDiedError, SupervisedActor
from rollcast.runtime.tasks import LoopThread
from rollcast.usercode import Portable

T = TypeVar("T")
ONE_AT_A_TIME = "a Rollout plays one stream at a time. To evaluate in the middle of a loop, call evaluate()."
log = logging.getLogger("rollcast")
GIVING_UP = "The learner keeps dying. Check its memory, or run it in this process."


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


async def feed_learner(
    backend: Backend,
    args: tuple[Portable, list[str]],
    needs: Needs,
    stream: Stream[Any],
    weights: WeightStore,
    stats: RunStats,
) -> tuple[Any, Any]:
    """`args` are LearnerActor's. Gives the learner's result, and its last weights."""
    if stream.has_started:
        raise InputError("This stream has been started already. Give the learner a new one.")
    learner, last_published = SupervisedActor(backend, LearnerActor, args, needs, GIVING_UP), None

    async def start_if_new() -> None:
        if not learner.is_up:
            deaths_in_a_row = learner.deaths_in_a_row
            await learner.call(LearnerActor.restore, weights.latest.values)
            learner.deaths_in_a_row = deaths_in_a_row  # only an answer from `learn` shows that it works

    try:
        while item := await stream.next_feed_item(by_reference=True):
            is_restored = False
            try:
                await start_if_new()
                is_restored = True
                changed, new = learner.submit_pair(LearnerActor.learn, replace(item, contents=()), *item.contents)
                if await learner.get(changed):
                    weights.publish(new.ref, weights.latest.version + 1)
                    last_published = new
            except ActorDiedError:
                log.warning("The learner died. A new one starts from the current weights.")
                stats.add_dropped(len(item))
            except LostValueError:
                if not is_restored:  # the weights are lost, and not just this item's arrays
                    raise
                stats.add_dropped(len(item))
        await start_if_new()
        return await learner.call(LearnerActor.result), last_published and await learner.get(last_published)
    finally:
        stream.stop()
        await learner.close()
