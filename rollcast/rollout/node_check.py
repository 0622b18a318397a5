"""Makes sure that all nodes of a cluster play the same task, before their episodes count."""

import asyncio
import contextlib
import time
from collections import defaultdict
from typing import NamedTuple

from rollcast.actors.actor import Actor
from rollcast.actors.messages import SampleReport, SampleRequest
from rollcast.actors.playback import Difference
from rollcast.data.records import ReplayJob
from rollcast.recording.ledger import Ledger
from rollcast.rollout.audit import Auditor, why_no_plain_replay
from rollcast.rollout.pool import ActorPool, Worker
from rollcast.rollout.progress import RunStats
from rollcast.rollout.recorder_client import Findings, RecorderClient
from rollcast.runtime.backend import Backend
from rollcast.runtime.supervisor import ActorDiedError

QUIET_SECONDS = 30  # without a step on any other node, after which none is waited for
OTHER_TASK = (
    "The node {node} plays another task than {first} did. In a replay of a short episode, at step {step} {detail}. "
    "{evidence}\nThe likely causes are an environment variable that only some nodes have (send it with --send-env "
    "NAME), a file that was not sent (name a hidden, linked or large one in --env-arg), and another renderer or "
    "package (compare them with `rollcast doctor --address`). None of that node's episodes were recorded. If it is "
    "the one that is wrong, mend it and continue with --resume. Otherwise start a new run."
)


async def other_task_message(backend: Backend, node: str | None, first: str | None, difference: Difference) -> str:
    addresses = await asyncio.to_thread(backend.nodes)
    other = f"the node {addresses.get(first, 'that began')}" if first else "the run's first part"
    facts = {name: getattr(difference, name) for name in ("step", "detail", "evidence")}
    return OTHER_TASK.format(node=addresses.get(node or ""), first=other, **facts)


class _Reference(NamedTuple):
    """An episode that other nodes must replay."""

    job: ReplayJob
    worker: Worker | None = None  # who played it, and where. An earlier process did, if there is none
    node: str | None = None


class NodeCheck:
    """Each node replays the run's first episode, and the first of each environment that it goes on to play."""

    def __init__(self, pool: ActorPool, findings: Findings, stats: RunStats) -> None:
        self._pool, self._findings, self._stats = pool, findings, stats
        self._waiting_since = 0.0
        self._failing = set[str | None]()  # the nodes that had faults before any episode had been played
        self._references: dict[str, _Reference] = {}  # by environment, the run's first one first
        self._passed: dict[str | None, set[str]] = defaultdict(set)  # by node
        self._turns: dict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def resume(self, recorder: RecorderClient, auditor: Auditor) -> None:
        """The nodes of a resumed run must agree with those that began it."""
        groups = [number for number, spec in self._pool.specs.items() if not why_no_plain_replay(spec.group)]
        last = await recorder.read(Ledger.last_with_actions, groups) if self._pool.backend.elastic else None
        is_usable = last and not await auditor.is_from_before_a_change(last[0])
        if last and is_usable and (job := await recorder.read(Ledger.replay_job, last[0])):
            self._references[self._pool.specs[job.group].env_key] = _Reference(job)

    async def admit(self, worker: Worker, request: SampleRequest, report: SampleReport) -> None:
        """Stops the run if the report is from a node that differs. The first to report sets the standard."""
        if not (self._pool.backend.elastic and (report.rows or report.faults)):
            return
        spec, node, rows = self._pool.specs[request.group], worker.handle.node, report.rows
        if why_no_plain_replay(spec.group):
            return
        if rows and rows.traces and spec.env_key not in self._references:
            shortest = rows.table[rows.table["length"].argmin()]
            self._references[spec.env_key] = _Reference(rows.replay_job(shortest), worker, node)
            self._passed[node].add(spec.env_key)
        if not self._references:
            await self._wait_for_another_node(node)
        async with self._turns[node]:
            for key in (*list(self._references)[:1], spec.env_key):
                if key in self._references and key not in self._passed[node]:
                    await self._check(worker, self._references[key], request.work)
                    self._passed[node].add(key)

    async def _wait_for_another_node(self, node: str | None) -> None:
        """Faults would become errors, though the node may only lack a file. So the others get to play first."""
        began = self._waiting_since = self._waiting_since or time.monotonic()
        self._failing.add(node)
        while not self._references:
            others = [each for each in self._pool.workers if each.handle.node not in self._failing]
            last_steps = (self._stats.last_stepped.get(each.number, began) for each in others)
            if not others or time.monotonic() - max(began, *last_steps) > QUIET_SECONDS:
                return
            await asyncio.sleep(0.1)

    async def _check(self, worker: Worker, reference: _Reference, work: int) -> None:
        if not (difference := await self._change_on(worker, reference.job, work)):
            return
        if (first := reference.worker) and first.is_up and first.handle.node == reference.node:
            with contextlib.suppress(ActorDiedError):
                if await self._change_on(first, reference.job, work):  # then the node is not the cause
                    return
        message = await other_task_message(self._pool.backend, worker.handle.node, reference.node, difference)
        await self._findings.refuse(message)

    async def _change_on(self, worker: Worker, job: ReplayJob, work: int) -> Difference | None:
        """Rounding is none, as on another CPU or renderer."""
        await worker.ready()
        self._pool.assign(worker, job.group)
        return next((each for each in await worker.call(Actor.verify, [job], work) if each.cause == "change"), None)
