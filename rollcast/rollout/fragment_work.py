"""Carries out a request for fragments.

A fragment's columns are played by teams, each a batch of slots that stays on one actor. A team's episodes follow
from its number alone, so with no lag the fragments are the same at any number of workers.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rollcast.actors.messages import FragmentRequest, SampleReport
from rollcast.core.errors import RunError
from rollcast.core.jobs import Span
from rollcast.learner.feed_item import FeedItem
from rollcast.rollout.crew import Crew
from rollcast.rollout.episode_work import REQUEST_NUMBERS
from rollcast.rollout.feed import EpisodeFeed
from rollcast.rollout.pool import LOOK_SECONDS, ActorDiedError, Worker
from rollcast.rollout.scheduler import UNLIMITED
from rollcast.runtime.backend import LostError

log = logging.getLogger("rollcast")
MOST_AHEAD = 2  # fragments that a team may be ahead of the slowest
DEATHS_IN_A_ROW = 6


@dataclass
class _Shard:
    number: int
    indices: list[int]  # where each row would go on, on another actor
    worker: int | None = None
    played: int = 0
    deaths: int = 0


class FragmentWork:
    def __init__(self, crew: Crew, span: Span, length: int, batch: int, count: int | None, feed: EpisodeFeed) -> None:
        self._crew, self._span, self._feed = crew, span, feed
        self._number, self._length, self._batch, self._count = next(REQUEST_NUMBERS), length, batch, count or UNLIMITED
        group = crew.groups[span.group]
        width = max(size for size in range(1, group.width + 1) if batch % size == 0)
        if group.native and width != group.width:
            raise RunError(f"The batch must be a multiple of the vector environment's {group.width} environments.")
        first = -(-span.index // width) * width  # so that an episode's row is its index modulo the width
        self._teams = [
            _Shard(n, list(range(first + n * width, first + (n + 1) * width))) for n in range(batch // width)
        ]
        self._pieces: dict[int, dict[int, tuple[Any, SampleReport]]] = defaultdict(dict)  # by fragment, then team
        self._delivered = 0
        self._films_meanwhile = group.width > 1  # with one slot, no second environment may be built beside it
        if len(self._teams) < crew.pool.size:
            log.warning(
                f"A batch of {batch} keeps only {len(self._teams)} worker(s) busy. Raise it, or lower envs_per_worker."
            )

    async def carry_out(self) -> None:
        await self._crew.pool.run_on_all(self._serve)

    async def _serve(self, worker: Worker) -> bool:
        while self._delivered < self._count:
            if self._films_meanwhile and (video_request := self._crew.filming.claim()):
                try:
                    await self._crew.filming.film_claimed(worker, video_request, self._number)
                except ActorDiedError:
                    self._release(worker)
                    return False
            elif team := self._next_team(worker):
                try:
                    await self._play(worker, team)
                except LostError:
                    await self.on_actor_death(worker, team)
                    return False
            else:
                began = time.monotonic()
                with contextlib.suppress(TimeoutError):  # the pool's size may have changed
                    async with asyncio.timeout(LOOK_SECONDS):
                        await self._feed.changed.wait()
                self._crew.stats.seconds["consumer"] += time.monotonic() - began
        return True

    def _next_team(self, worker: Worker) -> _Shard | None:
        own = [team for team in self._teams if team.worker == worker.number]
        for team in self._teams:
            if team.worker is None and len(own) < -(-len(self._teams) // self._crew.pool.size):
                team.worker = worker.number
                own.append(team)
        limit = min(self._count, self._feed.allowance, self._delivered + MOST_AHEAD * (not self._feed.full))
        return min((team for team in own if team.played < limit), key=lambda team: team.played, default=None)

    async def _play(self, worker: Worker, team: _Shard) -> None:
        crew, span = self._crew, self._span
        crew.pool.brief(worker, span.group)
        crew.publisher.deliver(worker)
        stint = FragmentRequest(
            self._number, team.number, team.indices, self._batch, span.episode - span.index, self._length
        )
        report_ref, indices_ref, piece_ref = worker.handle.call("play_stint", stint, returns=3)
        report: SampleReport = await worker.handle.get(report_ref)
        part = await self._feed.secure(worker.handle, piece_ref)
        team.indices, team.deaths = await worker.handle.get(indices_ref), 0
        await crew.update(worker.number, report)
        await crew.record_for_good(worker.number, report, span.group, stint.shift)
        self._pieces[team.played][team.number] = part, report
        team.played += 1
        if len(self._pieces[self._delivered]) == len(self._teams):
            _, parts = zip(*sorted(self._pieces.pop(self._delivered).items()), strict=True)
            for _, each in parts:  # in the teams' order, so that the statistics repeat to the last bit
                crew.publisher.gather(each.moments)
            self._delivered += 1
            self._feed.put(FeedItem([part for part, _ in parts], None, crew.publisher.for_consumer()))

    async def on_actor_death(self, worker: Worker, playing: _Shard) -> None:
        death = await worker.replace()
        playing.deaths += death.crash_log is not None
        if playing.deaths >= DEATHS_IN_A_ROW:
            raise RunError(f"The run was stopped, because its actors keep dying. {death}")
        if playing.deaths > 1:  # one of these episodes may be the cause
            playing.indices = [index + self._batch for index in playing.indices]
        self._release(worker)

    def _release(self, worker: Worker) -> None:
        log.warning(f"Worker {worker.number} died. It is replaced, and its slots begin new episodes.")
        for team in self._teams:
            if team.worker == worker.number:
                team.worker = None
        self._feed.changed.notify()
