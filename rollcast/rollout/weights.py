"""The current weights and statistics, and getting them to each actor once."""

from collections.abc import Mapping
from typing import NamedTuple

from rollcast.core.normaliser import Moments, Normaliser
from rollcast.rollout.pool import Worker
from rollcast.runtime.backend import Ref


class WeightSnapshot(NamedTuple):
    serial: int
    version: int
    values: Ref
    normaliser: Normaliser | None


class WeightStore:
    """The caller's thread publishes and the session's reads, so an edition is replaced whole."""

    def __init__(self) -> None:
        self.edition = WeightSnapshot(0, 0, None, None)
        self.normaliser: Normaliser | None = None  # still gathering; an edition's is frozen with its weights

    def publish(self, values: Ref, version: int) -> None:
        self.edition = WeightSnapshot(self.edition.serial + 1, version, values, self.normaliser)

    def deliver(self, worker: Worker) -> None:
        edition = self.edition
        if edition.serial:
            worker.tell("weights", edition.serial, "set_weights", edition.version, edition.values, edition.normaliser)

    def gather(self, moments: Mapping[str, Moments]) -> None:
        if self.normaliser and moments:
            self.normaliser = self.normaliser.merged(moments)

    def for_consumer(self) -> Normaliser | None:
        """Observations as the actors now see them, and rewards by all that is known."""
        published = self.edition.normaliser
        return published.with_returns_of(self.normaliser) if published and self.normaliser else None
