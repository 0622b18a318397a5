"""Holds the user's learner in an actor of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rollcast.core.errors import RunError, explain
from rollcast.learner.feed_item import FeedItem
from rollcast.policies.weights import check_weights_by_pattern, snapshot
from rollcast.usercode import Portable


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

    def restore(self, weights: Any) -> None:
        if weights is not None and self._patterns:
            self._weights_by_pattern = snapshot(weights)
        if weights is not None and hasattr(self._learner, "set_weights"):
            self._guarded(self._learner.set_weights, snapshot(weights))

    def learn(self, feed_item: FeedItem, *contents: Any) -> tuple[bool, Any]:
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
