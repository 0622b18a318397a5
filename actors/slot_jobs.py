"""The unfinished jobs of each slot, as arrays."""

import numpy as np

from rollcast.actors.mixing import Mixer
from rollcast.data.groups import Group
from rollcast.data.records import Array, Job, Jobs

JOB = np.dtype([("episode", "i8"), ("index", "i8"), ("seed", "i8")])
JOBS_AHEAD = 32  # a slot holds this many as tuples. Thousands would keep the garbage collector busy


def ranks_within(counts: Array) -> Array:
    """0 to n - 1 for each count n, end to end."""
    ranks: Array = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks


class SlotJobs:
    """A queue of jobs for each slot. A job stays at the head until its episode is over.

    An episode always plays in slot `index mod width` of a batch of fixed width. A float32 network's output depends on
    both the row and the batch's shape, so this is what makes episodes the same at any number of workers.
    """

    def __init__(self, group: Group, run_seed: int) -> None:
        self._group = group
        self._run_seed = run_seed
        self._slots = np.arange(group.width)
        self._table = np.zeros((group.width, 1), JOB)
        self.mixer: Mixer | None = None  # set once they are drawn from several cases
        self.stride = 0  # set once the slots have been given endless series
        self.clear()

    def clear(self) -> None:
        self._heads, self.counts, self._looked_at = np.zeros((3, len(self._slots)), np.int64)
        self.in_play = np.zeros(len(self._slots), bool)  # whether the job at the head has begun
        self.ahead: list[list[Job]] = [[] for _ in self._slots]  # each slot's next jobs to begin, the last first

    def add(self, jobs: Jobs) -> None:
        self.stride = jobs.stride
        self._append(self._slots if jobs.stride else jobs.indices % len(self._slots), jobs.episodes, jobs.indices)

    def _append(self, slots: Array, episodes: Array, indices: Array) -> None:
        order = np.argsort(slots.astype(np.uint16), kind="stable")
        added = np.bincount(slots, minlength=len(self._slots))
        table = np.zeros((len(self._slots), (self.counts + added).max()), JOB)
        for slot, (head, count) in enumerate(zip(self._heads.tolist(), self.counts.tolist(), strict=True)):
            table[slot, :count] = self._table[slot, head : head + count]
        slots, indices = slots[order], indices[order]
        places = slots * table.shape[1] + self.counts[slots] + ranks_within(added)
        seeds = self._group.seeds(self._run_seed, indices)
        for name, values in ("episode", episodes[order]), ("index", indices), ("seed", seeds):
            table.ravel()[name][places] = values
        self._table, self._heads, self.counts = table, np.zeros_like(self._heads), self.counts + added

    def at(self, slots: Array, ranks: Array | int) -> Array:
        """The jobs at these places behind the heads of the slots' queues. Any job stands in for one beyond the end."""
        depth = self._table.shape[1]
        jobs: Array = self._table.ravel().take(slots * depth + np.minimum(self._heads[slots] + ranks, depth - 1))
        return jobs

    def head(self, slot: int) -> Job:
        job: Job = self._table[slot, self._heads[slot]].item()
        return job

    def jobs_in(self, ended: Array) -> Array:
        """The job at each place of a block, given the places at which an episode ended."""
        return self.at(self._slots, ended.cumsum(axis=0) - ended)

    def look_ahead(self, slot: int) -> list[Job]:
        """Refills the slot's list in `ahead`, which is empty, and gives it."""
        rank: int = self._looked_at.item(slot)
        if self.stride and self.counts.item(slot) <= rank + JOBS_AHEAD:  # an endless series never runs empty
            self._extend_series(rank + JOBS_AHEAD + 1)
        head = self._heads.item(slot)
        stop = min(rank + JOBS_AHEAD, self.counts.item(slot))
        self.ahead[slot] = self._table[slot, head + rank : head + stop][::-1].tolist()
        self._looked_at[slot] = stop
        return self.ahead[slot]

    def _extend_series(self, least: int) -> None:
        if self.stride and self.counts.min() < least:
            added = np.maximum(0, 4 * least - self.counts)
            last = np.repeat(self.at(self._slots, self.counts - 1), added)
            offsets = self.stride * (ranks_within(added) + 1)
            self._append(np.repeat(self._slots, added), last["episode"] + offsets, last["index"] + offsets)

    def waiting_seeds(self, depth: int) -> tuple[Array, Array]:
        """The seeds of each slot's next jobs that have not begun, as (slots, depth), and how many each really has."""
        self._extend_series(depth + 2)  # so that even after a whole block, one is left to begin
        seeds = np.zeros((len(self._slots), depth), np.uint32)
        counts = np.minimum(self.counts - self.in_play, depth)
        all_seeds, starts = self._table["seed"], self._heads + self.in_play
        for slot, (start, count) in enumerate(zip(starts.tolist(), counts.tolist(), strict=True)):
            seeds[slot, :count] = all_seeds[slot, start : start + count]
        return seeds, counts

    def remove(self, counts: Array) -> None:
        """Removes the first `counts[slot]` jobs of each slot, which are over."""
        self._heads, self.counts = self._heads + counts, self.counts - counts
        self._looked_at -= counts

    def next_indices(self) -> Array | None:
        """For endless series: each slot's first index that it has not begun."""
        self._extend_series(2)
        return self.at(self._slots, self.in_play)["index"].copy() if self.stride else None

    def unfinished(self) -> Jobs:
        """The jobs to play if those in play are given up.

        An endless series skips its episode in play, because that episode's steps have been delivered already.
        """
        if self.stride:
            self._extend_series(2)
            jobs = self.at(self._slots, self.in_play)
        else:
            jobs = self.at(np.repeat(self._slots, self.counts), ranks_within(self.counts))
        return Jobs(self._group.number, jobs["episode"].copy(), jobs["index"].copy(), self.stride)
