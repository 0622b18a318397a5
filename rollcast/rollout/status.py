"""status.json: how a run is going, for whoever views it meanwhile."""

import asyncio
import math
import time
from typing import Any

from rollcast.recording.recorder import Recorder
from rollcast.recording.run_folder import STATUS, json_bytes
from rollcast.rollout.recorder_client import RecorderClient
from rollcast.rollout.stats import RunStats
from rollcast.runtime.backend import Backend
from rollcast.runtime.supervisor import SupervisedActor

MOST_POINTS, QUIET_SECONDS = 160, 5


class StatusFile:
    """Writes the run's totals, its history of steps and each worker's state."""

    def __init__(
        self, backend: Backend, recorder: RecorderClient, stats: RunStats, workers: list[SupervisedActor[Any]]
    ) -> None:
        self._backend, self._recorder, self._stats, self.workers = backend, recorder, stats, workers
        self._history: list[tuple[float, int]] = [(0.0, 0)]  # seconds and steps, thinned as it grows
        self._spacing = 2.0
        self._addresses: dict[str | None, str] = {None: ""}

    async def keep_current(self) -> None:
        while True:
            await self.write()
            await asyncio.sleep(1)

    async def write(self) -> None:
        stats, nodes = self._stats, {worker.handle.node for worker in self.workers}
        if self._backend.elastic and nodes - self._addresses.keys():
            self._addresses |= dict.fromkeys(nodes, "") | await asyncio.to_thread(self._backend.nodes)
        if (seconds := stats.playing_seconds) - self._history[-1][0] >= self._spacing:
            self._history.append((round(seconds, 3), stats.worker_steps.total()))
        if len(self._history) > MOST_POINTS:
            self._history, self._spacing = self._history[::2], 2 * self._spacing
        status = {
            name: getattr(stats, name) for name in ("episodes", "errors", "steps", "wanted_episodes", "wanted_steps")
        }
        status |= stats.facts() | stats.running_estimates()
        status |= {"time": time.time(), "history": self._history, "actors": list(map(self._actor, self.workers))}
        await self._recorder.call(Recorder.store_derived, {STATUS: json_bytes(status)})

    def _actor(self, worker: SupervisedActor[Any]) -> dict[str, Any]:
        stats, number = self._stats, worker.number
        state = "playing" if time.monotonic() - stats.last_stepped.get(number, -math.inf) < QUIET_SECONDS else "waiting"
        return {
            "worker": number,
            "state": "starting" if not worker.is_up else "rendering" if stats.wanted_videos else state,
            "node": self._addresses.get(worker.handle.node, "") if self._backend.elastic else "local",
            "episodes": stats.worker_episodes[number],
            "steps": stats.worker_steps[number],
            "deaths": worker.deaths,
        }
