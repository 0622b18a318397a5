"""Work that plays fragments.

A fragment's columns are split into shards. A shard is a batch of slots that stays on one actor, and its episodes follow
from its place alone. So with no policy lag, the fragments are the same at any number of workers.
"""

import logging
import secrets
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rollcast.actors.messages import Budget, SampleReport, SampleRequest
from rollcast.data.groups import Group
from rollcast.data.layout import Layout, Spaces
from rollcast.data.records import UNLIMITED, Jobs
from rollcast.errors import InputError, RunError
from rollcast.learner.feed import EpisodeFeed, FeedItem
from rollcast.options.settings import MOST_SLOTS
from rollcast.rollout.dispatch import Work
from rollcast.rollout.ingest import Ingest
from rollcast.rollout.pool import GIVING_UP, ActorPool, WeightStore, Worker
from rollcast.runtime.machine import Memory
from rollcast.runtime.supervisor import MOST_DEATHS_IN_A_ROW, ActorDiedError

log = logging.getLogger("rollcast")
MOST_AHEAD = 2  # fragments that a shard may be ahead of the slowest
STEP_BYTES, LEAST_COPIES = 32, 2  # a step's reward, flags and numbers; a fragment as it is played, and as it is given


def shard_width(group: Group, batch: int) -> int:
    """The widest batch of slots into which a fragment's `batch` columns divide evenly."""
    width = max(size for size in range(1, group.width + 1) if batch % size == 0)
    if group.traits.is_vector_env and width != group.width:
        raise RunError(
            f"The batch must be a multiple of the vector environment's {group.width} environments, not {batch}."
        )
    return width


def check_fragments_fit(spaces: Spaces, group: Group, length: int, batch: int) -> None:
    if batch > MOST_SLOTS and not (group.traits.is_vector_env or group.traits.is_jax_env):
        raise InputError(f"A batch of {batch:,} needs as many environments, and the most is {MOST_SLOTS:,}. Lower it.")
    size = length * batch * (sum(Layout(space).row_bytes for space in spaces) + STEP_BYTES)
    memory = Memory().total
    if size * LEAST_COPIES > memory:
        raise InputError(
            f"One fragment of {length:,} steps in {batch:,} slots takes {size / 2**30:,.1f} GB. Several are held at "
            f"once, and this machine has {memory / 2**30:.0f} GB of memory. Lower the length or the batch."
        )


@dataclass
class _Shard:
    """Some of a fragment's columns, and the worker that plays them."""

    number: int
    series: Jobs  # from where each slot would go on if the shard moved to another actor
    worker: int | None = None
    is_on_worker: bool = False  # whether that worker has been sent the series
    fragments_played: int = 0
    deaths_in_a_row: int = 0


class FragmentWork(Work):
    """Plays `count` fragments, or ever more, of `length` steps in each of the series' slots."""

    feed: EpisodeFeed

    def __init__(
        self,
        pool: ActorPool,
        ingest: Ingest,
        weights: WeightStore,
        feed: EpisodeFeed,
        series: Jobs,
        length: int,
        count: int | None,
    ) -> None:
        super().__init__(pool, ingest, weights, feed)
        group, batch = pool.specs[series.group].group, len(series.indices)
        width = shard_width(group, batch)
        self._shards = [_Shard(n, series.of_slots(range(n * width, (n + 1) * width))) for n in range(batch // width)]
        self._budget = Budget(batch_steps=length)
        self._count = count or UNLIMITED
        self._delivered, self._stream = 0, secrets.randbits(62)
        self._parts: dict[int, dict[int, tuple[Any, SampleReport]]] = defaultdict(dict)  # by fragment, then by shard
        self.allows_replays = group.width > 1  # with one slot, no second environment may be built beside it
        if len(self._shards) < pool.size:
            log.warning(
                f"A batch of {batch} keeps only {len(self._shards)} worker(s) busy. Raise it, or lower envs_per_worker."
            )

    @property
    def is_done(self) -> bool:
        return self._delivered >= self._count

    @property
    def stop(self) -> int:
        """The number after the highest episode that a slot has begun."""
        return max(int(each.series.episodes.max()) - each.series.stride for each in self._shards) + 1

    def next_request(self, worker: int, is_busy: bool) -> SampleRequest | None:
        own = [each for each in self._shards if each.worker == worker]
        fair_share = -(-len(self._shards) // self.pool.size)
        for shard in self._shards:
            if shard.worker is None and len(own) < fair_share:
                shard.worker = worker
                own.append(shard)
        limit = min(self._count, self.feed.allowance, self._delivered + (0 if self.feed.full else MOST_AHEAD))
        slowest = min(own, key=lambda shard: shard.fragments_played, default=None)
        if not slowest or slowest.fragments_played >= limit:
            return None
        jobs = None if slowest.is_on_worker else slowest.series
        slowest.is_on_worker = True
        return SampleRequest(self.number, slowest.series.group, jobs, self._budget, "fragments", slowest.number)

    async def on_report(self, worker: int, request: SampleRequest, report: SampleReport, arrays: object) -> None:
        shard = self._shards[request.shard]
        assert report.next_indices is not None
        shard.series = shard.series.starting_at(report.next_indices)
        shard.deaths_in_a_row = 0
        await self.ingest.record_without_retries(worker, request.group, report)
        self._parts[shard.fragments_played][shard.number] = arrays, report
        shard.fragments_played += 1
        if len(self._parts[self._delivered]) == len(self._shards):
            parts = [part for _, part in sorted(self._parts.pop(self._delivered).items())]
            for _, each in parts:  # in the shards' order, so that the statistics repeat to the last bit
                self.weights.add_statistics(each.moments)
            number, self._delivered = self._delivered, self._delivered + 1
            normaliser = self.weights.normaliser_for_consumer()
            self.feed.put(FeedItem([part for part, _ in parts], None, normaliser, number, self._stream))

    async def on_actor_death(self, worker: Worker, death: ActorDiedError, request: SampleRequest | None) -> None:
        worker.deaths_in_a_row = 0  # they are counted for each shard, since that moves between workers
        if request and death.crash_log is not None:
            shard = self._shards[request.shard]
            shard.deaths_in_a_row += 1
            if shard.deaths_in_a_row >= MOST_DEATHS_IN_A_ROW:
                raise RunError(f"{GIVING_UP} {death}")
            if shard.deaths_in_a_row > 1:  # one of its next episodes may be the cause, so they are skipped
                shard.series = shard.series.starting_at(shard.series.indices + shard.series.stride)
        log.warning(f"Worker {worker.number} {death.in_brief}. It is replaced, and its slots begin new episodes.")
        for shard in self._shards:
            if shard.worker == worker.number:
                shard.worker, shard.is_on_worker = None, False
        self.changed.notify()
