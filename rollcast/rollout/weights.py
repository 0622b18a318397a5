"""The current weights and the normaliser's statistics, on their way to the actors."""

from collections.abc import Mapping

from rollcast.actors.actor import Actor
from rollcast.core.normaliser import Moments, Normaliser
from rollcast.policies.weights import Weights
from rollcast.rollout.pool import Worker
from rollcast.runtime.backend import Ref


class WeightStore:
    """Holds the latest weights. Two threads use `latest`, so it is replaced whole and never changed in place."""

    def __init__(self, version: int) -> None:
        self.latest = Weights(version)  # its values are a reference to them
        self.normaliser: Normaliser | None = None  # it goes on gathering; that of `latest` stays as published
        self._has_published = False
        self.first_played: Weights | None = None  # the latest, when the first episode was recorded

    @property
    def have_changed(self) -> bool:
        """Whether there have been new weights since the first episode, as in training."""
        return self.first_played is not None and self.latest is not self.first_played

    def publish(self, values: Ref, version: int) -> None:
        self.latest, self._has_published = Weights(version, values, self.normaliser), True

    def deliver(self, worker: Worker) -> None:
        if self._has_published:
            latest = self.latest
            worker.configure(Actor.set_weights, latest.version, latest.values, latest.normaliser)

    def add_statistics(self, moments: Mapping[str, Moments]) -> None:
        if self.normaliser and moments:
            self.normaliser = self.normaliser.merged(moments)

    def normaliser_for_consumer(self) -> Normaliser | None:
        """It scales observations as the actors now do, and rewards by all that is known."""
        published = self.latest.normaliser
        return published.with_returns_of(self.normaliser) if published and self.normaliser else None
