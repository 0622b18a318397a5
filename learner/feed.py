"""Recorded episodes, or fragments, on their way to a consumer."""

from collections import deque
from collections.abc import Callable

from rollcast.core.jobs import UNLIMITED
from rollcast.learner.feed_item import FeedItem
from rollcast.options.settings import OutputConfig
from rollcast.runtime.tasks import Signal


class EpisodeFeed:
    """A queue that holds `bound` items, plus those of the calls that are in flight.

    While it is full, actors get no more calls. With `drop_oldest`, the oldest item goes instead, and `on_drop` is told
    how many episodes or fragments that held.
    """

    def __init__(
        self, bound: int, config: OutputConfig, on_drop: Callable[[int], None], by_reference: bool = False
    ) -> None:
        """With `by_reference`, the items' arrays stay in the object store, for a learner in an actor of its own."""
        self._bound, self._config, self._on_drop, self.by_reference = bound, config, on_drop, by_reference
        self._items: deque[FeedItem] = deque()
        self._in_use = 0  # the episodes or fragments that the consumer has, until it asks for more
        self._consumed = 0  # those that it is done with, or that were dropped
        self._has_ended = False
        self.changed = Signal()

    @property
    def full(self) -> bool:
        return len(self._items) >= self._bound and not self._config.drop_oldest

    @property
    def limits_lag(self) -> bool:
        return self._config.max_lag is not None

    @property
    def allowance(self) -> int:
        """How many episodes or fragments may have been begun, in all, within the limit on policy lag."""
        return UNLIMITED if self._config.max_lag is None else self._consumed + self._config.max_lag + 1

    def put(self, item: FeedItem) -> None:
        self._items.append(item)
        if self._config.drop_oldest and len(self._items) > self._bound:
            dropped = len(self._items.popleft())
            self._consumed += dropped
            self._on_drop(dropped)
        self.changed.notify()

    def end(self) -> None:
        self._has_ended = True
        self.changed.notify()

    async def get(self) -> FeedItem | None:
        """The next item, or None after the last. Asking for it says that the one before has been used."""
        self._consumed, self._in_use = self._consumed + self._in_use, 0
        self.changed.notify()
        while not self._items and not self._has_ended:
            await self.changed.wait()
        if not self._items:
            return None
        self._in_use = len(self._items[0])
        self.changed.notify()
        return self._items.popleft()
