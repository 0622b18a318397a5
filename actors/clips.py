"""Clips: a set number of frames of each slot, from the steps that a trigger chooses."""

from collections.abc import Callable
from typing import Any

from rollcast import usercode
from rollcast.actors.messages import ActorConfig
from rollcast.actors.video_capture import VideoCapture
from rollcast.core.errors import RunError, explain
from rollcast.core.records import Array, Clip


class ClipRecorder:
    """Counts batch steps from 0. The trigger is not asked while a clip is being filmed."""

    def __init__(self, config: ActorConfig, first_slot: int = 0, first_step: int = 0) -> None:
        settings, self._camera, self._first_slot = config.settings, config.camera, first_slot
        self._length, self._every, self._slot = (
            settings.videos.clip_length,
            settings.frames.frame_every,
            settings.videos.slot,
        )
        period, code = settings.videos.clip_when, config.rules.clip_function
        self._trigger = usercode.resolve(code) if code else lambda step: step % period == 0
        self._step = first_step - 1
        self._began: int | None = None
        self._takes: dict[int, VideoCapture] = {}  # by slot
        self._finished: list[Clip] = []

    def tick(self) -> None:
        self._step += 1
        if self._began is not None and self._step >= self._began + self._length * self._every:
            self.finish()
        try:
            if self._began is None and self._trigger(self._step):
                self._began = self._step
        except Exception as error:
            raise RunError(f"--clip-when failed at step {self._step}:\n{explain(error)}") from None

    def offer(self, row: int, env: Any, frame: Callable[[], Array]) -> None:
        slot = self._first_slot + row
        if self._began is not None and self._slot in (None, slot) and (self._step - self._began) % self._every == 0:
            take = self._takes[slot] = self._takes.get(slot) or VideoCapture(self._camera, env)
            if take.frames < self._length:
                take.add(frame)

    def finish(self) -> None:
        if self._began is not None:
            self._finished.append(Clip(self._began, {slot: take.finish() for slot, take in self._takes.items()}))
        self._began, self._takes = None, {}

    def take(self) -> list[Clip]:
        finished, self._finished = self._finished, []
        return finished
