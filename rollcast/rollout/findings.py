"""What a run finds out about itself while it plays. The run's description keeps it, so every reader sees it."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from rollcast.core.errors import InputError
from rollcast.recording.recorder import Recorder
from rollcast.rollout.recorder_client import RecorderClient

log = logging.getLogger("rollcast")
MOST_WARNINGS = 50


class Findings:
    """Stores warnings, and the refusal that leaves a run without results."""

    def __init__(self, recorder: RecorderClient, description: Mapping[str, Any]) -> None:
        self._recorder, self._warnings = recorder, dict.fromkeys(description.get("warnings", ()))

    async def warn(self, text: str) -> None:
        if text not in self._warnings:
            log.warning(text)
            await self.keep([text])

    async def keep(self, warnings: Iterable[str]) -> None:
        """For warnings that have been logged already."""
        if new := [text for text in warnings if text not in self._warnings]:
            self._warnings |= dict.fromkeys(new)
            await self._recorder.call(Recorder.note, {"warnings": list(self._warnings)[:MOST_WARNINGS]})

    async def refuse(self, text: str) -> NoReturn:
        await self._recorder.call(Recorder.note, {"refusal": text})
        raise InputError(text)

    async def check_success_rule(self, least_episodes: int = 1) -> None:
        """Refuses the run if a group with so many episodes shows that its success key means "still alive"."""
        if refusal := await self._recorder.call(Recorder.refusal, least_episodes):
            await self.refuse(refusal)
