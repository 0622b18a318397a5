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

from rollcast.actors.messages import Report, Stint
from rollcast.core.errors import RunError
from rollcast.core.jobs import Span
from rollcast.learner.parcels import Parcel
from rollcast.rollout.crew import Crew
from rollcast.rollout.feed import Feed
from rollcast.rollout.pool import LOOK_SECONDS, DiedError, Worker
from rollcast.rollout.request import REQUEST_NUMBERS
from rollcast.rollout.scheduler import UNLIMITED
from rollcast.runtime.backend import LostError

log = logging.getLogger("rollcast")
MOST_AHEAD = 2  # fragments that a team may be ahead of the slowest
DEATHS_IN_A_ROW = 6


@dataclass
class _Team:
    number: int
    indices: list[int]  # where each row would go on, on another actor
    worker: int | None = None
    played: int = 0
    deaths: int = 0


class FragmentRequest:
    def __init__(self, crew: Crew, span: Span, length: int, batch: int, count: int | None, feed: Feed) -> None:
        self._crew, self._span, self._feed = crew, span, feed
        self._number, self._length, self._batch, self._count = next(REQUEST_NUMBERS), length, batch, count or UNLIMITED
        group = crew.groups[span.group]
        width = max(size for size in range(1, group.width + 1) if batch % size == 0)
        if group.native and width != group.width:
            raise RunError(f"The batch must be a multiple of the vector environment's {group.width} environments.")
        first = -(-span.index // width) * width  # so that an episode's row is its index modulo the width
        self._teams = [_Team(n, list(range(first + n * width, first + (n + 1) * width))) for n in range(batch // width)]
        self._pieces: dict[int, dict[int, tuple[Any, Report]]] = defaultdict(dict)  # by fragment, then team
        self._delivered = 0
        self._films_meanwhile = group.width > 1  # with one slot, no second environment may be built beside it
        if len(self._teams) < crew.pool.size:
            log.warning(
                f"A batch of {batch} keeps only {len(self._teams)} worker(s) busy. Raise it, or lower envs_per_worker."
            )

    async def carry_out(self) -> None:
        await self._crew.pool.employ(self._serve)

    async def _serve(self, worker: Worker) -> bool:
        while self._delivered < self._count:
            if self._films_meanwhile and (wish := self._crew.filming.claim()):
                try:
                    await self._crew.filming.film_claimed(worker, wish, self._number)
                except DiedError:
                    self._release(worker)
                    return False
            elif team := self._next_team(worker):
                try:
                    await self._play(worker, team)
                except LostError:
                    await self._mourn(worker, team)
                    return False
            else:
                began = time.monotonic()
                with contextlib.suppress(TimeoutError):  # the pool's size may have changed
                    async with asyncio.timeout(LOOK_SECONDS):
                        await self._feed.changed.wait()
                self._crew.tally.seconds["consumer"] += time.monotonic() - began
        return True

    def _next_team(self, worker: Worker) -> _Team | None:
        own = [team for team in self._teams if team.worker == worker.number]
        for team in self._teams:
            if team.worker is None and len(own) < -(-len(self._teams) // self._crew.pool.size):
                team.worker = worker.number
                own.append(team)
        limit = min(self._count, self._feed.allowance, self._delivered + MOST_AHEAD * (not self._feed.full))
        return min((team for team in own if team.played < limit), key=lambda team: team.played, default=None)

    async def _play(self, worker: Worker, team: _Team) -> None:
        crew, span = self._crew, self._span
        crew.pool.brief(worker, span.group)
        crew.publisher.deliver(worker)
        stint = Stint(self._number, team.number, team.indices, self._batch, span.episode - span.index, self._length)
        report_ref, indices_ref, piece_ref = worker.handle.call("play_stint", stint, returns=3)
        report: Report = await worker.handle.get(report_ref)
        piece = await self._feed.secure(worker.handle, piece_ref)
        team.indices, team.deaths = await worker.handle.get(indices_ref), 0
        await crew.hear(worker.number, report)
        await crew.record_for_good(worker.number, report, span.group, stint.shift)
        self._pieces[team.played][team.number] = piece, report
        team.played += 1
        if len(self._pieces[self._delivered]) == len(self._teams):
            _, parts = zip(*sorted(self._pieces.pop(self._delivered).items()), strict=True)
            for _, each in parts:  # in the teams' order, so that the statistics repeat to the last bit
                crew.publisher.gather(each.moments)
            self._delivered += 1
            self._feed.put(Parcel([piece for piece, _ in parts], None, crew.publisher.for_consumer()))

    async def _mourn(self, worker: Worker, playing: _Team) -> None:
        death = await worker.replace()
        playing.deaths += death.last_words is not None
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
