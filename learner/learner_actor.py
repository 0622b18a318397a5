"""Holds the user's learner in an actor of its own."""

from dataclasses import replace
from typing import Any

from rollcast.core.errors import RunError, explain
from rollcast.learner.feed_item import FeedItem
from rollcast.policies.weights import snapshot
from rollcast.usercode import Portable


class LearnerActor:
    """Builds the user's learner, and passes it each episode or fragment."""

    def __init__(self, factory: Portable) -> None:
        self._learner = self._guarded(factory.value)

    @staticmethod
    def _guarded(function: Any, *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            raise RunError(f"The learner failed:\n{explain(error)}") from None

    def restore(self, weights: Any) -> None:
        if weights is not None and hasattr(self._learner, "set_weights"):
            self._guarded(self._learner.set_weights, snapshot(weights))

    def learn(self, feed_item: FeedItem, *contents: Any) -> tuple[bool, Any]:
        """Whether there are new weights, and the weights, which go to the actors by reference."""
        latest = None
        for item in replace(feed_item, contents=contents).open():
            weights = self._guarded(self._learner.learn, item)
            latest = latest if weights is None else weights
        return latest is not None, snapshot(latest)

    def result(self) -> Any:
        return self._guarded(self._learner.result) if hasattr(self._learner, "result") else None
