"""Fingerprints of a few observations along each episode. With sparse rewards, only they show where replays differ."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.collectors.step_buffer import StepBuffer
from rollcast.core.records import Array

LEAST_GAP, GAP_DIVISOR = 32, 4  # the gap grows with the steps so far, so that a long episode has few
MOST_HELD_BYTES = 2**22


class InterimFingerprints:
    """Each episode's first is at step `index mod LEAST_GAP`, so that a few dozen episodes cover every step.

    Slots are looked at only when they are due, and observations become fingerprints many at a time.
    """

    def __init__(self, batch: EnvBatch, buffer: StepBuffer) -> None:
        self._batch, self._buffer = batch, buffer
        self.due: dict[int, set[int]] = defaultdict(set)  # by batch step. A slot may have moved on since
        self._next_lengths = [0] * batch.group.width  # at which each slot's episode gets its next
        self._places: list[tuple[int, int]] = []  # the episode and the step of each, in the order of taking
        self._fingerprints = batch.observation_layout.fingerprints(batch.observations[:1])[:0]  # of the first places
        self._observations: list[Array] = []  # of the rest
        self._most_held = MOST_HELD_BYTES // max(1, batch.observation_layout.row_bytes) + 1

    def begin(self, slot: int, index: int) -> None:
        length = self._next_lengths[slot] = index % LEAST_GAP + 1
        self.due[self._buffer.batch_steps + length].add(slot)

    def take_due(self, stepped: Collection[int], waiting: Collection[int]) -> None:
        buffer, next_lengths = self._buffer, self._next_lengths
        for slot in self.due.pop(buffer.batch_steps):
            length = buffer.length(slot)
            if length == next_lengths[slot] and slot in stepped:
                self._places.append((buffer.episode(slot), length - 1))
                self._observations.append(self._batch.observations[slot : slot + 1].copy())
                next_lengths[slot] += max(LEAST_GAP, length // GAP_DIVISOR)
            if length < next_lengths[slot] and (slot in stepped or slot in waiting):
                self.due[buffer.batch_steps + next_lengths[slot] - length].add(slot)
        if len(self._observations) >= self._most_held:
            self._convert()

    def _convert(self) -> None:
        if self._observations:
            new = self._batch.observation_layout.fingerprints(np.concatenate(self._observations))
            self._fingerprints, self._observations = np.concatenate([self._fingerprints, new]), []

    def remove(self, episodes: Array) -> dict[str, Array]:
        """Gives those episodes' fields of Traces."""
        self._convert()
        places = np.array(self._places, np.int64).reshape(-1, 2)
        is_removed, order = np.isin(places[:, 0], episodes), np.argsort(episodes)
        owners = order[np.searchsorted(episodes, places[is_removed, 0], sorter=order)]
        rows = np.flatnonzero(is_removed)[np.argsort(owners, kind="stable")]
        removed = {
            "interim_counts": np.bincount(owners, minlength=len(episodes)).astype(np.uint8),
            "interim_steps": places[rows, 1],
            "interim_fingerprints": self._fingerprints[rows],
        }
        self._places, self._fingerprints = places[~is_removed].tolist(), self._fingerprints[~is_removed]
        return removed
