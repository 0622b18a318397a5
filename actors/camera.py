"""Renders frames of environments, as the user wants them, without changing their episodes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from rollcast import usercode
from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.watchdog import watchdog
from rollcast.core.errors import InputError, RunError, brief
from rollcast.core.paths import lookup
from rollcast.core.records import Array
from rollcast.core.video_options import VideoOptions
from rollcast.envs.headless import GL_ADVICE, draw_camera, lacks_gl, open_viewer, uses_mujoco
from rollcast.envs.raw_score import RAW_RETURN
from rollcast.media.frames import CHANNELS, in_a_row, is_blank, resized, to_rgb
from rollcast.media.overlays import blended, captioned, heat
from rollcast.media.video import DEFAULT_FPS
from rollcast.usercode import Portable

CAPTION_WIDTH = 240  # narrower pictures are enlarged to hold the text


class ImageSource(NamedTuple):
    """One of the user's --picture options."""

    kind: Literal["render", "obs", "camera", "function"]
    value: Any  # arguments, a path, a name or code


@dataclass(slots=True)
class EpisodeProgress:
    """Where an episode stands, for overlays."""

    episode: int = 0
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
    def from_options(cls, options: VideoOptions) -> "Camera":
        sources = tuple(_source(each, options.render_args) for each in options.picture)
        hook = options.adjust_camera and usercode.function(options.adjust_camera, "--adjust-camera", "the environment")
        return cls(options.plain(), sources, hook or None)

    @functools.cached_property
    def _resolve(self) -> Callable[[str], Any]:
        return functools.cache(usercode.load)  # loading reads the file

    def _call(self, code: str | Portable, env: Any) -> Any:
        return (code.value if isinstance(code, Portable) else self._resolve(code))(env)

    def rate(self, batch: EnvBatch, slot: int) -> float:
        """Frames a second. By default a video plays in real time, whatever frames are left out."""
        return self.options.fps or (batch.frame_rate(slot) or DEFAULT_FPS) / self.options.frame_every

    def frame(self, batch: EnvBatch, slot: int, progress: EpisodeProgress, final: bool = False, **args: Any) -> Array:
        """The sources side by side, with the overlays. `args` are for `render`."""
        options, pictures = self.options, self._images(batch, slot, final, args)
        progress.blank = progress.blank and all(map(is_blank, pictures))
        if progress.map is not None and options.overlay_style == "blend":
            pictures[0] = blended(pictures[0], heat(progress.map, pictures[0]))
        elif progress.map is not None:
            pictures.append(heat(progress.map, pictures[0]))
        picture = in_a_row(pictures)
        if options.size:
            picture = resized(picture, *options.size)
        elif options.caption:
            picture = resized(picture, picture.shape[1] * -(-CAPTION_WIDTH // picture.shape[1]))
        if not options.caption:
            return picture
        place, score = f"episode {progress.episode}  step {progress.step}", f"reward {progress.reward:.2f}"
        return captioned(picture, place, f"{score}  return {progress.total:.2f}")

    def _images(self, batch: EnvBatch, slot: int, final: bool, args: dict[str, Any]) -> list[Array]:
        env, source = batch.env(slot), self.sources[0]
        watchdog.beats += 1
        if lacks_gl(env) and any(each.kind in ("render", "camera") for each in self.sources):
            raise RunError(GL_ADVICE)
        try:
            with batch.while_rendering(slot):
                self._adjust(env)
                pictures = []
                for source in self.sources:
                    for each in _listed(self._draw(source, batch, slot, final, args)):
                        picture = to_rgb(each, self.options.bgr, self.options.pixel_range)
                        pictures.append(picture.copy() if len(self.sources) > 1 else picture)  # buffers may be shared
            return pictures
        except NotImplementedError:
            raise RunError("The environment has no render(). Give it one that returns an RGB array.") from None
        except RunError:
            raise
        except Exception as error:
            raise RunError(_failure(source, env, error)) from error

    def _adjust(self, env: Any) -> None:
        if self.hook:
            open_viewer(env)
            try:
                self._call(self.hook, env)
            except Exception as error:
                raise RunError(f"--adjust-camera failed with {brief(error)}.") from error

    def _draw(self, source: ImageSource, batch: EnvBatch, slot: int, final: bool, args: dict[str, Any]) -> Any:
        if source.kind == "render":
            return batch.render(slot, final, source.value.value | args)
        if source.kind == "camera":
            return draw_camera(batch.env(slot), source.value)
        if source.kind == "function":
            return self._call(source.value, batch.env(slot))
        layout = batch.observation_layout
        found = lookup(layout.split(batch.observations[slot : slot + 1])[0], source.value)
        if not isinstance(found, np.ndarray):
            raise RunError(f"The observation has no picture at {source.value!r}. It has: {', '.join(layout.leaves)}.")
        stacked = found.ndim == 4 or (found.ndim == 3 and len(found) != 3 and found.shape[2] not in CHANNELS)
        return found[-1] if stacked else found


def _listed(drawn: Any) -> Sequence[Any]:
    """The pictures in what a source gave: a list of several, or one, which may itself be nested lists of numbers."""
    several = isinstance(drawn, list | tuple) and drawn and not isinstance(drawn[0], list | tuple)
    is_one_image_as_lists = several and np.ndim(drawn[0]) == 1
    return drawn if several and not is_one_image_as_lists else [drawn]


def _source(choice: Any, render_args: Mapping[str, Any]) -> ImageSource:
    if isinstance(choice, Mapping) or choice == "render":
        return ImageSource("render", Portable({**render_args, **(choice if isinstance(choice, Mapping) else {})}))
    if isinstance(choice, str) and choice.startswith(("obs:", "camera:")):
        kind: Any = choice.partition(":")[0]
        return ImageSource(kind, choice.partition(":")[2])
    if not (callable(choice) or (isinstance(choice, str) and usercode.is_reference(choice))):
        raise InputError(
            f"--picture takes render, obs:PATH, camera:NAME, a dict of render()'s arguments, or file.py:function; "
            f"not {choice!r}."
        )
    return ImageSource("function", usercode.function(choice, "--picture", "the environment"))


def _failure(source: ImageSource, env: Any, error: Exception) -> str:
    if source.kind == "function":
        return f"The function given as --picture failed with {brief(error)}."
    if isinstance(error, TypeError) and "keyword argument" in str(error):
        return f"render() failed with {brief(error)}. Gymnasium's own environments take such settings as --env-arg."
    advice = f" {GL_ADVICE}" if uses_mujoco(env) else ""
    return f"render() failed with {brief(error)}.{advice}"
