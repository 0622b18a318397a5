"""Who plays which episode, and what happens after a fault. No I/O: it can be tested with no actors."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rollcast.core.jobs import UNLIMITED, Jobs, Span
from rollcast.core.records import Array, Fault

# An episode collects blame when it fails. From ISOLATE_AT on it is played alone, if others in its batch may have been
# the cause. Once it reaches GIVE_UP_AT, it is recorded as an error.
BLAME_WITH_TRACEBACK, BLAME_WITHOUT_TRACEBACK = 2, 1
ISOLATE_AT, GIVE_UP_AT = 2, 4
MOST_HELD = 2**17  # jobs that one worker may hold


@dataclass
class _Lease:
    """The jobs that one worker holds. They are of one group."""

    group: int = -1
    episodes: set[int] = field(default_factory=set)
    per_slot: Array = field(default_factory=lambda: np.zeros(0, int))
    depth: int = 2  # jobs wanted in each slot
    alone: bool = False  # it is one suspect episode


class Scheduler:
    """Hands out episodes. Each is waiting, leased to one worker, or finished, and only that worker can finish it."""

    def __init__(self, spans: list[Span], widths: Mapping[int, int]) -> None:
        spans = sorted(spans, key=lambda span: span.episode)
        self._spans, self._widths = spans, widths
        self._starts = np.array([span.episode for span in spans], np.int64)
        self._shifts = np.array([span.episode - span.index for span in spans], np.int64)
        # For each group, and each slot of its batch, the episodes that wait for that slot.
        self._queues: dict[int, list[deque[range]]] = {}
        self._waiting: dict[int, int] = {}
        for span in spans:
            width = widths[span.group]
            queues = self._queues.setdefault(span.group, [deque() for _ in range(width)])
            for offset in range(min(width, span.count)):
                queues[(span.index + offset) % width].append(range(span.episode + offset, span.stop, width))
            self._waiting[span.group] = self._waiting.get(span.group, 0) + span.count
        self.unfinished = sum(span.count for span in spans)
        self.held = 0
        self._leases: dict[int, _Lease] = defaultdict(_Lease)
        self._blame: Counter[int] = Counter()
        self._suspects: deque[int] = deque()  # to be played alone
        self._isolating_worker: int | None = None  # it gets no new jobs, so that it becomes free to play them

    def holds(self, worker: int) -> bool:
        return bool(self._leases[worker].episodes)

    def is_alone(self, worker: int) -> bool:
        return self._leases[worker].alone

    def group_of(self, worker: int) -> int:
        return self._leases[worker].group

    def index_of(self, episode: int) -> int:
        return int(self._indices(np.array([episode]))[0])

    def _job(self, episode: int) -> Jobs:
        episodes = np.array([episode])
        group = self._spans[int(np.searchsorted(self._starts, episode, "right")) - 1].group
        return Jobs(group, episodes, self._indices(episodes))

    def _indices(self, episodes: Array) -> Array:
        indices: Array = episodes - self._shifts[np.searchsorted(self._starts, episodes, "right") - 1]
        return indices

    def lease(self, worker: int, workers: int, horizon: int = UNLIMITED, most: int = UNLIMITED) -> Jobs | None:
        """Adds to a worker's lease at most `most` episodes, all numbered below `horizon`."""
        lease = self._leases[worker]
        if not lease.episodes:
            lease.alone = bool(self._suspects) and most > 0
            if lease.alone:
                self._isolating_worker = worker
                return self._give(lease, self._job(self._suspects.popleft()))
        if self._suspects and self._isolating_worker is None:
            self._isolating_worker = worker
        if lease.alone or (self._suspects and self._isolating_worker == worker) or not self._waiting:
            return None
        group = lease.group if lease.episodes or lease.group in self._waiting else next(iter(self._waiting))
        if group not in self._waiting:
            return None
        width = self._widths[group]
        per_slot = lease.per_slot.tolist() if lease.episodes else [0] * width
        # No more than a fair share, so that the last episodes are spread over all workers.
        share = min(-(-self.unfinished // workers), MOST_HELD)
        depth = min(lease.depth, -(-share // width))
        taken = self._take(self._queues[group], per_slot, depth, min(most, share - len(lease.episodes)), horizon)
        if not taken:
            return None
        if left := self._waiting.pop(group) - len(taken):
            self._waiting[group] = left  # at the back: the next idle worker starts on another group
        episodes = np.array(taken, np.int64)
        return self._give(lease, Jobs(group, episodes, self._indices(episodes)))

    @staticmethod
    def _take(queues: list[deque[range]], per_slot: list[int], depth: int, room: int, horizon: int) -> list[int]:
        taken: list[int] = []
        slots = sorted((slot for slot, queue in enumerate(queues) if queue), key=lambda slot: queues[slot][0].start)
        for level in (1, depth):  # first keep every slot busy, then queue up behind
            for slot in slots:
                queue = queues[slot]
                while queue and (wanted := min(level - per_slot[slot], room - len(taken))) > 0:
                    head = queue[0]
                    part = range(head.start, min(head.stop, horizon), head.step)[:wanted]
                    if not part:
                        break
                    taken += part
                    per_slot[slot] += len(part)
                    queue[0] = head[len(part) :]
                    if not queue[0]:
                        queue.popleft()
        return taken

    def _give(self, lease: _Lease, jobs: Jobs) -> Jobs:
        counts = self._count_by_slot(jobs.group, jobs.indices)
        lease.per_slot = lease.per_slot + counts if lease.episodes else counts
        lease.group = jobs.group
        lease.episodes.update(jobs.episodes.tolist())
        self.held += len(jobs.episodes)
        return jobs

    def _count_by_slot(self, group: int, indices: Array) -> Array:
        return np.bincount(indices % self._widths[group], minlength=self._widths[group])

    def complete(self, worker: int, episodes: Array) -> Array:
        """Accepts finished episodes. The mask is false for repeats, and for work that was taken away."""
        lease = self._leases[worker]
        accepted, counts = self._release(lease, episodes)
        self.unfinished -= int(accepted.sum())
        # Enough for the call in flight, the next one, and a margin: slow episodes queue little, fast ones much.
        lease.depth = max(2, lease.depth * 4 // 5, 3 * int(counts.max(initial=0)) + 1)
        return accepted

    def _release(self, lease: _Lease, episodes: Array) -> tuple[Array, Array]:
        numbers = episodes.tolist()
        if lease.episodes.issuperset(numbers):
            accepted = np.ones(len(numbers), bool)
        else:
            accepted = np.array([number in lease.episodes for number in numbers], bool)
        if not accepted.any():
            return accepted, np.zeros(0, int)
        lease.episodes.difference_update(numbers)
        counts = self._count_by_slot(lease.group, self._indices(episodes[accepted]))
        lease.per_slot = lease.per_slot - counts
        self.held -= int(accepted.sum())
        return accepted, counts

    def fail(self, worker: int, fault: Fault) -> bool:
        """Hands the episode out again. True if instead it has failed for good."""
        lease = self._leases[worker]
        if not self._release(lease, np.array([fault.episode]))[0].any():
            return False
        blame = BLAME_WITHOUT_TRACEBACK if fault.transient else BLAME_WITH_TRACEBACK
        return self._retry([fault.episode], blame, fault.certain or lease.alone, isolate=not fault.certain) != []

    def lose(self, worker: int, blame: int) -> list[int]:
        """Hands out a dead worker's episodes again. Gives those that have now failed for good."""
        lease = self._leases.pop(worker, _Lease())
        self.held -= len(lease.episodes)
        if self._isolating_worker == worker:
            self._isolating_worker = None
        return self._retry(sorted(lease.episodes), blame, lease.alone, isolate=True)

    def _retry(self, episodes: list[int], blame: int, certain: bool, isolate: bool) -> list[int]:
        failed, again = [], []
        for episode in episodes:
            if blame:
                self._blame[episode] += blame
            if certain and blame and self._blame[episode] >= GIVE_UP_AT:
                failed.append(episode)
            elif isolate and self._blame[episode] >= ISOLATE_AT:
                self._suspects.append(episode)
            else:
                again.append(episode)
        for episode in reversed(again):
            job = self._job(episode)
            queue = self._queues[job.group][int(job.indices[0]) % self._widths[job.group]]
            queue.appendleft(range(episode, episode + 1))
            self._waiting[job.group] = self._waiting.get(job.group, 0) + 1
        self.unfinished -= len(failed)
        return failed
