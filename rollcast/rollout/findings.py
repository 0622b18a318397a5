"""What a run finds out about itself while it plays. The run's description keeps it, so every reader sees it."""

from typing import NoReturn

from rollcast.core.errors import InputError
from rollcast.core.warnings import Warnings
from rollcast.recording.recorder import Recorder
from rollcast.rollout.recorder_client import RecorderClient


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
