"""Who plays which episode, and what happens after a fault. No I/O: it can be tested with no actors."""

import bisect
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rollcast.data.records import UNLIMITED, Array, Fault, Jobs, Span

# An episode collects blame when it fails. From ISOLATE_AT on it is played alone, if others in its batch may have been
# the cause. Once it reaches GIVE_UP_AT, it is recorded as an error.
BLAME_WITH_TRACEBACK, BLAME_WITHOUT_TRACEBACK = 2, 1
ISOLATE_AT, GIVE_UP_AT = 2, 4
MOST_HELD = 2**18  # jobs that one worker may hold
LEAST_DEPTH = 2  # jobs for each slot
LEAST_TIME_SHARE = 0.05  # a shorter call says too little about the pace of a whole one


@dataclass
class _Lease:
    """The jobs that one worker holds. They are of one group."""

    group: int = -1
    episodes: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    per_slot: Array = field(default_factory=lambda: np.zeros(0, int))
    depth: int = LEAST_DEPTH  # jobs wanted in each slot
    alone: bool = False  # it is one suspect episode

    def __len__(self) -> int:
        return len(self.episodes)


class Scheduler:
    """Hands out episodes. Each is waiting, leased to one worker, or finished, and only that worker can finish it."""

    def __init__(self, spans: list[Span], widths: Mapping[int, int], in_order: Collection[int] = ()) -> None:
        """Each of the groups `in_order` stays with one worker, and none of its episodes is tried twice."""
        self._in_order, self._owners = in_order, dict[int, int]()  # the latter has the worker of each such group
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

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting or self._suspects)

    def holds(self, worker: int) -> bool:
        return bool(self._leases[worker])

    def is_alone(self, worker: int) -> bool:
        return self._leases[worker].alone

    def group_of(self, worker: int) -> int:
        return self._leases[worker].group

    def set_depth(self, worker: int, depth: int) -> None:
        """How many jobs its next lease has for each slot, whatever its pace."""
        self._leases[worker].depth = depth

    def index_of(self, episode: int) -> int:
        return int(self._indices(np.array([episode]))[0])

    def _job(self, episode: int) -> Jobs:
        episodes = np.array([episode])
        group = self._spans[int(np.searchsorted(self._starts, episode, "right")) - 1].group
        return Jobs(group, episodes, self._indices(episodes))

    def _indices(self, episodes: Array) -> Array:
        indices: Array = episodes - self._shifts[np.searchsorted(self._starts, episodes, "right") - 1]
        return indices

    def lease(
        self, worker: int, workers: int, horizon: int = UNLIMITED, most: int = UNLIMITED, wanted: int = UNLIMITED
    ) -> Jobs | None:
        """Adds to a worker's lease at most `most` episodes, all numbered below `horizon`.

        `wanted` is how many are still to finish, where that is fewer than the spans hold.
        """
        lease = self._leases[worker]
        if not lease:
            lease.alone = bool(self._suspects) and most > 0
            if lease.alone:
                self._isolating_worker = worker
                return self._give(lease, self._job(self._suspects.popleft()))
        if self._suspects and self._isolating_worker is None:
            self._isolating_worker = worker
        if lease.alone or (self._suspects and self._isolating_worker == worker) or not self._waiting:
            return None
        free = (each for each in self._waiting if self._owners.get(each, worker) == worker)
        group = lease.group if lease or lease.group in self._waiting else next(free, -1)
        if group not in self._waiting:
            return None
        if group != lease.group:  # the last group's pace says nothing about this one's
            lease.depth = LEAST_DEPTH
        width = self._widths[group]
        per_slot = lease.per_slot.tolist() if lease else [0] * width
        # No more than a fair share, so that the last episodes are spread over all workers.
        share = min(-(-min(self.unfinished, wanted) // workers), MOST_HELD)
        depth = min(lease.depth, -(-share // width))
        taken = self._take(self._queues[group], per_slot, depth, min(most, share - len(lease)), horizon)
        if not taken:
            return None
        if group in self._in_order:
            self._owners[group] = worker
        episodes = np.concatenate([np.arange(part.start, part.stop, part.step) for part in taken])
        if left := self._waiting.pop(group) - len(episodes):
            self._waiting[group] = left  # at the back: the next idle worker starts on another group
        return self._give(lease, Jobs(group, episodes, self._indices(episodes)))

    @staticmethod
    def _take(queues: list[deque[range]], per_slot: list[int], depth: int, room: int, horizon: int) -> list[range]:
        taken: list[range] = []
        slots = sorted((slot for slot, queue in enumerate(queues) if queue), key=lambda slot: queues[slot][0].start)
        for level in (1, depth):  # first keep every slot busy, then queue up behind
            for slot in slots:
                queue = queues[slot]
                while queue and (wanted := min(level - per_slot[slot], room)) > 0:
                    head = queue[0]
                    part = range(head.start, min(head.stop, horizon), head.step)[:wanted]
                    if not part:
                        break
                    taken.append(part)
                    per_slot[slot], room = per_slot[slot] + len(part), room - len(part)
                    queue[0] = head[len(part) :]
                    if not queue[0]:
                        queue.popleft()
        return taken

    def _give(self, lease: _Lease, jobs: Jobs) -> Jobs:
        counts = self._count_by_slot(jobs.group, jobs.indices)
        lease.per_slot = lease.per_slot + counts if lease else counts
        lease.group = jobs.group
        lease.episodes = np.concatenate([lease.episodes, jobs.episodes])
        self.held += len(jobs.episodes)
        return jobs

    def _count_by_slot(self, group: int, indices: Array) -> Array:
        return np.bincount(indices % self._widths[group], minlength=self._widths[group])

    def complete(self, worker: int, episodes: Array, time_share: float = 1.0) -> Array:
        """Accepts finished episodes. The mask is false for repeats, and for work that was taken away.

        `time_share` is how much of a call's time they took. It is less than 1 if the call ended early.
        """
        lease = self._leases[worker]
        accepted, counts = self._release(lease, episodes)
        self.unfinished -= int(accepted.sum())
        per_call = counts.max(initial=0) / min(1.0, max(time_share, LEAST_TIME_SHARE))
        # Enough for the call in flight, the next one, and a margin: slow episodes queue little, fast ones much.
        lease.depth = max(LEAST_DEPTH, lease.depth * 4 // 5, int(3 * per_call) + 1)
        return accepted

    def _release(self, lease: _Lease, episodes: Array) -> tuple[Array, Array]:
        accepted = np.isin(episodes, lease.episodes)
        if not accepted.any():
            return accepted, np.zeros(0, int)
        lease.episodes = lease.episodes[~np.isin(lease.episodes, episodes)]
        counts = self._count_by_slot(lease.group, self._indices(episodes[accepted]))
        lease.per_slot = lease.per_slot - counts
        self.held -= int(accepted.sum())
        return accepted, counts

    def fail(self, worker: int, faults: Sequence[Fault]) -> list[Fault]:
        """Hands the faults' episodes out again. Gives the faults of those that have instead failed for good."""
        if not faults:
            return []
        lease, final = self._leases[worker], []
        is_held, _ = self._release(lease, np.array([fault.episode for fault in faults]))
        if lease.group in self._in_order:
            self.unfinished -= int(is_held.sum())
            return list(itertools.compress(faults, is_held))
        for fault in itertools.compress(faults, is_held):
            blame = 0 if fault.blameless else BLAME_WITHOUT_TRACEBACK if fault.transient else BLAME_WITH_TRACEBACK
            if self._retry([fault.episode], blame, fault.certain or lease.alone, isolate=not fault.certain):
                final.append(fault)
        return final

    def lose(self, worker: int, blame: int) -> list[int]:
        """Hands out a dead worker's episodes again. Gives those that have now failed for good."""
        lease = self._leases.pop(worker, _Lease())
        self.held -= len(lease)
        if self._owners.pop(lease.group, None) is not None:
            blame = 0
        if self._isolating_worker == worker:
            self._isolating_worker = None
        return self._retry(np.sort(lease.episodes).tolist(), blame, lease.alone, isolate=True)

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
        if again:
            self._put_back(np.array(again))
        self.unfinished -= len(failed)
        return failed

    def _put_back(self, episodes: Array) -> None:
        """Puts some episodes of one group, which are in order, back into their slots' queues.

        Those stay in order, or an episode beyond a lease's horizon would hold up one before it.
        """
        group = self._job(int(episodes[0])).group
        width = self._widths[group]
        slots = self._indices(episodes) % self._widths[group]
        for slot in np.unique(slots).tolist():
            own = episodes[slots == slot]
            for run in np.split(own, np.flatnonzero(np.diff(own) != width) + 1):
                bisect.insort(self._queues[group][slot], range(run[0], run[-1] + 1, width), key=lambda part: part.start)
        self._waiting[group] = self._waiting.get(group, 0) + len(episodes)
