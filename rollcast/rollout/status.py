"""status.json: how a run is going, for whoever views it meanwhile."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import Any

from rollcast.recording.folder import STATUS, write_json
from rollcast.rollout.pool import Worker
from rollcast.rollout.tally import Tally
from rollcast.runtime.backend import Backend

MOST_POINTS, QUIET_SECONDS = 160, 5


class Status:
    def __init__(self, backend: Backend, folder: Path, tally: Tally) -> None:
        self._backend, self._folder, self._tally = backend, folder, tally
        self._history: list[tuple[float, int]] = [(0.0, 0)]  # seconds and steps, thinned as it grows
        self._spacing = 2.0
        self._addresses: dict[str | None, str] = {None: ""}

    async def write(self, workers: list[Worker]) -> None:
        tally, nodes = self._tally, {worker.handle.node for worker in workers}
        if self._backend.elastic and nodes - self._addresses.keys():
            self._addresses |= dict.fromkeys(nodes, "") | await asyncio.to_thread(self._backend.nodes)
        if (seconds := tally.playing_seconds) - self._history[-1][0] >= self._spacing:
            self._history.append((round(seconds, 3), tally.played_steps))
        if len(self._history) > MOST_POINTS:
            self._history, self._spacing = self._history[::2], 2 * self._spacing
        status = {name: getattr(tally, name) for name in ("episodes", "steps", "wanted_episodes", "wanted_steps")}
        status |= tally.facts() | {"mean_return": tally.returns / tally.episodes if tally.episodes else None}
        status |= {"time": time.time(), "history": self._history, "actors": list(map(self._actor, workers))}
        with contextlib.suppress(OSError):  # the recorder tells of a full disk
            write_json(self._folder / STATUS, status, durable=False)

    def _actor(self, worker: Worker) -> dict[str, Any]:
        own = self._tally.actors[worker.number]
        state = "playing" if time.monotonic() - own.heard < QUIET_SECONDS else "waiting"
        return {
            "worker": worker.number,
            "state": "starting" if not worker.is_up else "rendering" if self._tally.wanted_videos else state,
            "node": self._addresses.get(worker.handle.node, "") if self._backend.elastic else "local",
            "episodes": own.episodes,
            "steps": own.steps,
            "deaths": worker.deaths,
        }
