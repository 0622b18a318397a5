"""Keeps a run's plots current, for a small share of its time."""

import asyncio
import logging
import time
from pathlib import Path

from rollcast.core.errors import RollcastError, brief
from rollcast.recording.reporter import Reporter
from rollcast.rollout.tally import Tally
from rollcast.runtime.backend import Backend, Handle, LostError, Needs

log = logging.getLogger("rollcast")
REST = 20  # times as long as the drawing took


class Reporting:
    def __init__(self, backend: Backend, folder: Path, tally: Tally) -> None:
        self._backend, self._folder, self._tally = backend, folder, tally
        self._handle: Handle | None = None  # started when first needed: most runs have nothing to plot
        self._drawn = 0

    async def keep_current(self, interval: float) -> None:
        pause = interval
        while True:
            await asyncio.sleep(pause)
            began, warm = time.monotonic(), self._handle is not None
            await self.draw()
            pause = max(interval, warm * REST * (time.monotonic() - began))

    async def draw(self) -> None:
        episodes = self._tally.episodes
        if self._tally.has_success and episodes != self._drawn:
            self._handle = self._handle or self._backend.spawn(Reporter, (), Needs(beside_caller=True))
            try:
                await self._handle.ask("draw_plots", self._folder)
                self._drawn = episodes
            except (LostError, RollcastError, OSError) as error:  # the records matter more
                log.warning(f"The failure plots could not be drawn: {brief(error).splitlines()[-1]}")
                await self.close()

    async def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle:
            await handle.close()
