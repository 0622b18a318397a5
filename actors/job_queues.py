"""The jobs that wait for each slot of a batch."""

import itertools
from collections import deque
from collections.abc import Iterator

import numpy as np

from rollcast.core.groups import Group
from rollcast.core.jobs import Job, Jobs
from rollcast.core.records import Array

SERIES_AHEAD = 64  # jobs of an endless series that are prepared at once, since seeds are cheaper in bulk


class JobQueues:
    """An episode always plays in slot `index mod width` of a batch of fixed width.

    A float32 network's output depends on both the row and the batch's shape, so this is what makes episodes the same
    at any number of workers.
    """

    def __init__(self, group: Group, run_seed: int) -> None:
        self._group, self._run_seed = group, run_seed
        self.by_slot: list[deque[Job]] = [deque() for _ in range(group.width)]
        self.stride = 0  # set once the slots have been given endless series

    def add(self, jobs: Jobs) -> None:
        self.stride = jobs.stride
        slots = np.arange(len(jobs.indices)) if jobs.stride else jobs.indices % len(self.by_slot)
        order, counts = np.argsort(slots, kind="stable"), np.bincount(slots, minlength=len(self.by_slot))
        in_order = self._with_seeds(jobs.episodes[order], jobs.indices[order])
        for queue, count in zip(self.by_slot, counts.tolist(), strict=True):
            queue.extend(itertools.islice(in_order, count))

    def pop(self, slot: int) -> Job:
        queue = self.by_slot[slot]
        job = queue.popleft()
        if self.stride and not queue:
            offsets = self.stride * np.arange(1, SERIES_AHEAD + 1)
            queue.extend(self._with_seeds(job.episode + offsets, job.index_in_group + offsets))
        return job

    def next_indices(self) -> Array | None:
        """For endless series: each slot's first index that it has not begun."""
        return np.array([queue[0].index_in_group for queue in self.by_slot]) if self.stride else None

    def _with_seeds(self, episodes: Array, indices: Array) -> Iterator[Job]:
        seeds = self._group.seeds(self._run_seed, indices)
        fields = zip(episodes.tolist(), indices.tolist(), seeds.tolist(), strict=True)
        return map(tuple.__new__, itertools.repeat(Job), fields)  # three times as fast as calling Job
