"""Clips: a set number of frames of each slot, from the steps that a trigger chooses."""

from collections.abc import Callable

from rollcast import usercode
from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.messages import ActorConfig
from rollcast.actors.video_capture import VideoCapture
from rollcast.core.errors import RunError, explain
from rollcast.core.records import Array, Clip


class ClipRecorder:
    """A `FrameSink` that makes clips. The trigger is not asked while a clip is being recorded."""

    def __init__(self, config: ActorConfig, first_slot: int = 0, first_step: int = 0) -> None:
        """A shard of a vector environment says where its slots lie in the whole, and how many steps that has taken."""
        self._videos, self._camera, self._first_slot = config.settings.videos, config.camera, first_slot
        self._frame_every = config.settings.frames.frame_every
        period, code = self._videos.clip_when, config.scoring.clip_function
        self._trigger = usercode.resolve(code) if code else lambda step: step % period == 0
        self._step = first_step - 1
        self._began: int | None = None  # the step at which the current clip began
        self._captures: dict[int, VideoCapture] = {}  # by slot
        self._finished: list[Clip] = []

    def tick(self) -> None:
        self._step += 1
        if self._began is not None and self._step >= self._began + self._videos.clip_length * self._frame_every:
            self.finish()
        try:
            if self._began is None and self._trigger(self._step):
                self._began = self._step
        except Exception as error:
            raise RunError(f"--clip-when failed at step {self._step}:\n{explain(error)}") from None

    def offer(self, batch: EnvBatch, slot: int, frame: Callable[[], Array]) -> None:
        slot_in_run = self._first_slot + slot
        is_due = self._began is not None and (self._step - self._began) % self._frame_every == 0
        if is_due and self._videos.slot in (None, slot_in_run):
            if slot_in_run not in self._captures:
                self._captures[slot_in_run] = VideoCapture(self._camera, batch, slot)
            if self._captures[slot_in_run].frames < self._videos.clip_length:
                self._captures[slot_in_run].add(frame)

    def finish(self) -> None:
        if self._began is not None:
            self._finished.append(Clip(self._began, {slot: each.finish() for slot, each in self._captures.items()}))
        self._began, self._captures = None, {}

    def take_clips(self) -> list[Clip]:
        finished, self._finished = self._finished, []
        return finished
