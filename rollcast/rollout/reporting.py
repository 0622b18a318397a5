"""Keeps a run's plots, page and TensorBoard videos current, for a small share of its time."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rollcast.core.errors import brief
from rollcast.recording.reporter import Reporter
from rollcast.recording.tensorboard import BestVideos
from rollcast.rollout.stats import RunStats
from rollcast.runtime.backend import Backend, Handle, Needs

log = logging.getLogger("rollcast")
REST = 20  # times as long as the drawing took
FIRST_PAGE_SECONDS = 1  # so that even a run that is killed early has one


class Reporting:
    def __init__(self, backend: Backend, folder: Path, stats: RunStats) -> None:
        self._backend, self._folder, self._stats = backend, folder, stats
        self._handle: Handle | None = None  # started when first needed: most runs have nothing to plot
        self._drawn = 0
        self._videos = BestVideos(folder)
        self._writing = threading.Lock()  # a cancelled task's thread works on, and must not overwrite a later page

    async def keep_current(self, interval: float) -> None:
        await asyncio.sleep(FIRST_PAGE_SECONDS)
        await self.write_page()
        pause = interval
        while True:
            await asyncio.sleep(pause)
            began, cold = time.monotonic(), self._handle is None and self._stats.has_success
            await self.draw()
            await self.write_page()
            pause = max(interval, (not cold) * REST * (time.monotonic() - began))

    async def draw(self) -> None:
        episodes = self._stats.episodes
        if self._stats.has_success and episodes != self._drawn:
            self._handle = self._handle or self._backend.spawn(Reporter, (), Needs(beside_caller=True))
            try:
                await self._handle.ask("draw_plots", self._folder)
                self._drawn = episodes
            except Exception as error:  # the records matter more
                log.warning(f"The failure plots could not be drawn: {brief(error).splitlines()[-1]}")
                await self.close()
        await self._write("TensorBoard's videos", lambda: self._videos.update(self._stats.steps))

    async def write_page(self) -> None:
        def write() -> None:
            from rollcast.recording.report.pages import write_page  # slow to import

            write_page(self._folder)

        await self._write("The page", write)

    async def _write(self, what: str, write: Callable[[], None]) -> None:
        def alone() -> None:
            with self._writing:
                write()

        try:
            await asyncio.to_thread(alone)
        except Exception as error:  # as above
            log.warning(f"{what} could not be written: {brief(error)}")

    async def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle:
            await handle.close()
