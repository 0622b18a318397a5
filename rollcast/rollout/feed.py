"""Recorded episodes, or fragments, on their way to a consumer."""

from collections import deque
from typing import Any

from rollcast.core.settings import Settings
from rollcast.learner.feed_item import FeedItem
from rollcast.rollout.scheduler import UNLIMITED
from rollcast.rollout.stats import RunStats
from rollcast.rollout.tasks import Signal
from rollcast.runtime.backend import Handle, Ref


class EpisodeFeed:
    """Holds `bound` parcels, plus those of calls in flight.

    When it is full, actors get no more calls; or, with `drop_oldest`, the oldest parcel goes and is counted.
    """

    def __init__(self, bound: int, settings: Settings, stats: RunStats, by_reference: bool) -> None:
        self._bound, self._settings, self._stats, self._by_reference = bound, settings, stats, by_reference
        self._parcels: deque[FeedItem] = deque()
        self._in_use = 0  # items that the consumer has, until it asks for more
        self._over = False
        self.consumed = 0  # items that it is done with, or that were dropped
        self.changed = Signal()

    @property
    def full(self) -> bool:
        return len(self._parcels) >= self._bound and not self._settings.output.drop_oldest

    @property
    def allowance(self) -> int:
        """How many items may have been begun, in all, within the limit on policy lag."""
        return UNLIMITED if self._settings.output.max_lag is None else self.consumed + self._settings.output.max_lag + 1

    async def secure(self, sender: Handle, ref: Ref) -> Any:
        """Fetch the arrays before their episodes are recorded, or they could be lost with the sender's node."""
        return ref if self._by_reference else await sender.get(ref)

    def put(self, feed_item: FeedItem) -> None:
        self._parcels.append(feed_item)
        if self._settings.output.drop_oldest and len(self._parcels) > self._bound:
            dropped = len(self._parcels.popleft())
            self._stats.dropped += dropped
            self.consumed += dropped
        self.changed.notify()

    def end(self) -> None:
        self._over = True
        self.changed.notify()

    async def take(self) -> FeedItem | None:
        self.consumed += self._in_use
        self._in_use = 0
        self.changed.notify()
        while not self._parcels and not self._over:
            await self.changed.wait()
        if not self._parcels:
            return None
        self._in_use = len(self._parcels[0])
        self.changed.notify()
        return self._parcels.popleft()
