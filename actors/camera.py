"""Frames for videos: where a group's come from, how they are rendered, and how they become a video."""

import functools
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollcast.actors.observer import ImageSource, env_function, last_line
from rollcast.data.groups import CaptureMethod, EnvTraits, Group, fill, uses_index
from rollcast.data.records import ALL_STEPS, Array, Video
from rollcast.data.variation import shown_values
from rollcast.envs.batch import EnvBatch
from rollcast.errors import RunError, brief
from rollcast.media.frames import blended, captioned, heat, in_a_row, is_blank, resized
from rollcast.media.video import DEFAULT_FPS, VideoWriter
from rollcast.options.settings import VideoOptions, VideoSelection
from rollcast.standalone.any_api import RAW_RETURN
from rollcast.standalone.rendering import open_viewer
from rollcast.standalone.shortcuts import SHORTCUTS, Shortcuts
from rollcast.usercode import Portable

CAPTION_WIDTH = 240  # narrower images are enlarged to hold the text
CAPTION_COLUMNS, MOST_PROMPT_LINES = 40, 3
OUTCOMES = {True: "success", False: "failure"}
# Of 255, on average, in a video's first frame. That leaves room, up to 4, for later frames and for what encoding loses.
MOST_LEVELS, MOST_LEVELS_IF_SMALL = 2.5, 1.5
SMALL_PIXELS = 160**2  # up to here multisampling costs little, and thin parts would vanish without it
TINY, ENLARGED = 32, 256  # pixels along the longer side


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
    has_first_frame: bool = False
    shortcuts: Shortcuts | None = None  # for all its frames, as the first one allowed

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
        sources = tuple(ImageSource.of_picture(each, options, may_import) for each in options.picture)
        hook = options.adjust_camera and env_function(options.adjust_camera, "--adjust-camera", may_import)
        return cls(options.plain(), sources, hook or None)

    def rate(self, batch: EnvBatch, slot: int) -> float:
        """Frames a second. By default a video plays in real time, whatever frames are left out."""
        return self.options.fps or (batch.frame_rate(slot) or DEFAULT_FPS) / self.options.frame_every

    def frame(
        self, batch: EnvBatch, slot: int, progress: EpisodeProgress, final: bool = False, **args: object
    ) -> Array:
        """The sources side by side, with the overlays. `args` are for `render`."""
        options = self.options
        draw = functools.partial(self._images, batch, slot, final, args)
        images = draw(progress.shortcuts, adjusts=True)
        if not progress.has_first_frame and options.video_quality == "fast" and batch.draws_in_software(slot):
            progress.shortcuts, images = _cheapest_alike(draw, [image.copy() for image in images])
        progress.has_first_frame = True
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
        return captioned(image, *_caption(batch.group_of(slot), progress)) if options.caption else image

    def lone_image(self, batch: EnvBatch, slot: int) -> Array:
        """The sources as the simulator draws them now, with a free camera aimed anew."""
        batch.reset_camera(slot)
        return in_a_row(self._images(batch, slot, True, {}, None, adjusts=True)).copy()

    def _images(
        self,
        batch: EnvBatch,
        slot: int,
        final: bool,
        args: dict[str, Any],
        shortcuts: Shortcuts | None,
        adjusts: bool = False,
    ) -> list[Array]:
        images = []
        for source in self.sources:
            source.check_gl(batch.env(slot))
        with batch.while_rendering(slot, shortcuts=shortcuts):
            if adjusts:
                self._adjust(batch, slot)
            for source in self.sources:
                for image in source.read(batch, slot, final, args):
                    images.append(image.copy() if len(self.sources) > 1 else image)  # buffers may be shared
        return images

    def _adjust(self, batch: EnvBatch, slot: int) -> None:
        if self.hook:
            try:
                open_viewer(batch.env(slot))
                batch.call_on_env(slot, self.hook, wants_result=False)
            except Exception as error:
                raise RunError(f"--adjust-camera failed with {last_line(error)}.") from error


def _cheapest_alike(
    draw: Callable[[Shortcuts], list[Array]], full: list[Array]
) -> tuple[Shortcuts | None, list[Array]]:
    is_small = all(image[..., 0].size <= SMALL_PIXELS for image in full)
    for shortcuts in (each._replace(multisampling=is_small) for each in SHORTCUTS):
        images = draw(shortcuts)
        gaps = [np.abs(image.astype(np.int16) - own).mean() for image, own in zip(images, full, strict=True)]
        if max(gaps) <= (MOST_LEVELS_IF_SMALL if is_small else MOST_LEVELS):
            return shortcuts, images
    return None, full


def _caption(group: Group, progress: EpisodeProgress) -> list[str]:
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


