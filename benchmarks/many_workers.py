"""The real scheduler, dispatch and recorder, with simulated workers whose episodes take a second.

python many_workers.py [WORKERS [SECONDS]]. Ray, the network and the workers' own start are not part of it.
"""

import asyncio
import sys
import tempfile
import time
from collections import deque

import numpy as np

import rollcast
from rollcast.actors.messages import SampleReport
from rollcast.data.records import Rows, Traces, blank_table
from rollcast.rollout import session
from rollcast.runtime.backend import Handle
from rollcast.runtime.local import LocalBackend

STEPS = 200  # of an episode


class SimulatedWorker(Handle):
    """Its `sample` only waits. All other calls, such as the probe's, go to one real actor."""

    def __init__(self, real, number, width):
        self._real, self._number, self._turn = real, number, asyncio.Lock()
        self._slots, self._played = [deque() for _ in range(width)], 0.0

    def call(self, method, *args, returns=1):
        if method != "sample":
            return self._real.call(method, *args, returns=returns) if method != "set_group" else [False]
        return [asyncio.ensure_future(self._sample(*args)), None]

    async def _sample(self, request):
        async with self._turn:
            for job in (
                zip(request.jobs.episodes.tolist(), request.jobs.indices.tolist(), strict=True) if request.jobs else ()
            ):
                self._slots[job[1] % len(self._slots)].append(job)
            seconds = max(0, min(request.budget.seconds, max(map(len, self._slots)) - self._played))
            await asyncio.sleep(seconds)
            rounds, self._played = divmod(round(self._played + seconds, 9), 1)
            done = [slot.popleft() for slot in self._slots for _ in range(min(int(rounds), len(slot)))]
        rows = self._rows(request.group, done) if done else None
        return SampleReport(rows, [], [], [], STEPS * len(done), seconds, {"environment": seconds}, 0, 0.0, 0, None)

    def _rows(self, group, done):
        table = blank_table(len(done))
        table["episode"], table["index"] = np.array(done).T
        table["length"], table["time"], table["terminated"] = STEPS, time.time(), 1
        table["return"] = table["score"] = np.random.default_rng(done[0][0]).random(len(done))
        steps = np.zeros(STEPS * len(done), np.int8)
        traces = Traces(table["episode"].copy(), table["length"].copy(), steps, steps, np.zeros((len(done), 4)))
        return Rows(group, self._number, table, traces)

    async def get(self, ref):
        return await (ref if isinstance(ref, asyncio.Future) else self._real.get(ref)) if ref else None

    async def ready(self):
        pass

    async def close(self):
        pass

    async def open_channel(self):
        raise NotImplementedError


class SimulatedCluster(LocalBackend):
    is_in_process = False

    def __init__(self, workers, width):
        super().__init__()
        self._workers, self._width, self._real = workers, width, None

    def spawn(self, factory, args, needs, label):
        if not needs.hosts_environments:
            return super().spawn(factory, args, needs, label)
        self._real = self._real or super().spawn(factory, args, needs, label)
        return SimulatedWorker(self._real, args[0].worker, self._width)

    async def capacity(self, needs):
        return self._workers


def share_of_linear(workers, width, seconds):
    """From the first step to the last recorded episode."""

    async def open_backend(*args):
        return SimulatedCluster(workers, width)

    session.open_backend, episodes = open_backend, workers * width * seconds
    with tempfile.TemporaryDirectory() as folder:
        options = {"envs_per_worker": width, "best": 0, "no_audit": True, "progress": False, "out": folder}
        summary = rollcast.run("CartPole-v1", episodes=episodes, workers=workers, **options)
    assert summary.episodes == episodes
    return seconds / summary.seconds


if __name__ == "__main__":
    workers, seconds = (*map(int, sys.argv[1:]), *(2000, 60)[len(sys.argv) - 1 :])
    for width in (1, 16):
        print(
            f"{workers:,} workers of {width} slot(s): {share_of_linear(workers, width, seconds):.2f} of linear scaling"
        )
