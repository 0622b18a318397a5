"""The caller's line to the recorder, which is started anew from the ledger if it dies."""

import logging
from pathlib import Path
from typing import Any

from rollcast.core.errors import RunError
from rollcast.core.settings import Settings
from rollcast.recording.recorder import Recorder
from rollcast.runtime.backend import Backend, LostError, Needs

log = logging.getLogger("rollcast")
DEATHS_PER_CALL = 6


class RecorderClient:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._opening: tuple[Path, Settings] | None = None
        self._spawn()

    def _spawn(self) -> None:
        self._handle = self._backend.spawn(Recorder, (), Needs(beside_caller=True))
        self._opened = self._handle.call("open", *self._opening)[0] if self._opening else None

    def open(self, folder: Path, settings: Settings) -> None:
        self._opening = folder, settings.plain()
        self._opened = self._handle.call("open", *self._opening)[0]

    async def ask(self, method: str, *args: Any) -> Any:
        """Every call may be repeated, so one that a dead recorder left unanswered is made again."""
        for _ in range(DEATHS_PER_CALL):
            handle, opened = self._handle, self._opened
            try:
                if opened is not None:
                    await handle.ready()
                    await handle.get(opened)
                    if handle is self._handle:
                        self._opened = None
                return await handle.ask(method, *args)
            except LostError:
                if handle is self._handle:
                    log.warning("The recorder died. A new one carries on from the ledger.")
                    self._spawn()
                    await handle.crash_log()
        raise RunError("The recorder keeps dying. Check this machine's memory, then continue with --resume.")

    async def close(self) -> None:
        await self._handle.close()
