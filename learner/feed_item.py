"""Turns what the actors sent into the episodes and fragments that a consumer gets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollcast.core.fragments import Fragment, join
from rollcast.core.normaliser import Normaliser
from rollcast.core.records import Episode


@dataclass(frozen=True)
class FeedItem:
    """One actor's finished episodes, or one whole fragment."""

    contents: Sequence[Any]  # one Transitions, or the parts of a fragment; or references to them
    episodes: set[int] | None = None  # those of the Transitions that were recorded
    normaliser: Normaliser | None = None

    def __len__(self) -> int:
        return 1 if self.episodes is None else len(self.episodes)

    def open(self) -> Iterator[Any]:
        items: Iterator[Episode | Fragment]
        items = iter([join(list(self.contents))]) if self.episodes is None else self.contents[0].episodes(self.episodes)
        return map(self._normalised, items) if self.normaliser else items

    def _normalised(self, item: Episode | Fragment) -> Episode | Fragment:
        assert self.normaliser
        layout = self.contents[0].observation_layout
        item.observations = self.normaliser.observations(layout, item.observations)
        item.rewards = self.normaliser.rewards(item.rewards)
        if isinstance(item, Fragment):
            item.next_observations = self.normaliser.observations(layout, item.next_observations)
        return item
