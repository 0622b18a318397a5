"""The caller's side of the recorder. A recorder that dies is replaced by one that carries on from the ledger."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, NoReturn, ParamSpec, TypeVar

from rollcast.data.records import Rows
from rollcast.data.warnings import Warnings
from rollcast.errors import InputError
from rollcast.options.settings import Settings
from rollcast.recording.ledger import Ledger
from rollcast.recording.recorder import Recorder, VideoRequest
from rollcast.runtime.backend import Backend, Needs
from rollcast.runtime.supervisor import ActorDiedError, SupervisedActor
from rollcast.runtime.tasks import Signal

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("rollcast")
GIVING_UP = "The recorder keeps dying. Check this machine's memory, then continue with --resume."
CALLS_TO_RECORD = 2  # in flight: one that the recorder works on, and its next


@dataclass(eq=False)
class _Report:
    """Rows on their way to the recorder."""

    rows: Rows
    wanted_videos: list[VideoRequest] | None = None  # its answer
    is_given_up: bool = False  # nobody waits for that any more


class RecorderClient:
    """Calls the recorder. Every call is safe to repeat, so one that a dead recorder left unanswered is made again."""

    def __init__(self, backend: Backend) -> None:
        self._actor = SupervisedActor(backend, Recorder, (), Needs(beside_caller=True), GIVING_UP)
        self._deaths_logged = 0
        self._waiting: list[_Report] = []
        self._calls_to_record = asyncio.Semaphore(CALLS_TO_RECORD)
        self._answered = Signal()

    def open(self, folder: Path, settings: Settings) -> None:
        self._opening = folder, settings.plain()
        self._actor.configure(Recorder.open, *self._opening)

    def move_to(self, backend: Backend) -> None:
        """For when the recorder's own back end is lost."""
        self._actor = SupervisedActor(backend, Recorder, (), Needs(beside_caller=True), GIVING_UP)
        self._actor.configure(Recorder.open, *self._opening)

    async def call(self, method: Callable[Concatenate[Recorder, P], T], /, *args: P.args, **keywords: P.kwargs) -> T:
        while True:
            try:
                return await self._actor.call(method, *args, **keywords)
            except ActorDiedError:
                if self._deaths_logged < self._actor.deaths:
                    self._deaths_logged = self._actor.deaths
                    log.warning("The recorder died. A new one carries on from the ledger.")

    async def record(self, rows: Rows) -> list[VideoRequest]:
        """Reports that wait for a busy recorder go to it together, and share one write to the disk."""
        self._waiting.append(own := _Report(rows))
        try:
            while own.wanted_videos is None:
                if own not in self._waiting:  # it is in another task's call, which may fail and put it back
                    await self._answered.wait()
                    continue
                async with self._calls_to_record:
                    if own in self._waiting:
                        await self._record_waiting()
            return own.wanted_videos
        finally:
            own.is_given_up = True

    async def _record_waiting(self) -> None:
        reports = [each for each in self._waiting if not each.is_given_up]
        self._waiting = []
        try:
            wanted = await self.call(Recorder.record, *(report.rows for report in reports))
        except BaseException:
            self._waiting += reports
            raise
        else:
            for report in reports:
                report.wanted_videos = wanted
        finally:
            self._answered.notify()

    async def read(self, query: Callable[Concatenate[Ledger, P], T], /, *args: P.args, **_: P.kwargs) -> T:
        """Calls a method of the recorder's ledger, such as `Ledger.totals`."""
        result: T = await self.call(Recorder.read, query, *args)
        return result

    async def close(self) -> None:
        await self._actor.close()


class Findings:
    """Stores warnings, and the refusal that leaves a run without results."""

    def __init__(self, recorder: RecorderClient, warnings: Warnings) -> None:
        self._recorder, self.warnings, self._stored = recorder, warnings, list[str]()

    async def warn(self, text: str) -> None:
        self.warnings.add(text)
        await self.store_warnings()

    async def store_warnings(self) -> None:
        if (kept := self.warnings.kept()) != self._stored:
            self._stored = kept
            await self._recorder.call(Recorder.note, {"warnings": kept})

    async def refuse(self, text: str) -> NoReturn:
        await self._recorder.call(Recorder.note, {"refusal": text})
        raise InputError(text)

    async def check_success_rule(self, least_episodes: int = 1) -> None:
        """Refuses the run if a group with so many episodes shows that its success key means "still alive"."""
        if refusal := await self._recorder.call(Recorder.refusal, least_episodes):
            await self.refuse(refusal)
