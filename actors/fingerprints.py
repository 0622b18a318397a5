"""Fingerprints of a few observations along each episode. With sparse rewards, only they show where replays differ."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rollcast.actors.batches.interface import EnvBatch
from rollcast.core.jobs import Job
from rollcast.core.records import Array

FIRST_STEPS = 64  # with fewer, short episodes of a cheap environment would lose over 2% of their speed
LEAST_GAP, GAP_DIVISOR = 32, 3  # the gap grows with the steps so far, so that a long episode has few
MOST_HELD_BYTES = 2**22


class InterimFingerprints:
    """Takes the fingerprints of a batch's episodes while they play.

    Each episode's first is at step `index mod FIRST_STEPS`, so that a few dozen episodes cover every step.

    Slots are looked at only when they are due, and observations become fingerprints many at a time.
    """

    def __init__(self, batch: EnvBatch) -> None:
        self._batch = batch
        self.due_at = [-1] * batch.group.width  # by slot: the batch step in which it is next looked at
        self._due_steps = [0] * batch.group.width  # and which step of its episode that is
        self._places: list[int] = []  # the episode and the step of each, in the order of taking
        self._fingerprints = batch.observation_layout.fingerprints(batch.observations[:1])[:0]  # of the first places
        self._observations: list[Array] = []  # of the rest
        self._most_held = MOST_HELD_BYTES // max(1, batch.observation_layout.row_bytes) + 1

    def begin(self, jobs: Mapping[int, Job], now: int) -> None:
        """`now` counts the batch steps so far."""
        for slot, (_, index, _) in jobs.items():
            self._due_steps[slot] = step = index % FIRST_STEPS
            self.due_at[slot] = now + step

    def take_due(self, now: int, stepped: Array, waiting: Collection[int], episodes: Sequence[int]) -> None:
        """Called after a batch step. `episodes` has the number of each slot's."""
        for slot in waiting:
            self.due_at[slot] += 1
        slot = -1
        for _ in range(self.due_at.count(now)):
            slot = self.due_at.index(now, slot + 1)
            if stepped[slot]:
                step = self._due_steps[slot]
                self._places += episodes[slot], step
                self._observations.append(self._batch.observations[slot : slot + 1].copy())
                self.due_at[slot] += (gap := LEAST_GAP + step // GAP_DIVISOR)
                self._due_steps[slot] += gap
                if len(self._observations) >= self._most_held:
                    self._convert()

    def take_from_block(self, observations: Array, stretches: Array) -> None:
        """`observations` are those after each step of a block. `stretches` are its episodes, over or not, as ROW.

        Their `batch_steps` count from the block's start.
        """
        episodes, slots, lengths = stretches["episode"], stretches["slot"], stretches["length"]
        first_rows, steps = stretches["batch_steps"] - lengths, stretches["index"] % FIRST_STEPS
        due = np.flatnonzero(steps < lengths)
        while len(due):
            here = due[first_rows[due] + steps[due] >= 0]
            self._add(episodes[here], steps[here], observations[first_rows[here] + steps[here], slots[here]])
            steps[due] += LEAST_GAP + steps[due] // GAP_DIVISOR
            due = due[steps[due] < lengths[due]]
        self._convert()

    def _add(self, episodes: Array, steps: Array, observations: Array) -> None:
        if len(episodes):
            self._places += np.stack([episodes, steps], axis=1).ravel().tolist()
            self._observations.append(observations)

    def _convert(self) -> None:
        if self._observations:
            new = self._batch.observation_layout.fingerprints(np.concatenate(self._observations), weighted=True)
            self._fingerprints, self._observations = np.concatenate([self._fingerprints, new]), []

    def take_finals(self, episodes: Array, lengths: Array, finals: Array) -> None:
        """Adds each final observation if it is large, so that a short episode has a weighted fingerprint too."""
        if self._batch.observation_layout.has_large_leaves:
            self._add(episodes, lengths - 1, finals)

    def remove(self, episodes: Array) -> dict[str, Array]:
        """Removes these episodes' fingerprints, and gives them as the `interim_` fields of Traces."""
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
        self._places, self._fingerprints = places[~is_removed].ravel().tolist(), self._fingerprints[~is_removed]
        return removed
