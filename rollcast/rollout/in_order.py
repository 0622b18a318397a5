"""Keeps the one copy of each group in order on its worker, and rebuilds it where it is lost."""

import logging
from collections import Counter

from rollcast.actors.actor import Actor
from rollcast.core.errors import InputError, RunError
from rollcast.core.groups import Group
from rollcast.core.jobs import Jobs
from rollcast.core.records import Earlier, ErrorRow
from rollcast.rollout.ingest import Ingest
from rollcast.rollout.pool import ActorPool, Worker

log = logging.getLogger("rollcast")
MOST_LOSSES = 3  # of a copy, with no episode recorded between them


class InOrderCopies:
    """Makes sure that a worker's copy has played exactly the episodes before those that it is about to get."""

    def __init__(self, pool: ActorPool, ingest: Ingest) -> None:
        self._pool, self._ingest = pool, ingest
        self._ready: dict[int, tuple[int, int]] = {}  # by worker: its group, and the index that it began with
        self._losses = Counter[tuple[int, int]]()

    async def prepare(self, worker: Worker, jobs: Jobs) -> None:
        group, index = self._pool.specs[jobs.group].group, int(jobs.indices.min())
        if not group.in_order or self._ready.get(worker.number, (None,))[0] == group.number:
            return
        self._ready[worker.number] = group.number, index
        if await worker.call(Actor.episodes_played) == index:
            return
        earlier = await self._ingest.earlier_episodes(group.number, index)
        if index and not (problem := _why_no_catching_up(group, earlier, index)):
            log.info(f"Replaying the first {index:,} episodes of {group.name or group.env}, to go on in order.")
        if (index and problem) or (problem := await worker.call(Actor.catch_up, earlier)):
            raise InputError(
                f"{group.name or group.env} is played in order, and its one copy cannot be brought back to where it "
                f"was after {index:,} episodes: {problem}. What was recorded is kept. For more, start a new run."
            )

    def lose(self, worker: int, cause: str) -> None:
        """The worker's copy is gone, or has played on beyond an episode that must start again."""
        if place := self._ready.pop(worker, None):
            self._losses[place] += 1
            if self._losses[place] >= MOST_LOSSES:
                raise RunError(f"The run was stopped, because playing in order keeps failing at one place. {cause}")


def _why_no_catching_up(group: Group, earlier: Earlier, index: int) -> str:
    if group.traits.policy_carries_state:
        return "the policy's state is lost too"
    if len(earlier) < index or not group.seeded:
        return "not all of their actions are stored"
    if isinstance(earlier[-1], ErrorRow):
        return f"episode {earlier[-1].episode} is an error, whose actions are not stored"
    return ""
