"""Keeps a run's plots, page and TensorBoard videos current, for a small share of its time."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from rollcast.data.warnings import Warnings
from rollcast.errors import brief
from rollcast.recording.recorder import Recorder
from rollcast.recording.run_folder import PAGE
from rollcast.recording.tensorboard import BestVideos
from rollcast.report.reporter import Reporter
from rollcast.rollout.progress import RunStats
from rollcast.rollout.recorder_client import RecorderClient
from rollcast.runtime.backend import Backend, Needs
from rollcast.runtime.supervisor import SupervisedActor

PAUSE_FACTOR = 20  # the pause is this many times as long as the drawing took
FIRST_PAGE_SECONDS = 1  # so that even a run that is killed early has one


async def prepare_first_page(is_varied: bool) -> None:
    """Its imports and templates take half a second, which is best spent while the caller waits for its actors."""

    def prepare() -> None:
        import scipy.special  # for the intervals

        if is_varied:
            import scipy.stats  # noqa: F401 - for the values

        from rollcast.report.pages import load_templates

        load_templates()

    with contextlib.suppress(Exception):  # the error is reported when the page is written
        await asyncio.to_thread(prepare)


class Reporting:
    """Makes the plots, the page and TensorBoard's videos for the recorder. A failure is only a warning."""

    def __init__(
        self, backend: Backend, recorder: RecorderClient, folder: Path, stats: RunStats, warnings: Warnings
    ) -> None:
        self._recorder = recorder
        self._backend, self._folder, self._stats, self._warnings = backend, folder, stats, warnings
        # It is started when first needed, since most runs have nothing to plot.
        self._reporter: SupervisedActor[Reporter] | None = None
        self._drawn = 0
        self._videos = BestVideos(folder)

    async def keep_current(self, interval: float) -> None:
        await asyncio.sleep(FIRST_PAGE_SECONDS)
        await self.write_page()
        pause = interval
        while True:
            await asyncio.sleep(pause)
            began = time.monotonic()
            starts_reporter = self._reporter is None and self._stats.has_success
            await self.draw()
            await self.write_page()
            pause = interval if starts_reporter else max(interval, PAUSE_FACTOR * (time.monotonic() - began))

    async def draw(self) -> None:
        episodes = self._stats.episodes
        if self._stats.has_success and episodes != self._drawn:
            needs = Needs(beside_caller=True)
            self._reporter = self._reporter or SupervisedActor(
                self._backend, Reporter, (), needs, "The process that draws them keeps dying."
            )
            try:
                plots = await self._reporter.call(Reporter.draw_plots, self._folder)
            except Exception as error:
                self._warnings.add(f"The failure plots could not be drawn: {brief(error).splitlines()[-1]}")
                await self.close()
            else:
                await self._write("The failure plots", lambda: plots)
                self._drawn = episodes
        await self._write("TensorBoard's videos", lambda: self._videos.new_file(self._stats.steps))

    async def write_page(self) -> None:
        def make() -> dict[str, bytes]:
            from rollcast.report.pages import run_page  # slow to import

            page, self._stats.estimates = run_page(self._folder)
            return {PAGE: page}

        await self._write("The page", make)

    async def _write(self, what: str, make: Callable[[], dict[str, bytes]]) -> None:
        try:
            by_path = await asyncio.to_thread(make)
        except Exception as error:
            problem = brief(error)
        else:
            problem = await self._recorder.call(Recorder.store_derived, by_path) if by_path else ""
        if problem:
            self._warnings.add(f"{what} could not be written: {problem}")

    async def close(self) -> None:
        reporter, self._reporter = self._reporter, None
        if reporter:
            await reporter.close()