def _enlarged_if_tiny(image: Array) -> Array:
    """These formats keep one colour for four pixels, and in a tiny image each pixel is an object."""
    side = max(image.shape[:2])
    return resized(image, image.shape[1] * 2 * (ENLARGED // side // 2)) if side < TINY else image


class VideoCapture:
    """Encodes frames into a video. It never raises: a failure becomes its `problem`, and the episode goes on."""

    def __init__(self, camera: Camera, batch: EnvBatch, slot: int) -> None:
        self._writer = VideoWriter(camera.rate(batch, slot), camera.options.video_format)
        self._may_enlarge = camera.options.video_format in ("mp4", "avi") and not camera.options.size
        self.problem, self.seconds = "", 0.0

    @property
    def frames(self) -> int:
        return self._writer.frames

    def add(self, frame: Callable[[], Array]) -> None:
        if not self.problem:
            began = time.perf_counter()
            try:
                self._writer.add(_enlarged_if_tiny(frame()) if self._may_enlarge else frame())
            except Exception as error:
                self.problem = brief(error)
            self.seconds += time.perf_counter() - began

    def finish(self, episode: int = 0, blank: bool = False) -> Video:
        try:
            if not self.problem:
                return Video(episode, self._writer.finish(), frames=self.frames, seconds=self.seconds, blank=blank)
        except Exception as error:
            self.problem = brief(error)
        finally:
            self.discard()
        return Video(episode, problem=self.problem)

    def discard(self) -> None:
        self._writer.discard()


def record_video(
    batch: EnvBatch,
    slot: int,
    camera: Camera,
    progress: EpisodeProgress,
    states: Iterator[None],
    maps: Array | None,
    part: range,
) -> Video:
    """Draws the slot whenever `states` pauses at a step of the part.

    Every part also draws the episode's first frame, which aims the camera and chooses the shortcuts.
    """
    capture: VideoCapture | None = None
    edges: dict[str, Array] = {}

    def draw(edge: str = "") -> Array:
        image = camera.frame(batch, slot, progress)
        if edge and edge not in edges and part != ALL_STEPS:
            edges[edge] = image.copy()
        return image

    try:
        for _ in states:
            capture = capture or VideoCapture(camera, batch, slot)
            if maps is not None:
                progress.map = maps[min(progress.step, len(maps) - 1)]
            if progress.step in part:
                capture.add(lambda: draw("first_frame"))
            elif not progress.step:
                draw()
            elif progress.step >= part.stop and "next_frame" not in edges:
                draw("next_frame")
            if capture.problem:
                break
        assert capture
        video = capture.finish(progress.episode, progress.blank)
        return replace(video, first_frame=edges.get("first_frame"), next_frame=edges.get("next_frame"))
    finally:
        if capture:
            capture.discard()


@dataclass(frozen=True)
class CapturePlan:
    """How a group's videos are made."""

    method: CaptureMethod
    records_live: bool  # episodes are rendered as they play
    saves_states: bool  # or their states are kept, to draw the winners from
    checks_states: bool  # by the last frame of each episode that may win, which is drawn as it ends
    records_clips: bool
    may_switch_to_live: bool  # should a replay turn out to differ from its episode

    @property
    def renders_episodes(self) -> bool:
        return self.records_live or self.checks_states


def plan_capture(group: Group, videos: VideoSelection) -> CapturePlan:
    """A group that has a method keeps it: it is resumed, or has switched to live capture."""
    method = group.capture or _choose_method(group.traits, videos)
    can_render = not group.traits.render_problem
    saves_states = method == "states" and videos.wants_episode_videos
    return CapturePlan(
        method,
        records_live=can_render and method == "live" and videos.wants_episode_videos,
        saves_states=saves_states,
        checks_states=saves_states and group.traits.draws_from_states != "whole",
        records_clips=can_render and videos.clip_when is not None,
        may_switch_to_live=videos.capture == "auto" and group.seeded and not group.in_order,
    )


def side_by_side(group: Group, videos: VideoSelection) -> Group:
    """A group in order as training plays it: in parallel, and so with episodes that no replay can rebuild."""
    traits = replace(group.traits, replay_problem=group.traits.replay_problem or "an episode depends on earlier ones")
    if traits.order == "policy":
        return replace(group, in_order=False)
    capture = group.capture if traits.order == "statistics" else _choose_method(traits, videos)
    return replace(group, in_order=False, traits=traits, capture=capture)


def _choose_method(traits: EnvTraits, videos: VideoSelection) -> CaptureMethod:
    if videos.capture == "live":
        return "live"
    if replay_lacks_policy_draws(traits) or (videos.capture == "auto" and traits.replay_problem):
        return "states" if traits.draws_from_states and not traits.order else "live"
    return "fresh" if traits.fresh else "reuse"


def may_draw_from_states(group: Group, videos: VideoSelection) -> bool:
    """For a group that does not replay: whether that is worth a trial."""
    needs_its_copy = group.traits.order or group.traits.caveat == "copies"  # which drawing may close
    has_untried_values = group.varied or uses_index([group.env_args, group.options])
    wants_videos = videos.capture == "auto" and videos.wants_episode_videos and not group.traits.render_problem
    return wants_videos and not (needs_its_copy or has_untried_values)


def replay_lacks_policy_draws(traits: EnvTraits) -> bool:
    """Whether policy and environment take turns at one stream of random numbers, which a replay cannot follow."""
    return traits.policy_shares_stream and traits.steps_draw_globally
