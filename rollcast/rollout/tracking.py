"""The sinks that follow the run folder at their own pace, as trackers do. The run never waits for one."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path

from rollcast import plugins
from rollcast.analysis.results import Summary
from rollcast.data.warnings import Warnings
from rollcast.errors import InputError, brief
from rollcast.recording import run_folder as files
from rollcast.recording.recorder import Recorder
from rollcast.rollout.recorder_client import RecorderClient
from rollcast.runtime.tasks import SerialThread

log = logging.getLogger("rollcast")
INTERVAL = 15
PATIENCE_SECONDS = 30  # for one update, once the run has ended


def follows_folder(name: str) -> bool:
    return hasattr(plugins.load("sinks", name, "--track"), "update")


class Tracking:
    """Updates one of them on a thread of its own. An update that fails is made up for by the next."""

    def __init__(self, name: str) -> None:
        """Called on the program's own thread, where its active tracked run is known."""
        try:
            self._name, self._follower = name, plugins.load("sinks", name, "--track")()
        except TypeError as error:
            raise InputError(f"The sink {name} has an `update`, so it is built with no arguments: {error}") from None
        self._thread: SerialThread | None = None
        self._latest: Future[str] | None = None
        self._began = 0.0
        self._warning_start = f"{name} has not had all of this run, and --resume sends it the rest: "

    def open(self, folder: Path, recorder: RecorderClient, warnings: Warnings) -> None:
        warnings.withdraw(self._warning_start)
        self._folder, self._recorder, self._thread = folder, recorder, SerialThread(f"rollcast-{self._name}")
        self._file = f"{files.TRACKERS}/{files.safe_name(self._name)}.json"
        self._notes = files.read_json(folder / self._file)
        self._notes_to_store = files.json_bytes(self._notes)  # as of the end of an update

    def _begin_update(self, summary: Summary | None) -> Future[str]:
        def update() -> str:
            try:
                try:
                    self._follower.update(self._folder, self._notes, summary)
                finally:
                    self._notes_to_store = files.json_bytes(self._notes)
            except Exception as error:
                return brief(error).splitlines()[0][:300]
            return ""

        assert self._thread
        self._began, self._latest = time.monotonic(), self._thread.submit(update)
        return self._latest

    async def _outcome(self, update: Future[str]) -> str:
        """What went wrong, if anything."""
        while not update.done():  # noqa: ASYNC110 - the thread may outlast this loop, so it must not call into it
            await asyncio.sleep(0.05)
        await self._recorder.call(Recorder.store_derived, {self._file: self._notes_to_store})
        return update.result()

    async def keep_current(self) -> None:
        has_failed = False
        while True:
            if (problem := await self._outcome(self._begin_update(None))) and not has_failed:
                log.warning(f"{self._name} could not be updated, and is tried again later: {problem}")
            has_failed = bool(problem)
            await asyncio.sleep(INTERVAL)

    async def finish(self, summary: Summary, warnings: Warnings) -> None:
        problem = f"it gave no answer in {PATIENCE_SECONDS} s"
        with contextlib.suppress(TimeoutError):
            if self._latest and not self._latest.done():
                await asyncio.wait_for(self._outcome(self._latest), self._began + PATIENCE_SECONDS - time.monotonic())
            problem = await asyncio.wait_for(self._outcome(self._begin_update(summary)), PATIENCE_SECONDS)
        if problem:
            warnings.add(self._warning_start + problem)

    def close(self) -> None:
        if self._thread:
            self._thread.stop()


def trackings(names: Iterable[str]) -> list[Tracking]:
    return [Tracking(name) for name in dict.fromkeys(names) if follows_folder(name)]
