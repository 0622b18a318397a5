"""The caller's side of the recorder. A recorder that dies is replaced by one that carries on from the ledger."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from rollcast.core.settings import Settings
from rollcast.recording.ledger import Ledger
from rollcast.recording.recorder import Recorder
from rollcast.runtime.backend import Backend, Needs
from rollcast.runtime.supervisor import ActorDiedError, SupervisedActor

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("rollcast")
GIVING_UP = "The recorder keeps dying. Check this machine's memory, then continue with --resume."


class RecorderClient:
    """Every call to the recorder is safe to repeat, so one that a dead recorder left unanswered is made again."""

    def __init__(self, backend: Backend) -> None:
        self._actor = SupervisedActor(backend, Recorder, (), Needs(beside_caller=True), GIVING_UP)
        self._deaths_logged = 0

    def open(self, folder: Path, settings: Settings) -> None:
        self._actor.configure(Recorder.open, folder, settings.plain())

    async def call(self, method: Callable[Concatenate[Recorder, P], T], /, *args: P.args, **keywords: P.kwargs) -> T:
        while True:
            try:
                return await self._actor.call(method, *args, **keywords)
            except ActorDiedError:
                if self._deaths_logged < self._actor.deaths:
                    self._deaths_logged = self._actor.deaths
                    log.warning("The recorder died. A new one carries on from the ledger.")

    async def read(self, query: Callable[Concatenate[Ledger, P], T], /, *args: P.args, **_: P.kwargs) -> T:
        """Calls a method of the recorder's ledger, such as `Ledger.totals`."""
        result: T = await self.call(Recorder.read, query, *args)
        return result

    async def close(self) -> None:
        await self._actor.close()
