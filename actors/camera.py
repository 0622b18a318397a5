"""Renders frames of environments, as the user wants them, without changing their episodes."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.image_sources import ImageSource, env_function, last_line
from rollcast.core.errors import RunError
from rollcast.core.records import Array
from rollcast.core.templates import fill
from rollcast.core.variation import shown_values
from rollcast.media.frames import in_a_row, is_blank, resized
from rollcast.media.overlays import blended, captioned, heat
from rollcast.media.video import DEFAULT_FPS
from rollcast.options.settings import VideoOptions
from rollcast.standalone.raw_score import RAW_RETURN
from rollcast.standalone.rendering import open_viewer
from rollcast.usercode import Portable

CAPTION_WIDTH = 240  # narrower images are enlarged to hold the text
CAPTION_COLUMNS, MOST_PROMPT_LINES = 40, 3
OUTCOMES = {True: "success", False: "failure"}


@dataclass(slots=True)
class EpisodeProgress:
    """Where an episode stands, for overlays."""

    episode: int = 0
    index: int = 0  # in its group
    success: bool | None = None  # once it is known
    step: int = 0
    reward: float = 0.0
    total: float = 0.0
    map: Array | None = None  # the policy's, for the action that it takes now
    blank: bool = True  # whether every frame so far was all black or all white

    def advance(self, reward: float, info: Mapping[str, Any]) -> None:
        self.step, self.reward, self.total = self.step + 1, reward, info.get(RAW_RETURN, self.total + reward)


@dataclass(frozen=True)
class Camera:
    """Makes a video's frames from a slot, as the user's VideoOptions say. It can be sent to actors."""

    options: VideoOptions
    sources: tuple[ImageSource, ...]
    hook: str | Portable | None

    @classmethod
    def from_options(cls, options: VideoOptions, may_import: bool = True) -> "Camera":
        """`may_import` is false under --python, where the user's functions are loaded in that interpreter."""
        sources = tuple(
            ImageSource.parse(each, "--picture", may_import, options.render_args) for each in options.picture
        )
        hook = options.adjust_camera and env_function(options.adjust_camera, "--adjust-camera", may_import)
        return cls(options.plain(), sources, hook or None)

    def rate(self, batch: EnvBatch, slot: int) -> float:
        """Frames a second. By default a video plays in real time, whatever frames are left out."""
        return self.options.fps or (batch.frame_rate(slot) or DEFAULT_FPS) / self.options.frame_every

    def frame(self, batch: EnvBatch, slot: int, progress: EpisodeProgress, final: bool = False, **args: Any) -> Array:
        """The sources side by side, with the overlays. `args` are for `render`."""
        options, images = self.options, self._images(batch, slot, final, args)
        progress.blank = progress.blank and all(map(is_blank, images))
        if progress.map is not None and options.overlay_style == "blend":
            images[0] = blended(images[0], heat(progress.map, images[0]))
        elif progress.map is not None:
            images.append(heat(progress.map, images[0]))
        image = in_a_row(images)
        if options.size:
            image = resized(image, *options.size)
        elif options.caption:
            image = resized(image, image.shape[1] * -(-CAPTION_WIDTH // image.shape[1]))
        return captioned(image, *_caption(batch, progress)) if options.caption else image

    def _images(self, batch: EnvBatch, slot: int, final: bool, args: dict[str, Any]) -> list[Array]:
        options, images = self.options, []
        for source in self.sources:
            source.check_gl(batch.env(slot))
        with batch.while_rendering(slot):
            self._adjust(batch, slot)
            for source in self.sources:
                for image in source.read(batch, slot, final, args, options.bgr, options.pixel_range):
                    images.append(image.copy() if len(self.sources) > 1 else image)  # buffers may be shared
        return images

    def _adjust(self, batch: EnvBatch, slot: int) -> None:
        if self.hook:
            try:
                open_viewer(batch.env(slot))
                batch.call_on_env(slot, self.hook, wants_result=False)
            except Exception as error:
                raise RunError(f"--adjust-camera failed with {last_line(error)}.") from error


def _caption(batch: EnvBatch, progress: EpisodeProgress) -> list[str]:
    group = batch.group
    lines = [
        f"episode {progress.episode}  step {progress.step}",
        f"reward {progress.reward:.2f}  return {progress.total:.2f}",
    ]
    outcome = "" if progress.success is None else OUTCOMES[progress.success]
    if group.case or outcome:
        lines.append(f"{group.case[:CAPTION_COLUMNS]}  {outcome}".strip())
    prompt = str(fill(group.fields.get("prompt") or "", progress.index))
    lines += textwrap.wrap(shown_values(group.variation.values_at(progress.index)), CAPTION_COLUMNS, max_lines=2)
    return lines + textwrap.wrap(prompt, CAPTION_COLUMNS, max_lines=MOST_PROMPT_LINES, placeholder=" ...")
