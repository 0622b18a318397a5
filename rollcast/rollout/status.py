"""status.json: how a run is going, for whoever views it meanwhile."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import Any

from rollcast.recording.run_folder import STATUS, write_json
from rollcast.rollout.pool import Worker
from rollcast.rollout.stats import RunStats
from rollcast.runtime.backend import Backend

MOST_POINTS, QUIET_SECONDS = 160, 5


class Status:
    def __init__(self, backend: Backend, folder: Path, stats: RunStats) -> None:
        self._backend, self._folder, self._stats = backend, folder, stats
        self._history: list[tuple[float, int]] = [(0.0, 0)]  # seconds and steps, thinned as it grows
        self._spacing = 2.0
        self._addresses: dict[str | None, str] = {None: ""}

    async def write(self, workers: list[Worker]) -> None:
        stats, nodes = self._stats, {worker.handle.node for worker in workers}
        if self._backend.elastic and nodes - self._addresses.keys():
            self._addresses |= dict.fromkeys(nodes, "") | await asyncio.to_thread(self._backend.nodes)
        if (seconds := stats.playing_seconds) - self._history[-1][0] >= self._spacing:
            self._history.append((round(seconds, 3), stats.played_steps))
        if len(self._history) > MOST_POINTS:
            self._history, self._spacing = self._history[::2], 2 * self._spacing
        status = {name: getattr(stats, name) for name in ("episodes", "steps", "wanted_episodes", "wanted_steps")}
        status |= stats.facts() | {"mean_return": stats.returns / stats.episodes if stats.episodes else None}
        status |= {"time": time.time(), "history": self._history, "actors": list(map(self._actor, workers))}
        with contextlib.suppress(OSError):  # the recorder tells of a full disk
            write_json(self._folder / STATUS, status, durable=False)

    def _actor(self, worker: Worker) -> dict[str, Any]:
        own = self._stats.actors[worker.number]
        state = "playing" if time.monotonic() - own.heard < QUIET_SECONDS else "waiting"
        return {
            "worker": worker.number,
            "state": "starting" if not worker.is_up else "rendering" if self._stats.wanted_videos else state,
            "node": self._addresses.get(worker.handle.node, "") if self._backend.elastic else "local",
            "episodes": own.episodes,
            "steps": own.steps,
            "deaths": worker.deaths,
        }
