"""Recorded episodes on their way to a consumer."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from rollcast.rollout.tasks import Signal
from rollcast.runtime.backend import Handle, Ref


@dataclass(frozen=True)
class Parcel:
    """One report's arrays, and those of its episodes that the consumer is to get."""

    content: Any
    episodes: set[int]


class Feed:
    """Holds `bound` parcels, plus those of calls in flight. When it is full, actors get no more calls."""

    def __init__(self, bound: int) -> None:
        self._bound = bound
        self._parcels: deque[Parcel] = deque()
        self._over = False
        self.changed = Signal()

    @property
    def full(self) -> bool:
        return len(self._parcels) >= self._bound

    async def secure(self, sender: Handle, ref: Ref) -> Any:
        """Fetch the arrays before their episodes are recorded, or they could be lost with the sender's node."""
        return await sender.get(ref)

    def put(self, parcel: Parcel) -> None:
        self._parcels.append(parcel)
        self.changed.notify()

    def end(self) -> None:
        self._over = True
        self.changed.notify()

    async def take(self) -> Parcel | None:
        while not self._parcels and not self._over:
            await self.changed.wait()
        self.changed.notify()
        return self._parcels.popleft() if self._parcels else None
