"""The jobs that wait for each slot of a batch."""

import itertools
from collections import deque

import numpy as np

from rollcast.core.groups import Group
from rollcast.core.jobs import Job, Jobs
from rollcast.core.records import Array

JOBS_AHEAD = 64  # a slot holds this many as Job objects. Thousands would keep the garbage collector busy


class JobQueues:
    """A queue of jobs for each slot. An episode always plays in slot `index mod width` of a batch of fixed width.

    A float32 network's output depends on both the row and the batch's shape, so this is what makes episodes the same
    at any number of workers.
    """

    def __init__(self, group: Group, run_seed: int) -> None:
        self._group, self._run_seed = group, run_seed
        self.by_slot: list[deque[Job]] = [deque() for _ in range(group.width)]  # each is empty only if no job waits
        self._later: list[deque[Array]] = [deque() for _ in range(group.width)]  # with a row for each further job
        self.stride = 0  # set once the slots have been given endless series

    def add(self, jobs: Jobs) -> None:
        self.stride = jobs.stride
        slots = np.arange(len(jobs.indices)) if jobs.stride else jobs.indices % len(self.by_slot)
        order, counts = np.argsort(slots, kind="stable"), np.bincount(slots, minlength=len(self.by_slot))
        rows = self._with_seeds(jobs.episodes[order], jobs.indices[order])
        for slot, own in enumerate(np.split(rows, np.cumsum(counts)[:-1])):
            self._later[slot].extend(own[start : start + JOBS_AHEAD] for start in range(0, len(own), JOBS_AHEAD))
            if len(own) and not self.by_slot[slot]:
                self._fill(slot, self._later[slot].popleft())

    def pop(self, slot: int) -> Job:
        queue = self.by_slot[slot]
        job = queue.popleft()
        if not queue and self._later[slot]:
            self._fill(slot, self._later[slot].popleft())
        elif not queue and self.stride:
            offsets = self.stride * np.arange(1, JOBS_AHEAD + 1)
            self._fill(slot, self._with_seeds(job.episode + offsets, job.index_in_group + offsets))
        return job

    def next_indices(self) -> Array | None:
        """For endless series: each slot's first index that it has not begun."""
        return np.array([queue[0].index_in_group for queue in self.by_slot]) if self.stride else None

    def _with_seeds(self, episodes: Array, indices: Array) -> Array:
        seeds = self._group.seeds(self._run_seed, indices)
        return np.stack([episodes, indices, seeds], axis=1, dtype=np.int64, casting="unsafe")

    def _fill(self, slot: int, rows: Array) -> None:
        # This is three times as fast as calling Job.
        self.by_slot[slot].extend(map(tuple.__new__, itertools.repeat(Job), rows.tolist()))
