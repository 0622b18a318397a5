"""Recorded episodes, or fragments, on their way to the user's loop, or to their learner in an actor of its own."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollcast.data.layout import nest
from rollcast.data.normaliser import Normaliser
from rollcast.data.records import UNLIMITED, Episode
from rollcast.data.transitions import Fragment, join
from rollcast.errors import RunError, explain
from rollcast.options.settings import OutputConfig
from rollcast.policies.weights import check_weights_by_pattern, snapshot
from rollcast.runtime.tasks import Signal
from rollcast.usercode import Portable


@dataclass(frozen=True)
class FeedItem:
    """One actor's finished episodes, or one whole fragment."""

    contents: Sequence[Any]  # one Transitions, or the parts of a fragment; or references to them
    episodes: set[int] | None = None  # those of the Transitions that were recorded
    normaliser: Normaliser | None = None
    number: int | None = None  # of a fragment
    stream: int = 0

    def __len__(self) -> int:
        return 1 if self.episodes is None else len(self.episodes)

    def open(self) -> Iterator[Any]:
        items: Iterator[Episode | Fragment]
        if self.episodes is None:
            items = iter([join(list(self.contents), self.number, self.stream)])
        else:
            items = self.contents[0].episodes(self.episodes)
        return map(self._normalised, items) if self.normaliser else items

    def _normalised(self, item: Episode | Fragment) -> Episode | Fragment:
        assert self.normaliser
        layout = self.contents[0].observation_layout
        item.rewards = self.normaliser.rewards(item.rewards)
        if isinstance(item, Fragment):
            item.observations, item.next_observations = map(self._as_seen, (item.observations, item.next_observations))
        else:
            item.observations = self.normaliser.observations(layout, item.observations)
        return item

    def _as_seen(self, tree: object) -> Any:
        """Normalises each part with the statistics that its policy had. Under policy lag, those are not the latest."""
        layout, pieces, stop = self.contents[0].observation_layout, [], 0
        assert self.normaliser
        for part in self.contents:
            columns = slice(stop, stop := stop + part.observations.shape[1])
            own = nest(layout.space, (leaf[:, columns] for leaf in layout.parts(tree)))
            pieces.append(layout.parts((part.normaliser or self.normaliser).observations(layout, own)))
        return nest(layout.space, (np.concatenate(leaves, 1) for leaves in zip(*pieces, strict=True)))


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

    @property
    def given(self) -> int:
        """How many episodes or fragments the consumer has had, with those that were dropped before them."""
        return self._consumed + self._in_use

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


class LearnerActor:
    """Builds the user's learner, and passes it each episode or fragment."""

    def __init__(self, factory: Portable, patterns: Sequence[str] = ()) -> None:
        """`patterns` are those of `policy_for` whose policies take weights."""
        self._patterns, self._weights_by_pattern = patterns, dict[str, Any]()
        self._learner = self._guarded(factory.value)

    @staticmethod
    def _guarded(function: Any, *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            raise RunError(f"The learner failed:\n{explain(error)}") from None

    def restore(self, weights: object) -> None:
        if weights is not None and self._patterns:
            self._weights_by_pattern = snapshot(weights)
        if weights is not None and hasattr(self._learner, "set_weights"):
            self._guarded(self._learner.set_weights, snapshot(weights))

    def learn(self, feed_item: FeedItem, *contents: object) -> tuple[bool, Any]:
        """Whether there are new weights, and the weights, which go to the actors by reference."""
        latest = None
        for item in replace(feed_item, contents=contents).open():
            weights = self._guarded(self._learner.learn, item)
            if weights is not None and self._patterns:  # a policy that is left out keeps its last
                check_weights_by_pattern(weights, self._patterns)
                weights = self._weights_by_pattern = self._weights_by_pattern | snapshot(weights)
            latest = latest if weights is None else weights
        return latest is not None, snapshot(latest)

    def result(self) -> Any:
        return self._guarded(self._learner.result) if hasattr(self._learner, "result") else None
