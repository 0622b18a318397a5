"""Images of an environment, from the sources of --picture and --observe, and observations with those added."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from rollcast import usercode
from rollcast.data.arrays import lookup
from rollcast.data.layout import Layout, Spaces
from rollcast.data.records import Array
from rollcast.envs.batch import EnvBatch
from rollcast.envs.external.process import ExternalError
from rollcast.errors import InputError, RunError, brief
from rollcast.media.frames import CHANNELS, in_a_row, padded, resized, to_rgb
from rollcast.options.checks import literal
from rollcast.options.image_edits import ImageEdits, read_edits, split_edits
from rollcast.options.settings import Settings, VideoOptions
from rollcast.runtime.watchdog import watchdog
from rollcast.standalone.rendering import GL_ADVICE, draw_camera, lacks_gl, uses_mujoco
from rollcast.usercode import Portable

OBSERVATION = "observation"  # the key under which an observation goes if it is not a dict
Images = dict[str, Array]


def env_function(choice: object, flag: str, may_import: bool) -> str | Portable:
    """A function of the environment. Without `may_import`, only the interpreter of --python may load a named one."""
    if not may_import and isinstance(choice, str) and usercode.is_reference(choice):
        return usercode.absolute(choice)
    return usercode.function(choice, flag, "the environment")


def portable_source(choice: object) -> Any:
    """The source in a form that holds in any folder, and that can be sent to actors."""
    source, edits = split_edits(choice)
    if isinstance(source, str) and usercode.is_reference(source):
        return usercode.absolute(source) + edits
    return Portable(choice) if callable(choice) else choice


@dataclass(frozen=True)
class ImageSource:
    """One source, as `parse` reads it from the user's option."""

    kind: Literal["render", "obs", "camera", "function"]
    value: Any  # arguments, a path, a name or code
    edits: ImageEdits
    flag: str  # for messages
    bgr: bool = False
    pixel_range: Sequence[float] | None = None

    @classmethod
    def of_picture(cls, choice: object, options: VideoOptions, may_import: bool) -> "ImageSource":
        """With what the options say about the environment's images."""
        source = cls.parse(choice, "--picture", may_import, options.render_args)
        return replace(source, bgr=options.bgr, pixel_range=options.pixel_range)

    @classmethod
    def parse(
        cls, choice: object, flag: str, may_import: bool, render_args: Mapping[str, object] = {}
    ) -> "ImageSource":
        if isinstance(choice, ImageSource):
            return choice
        source, text = split_edits(choice.value if isinstance(choice, Portable) else choice)
        edits = read_edits(text)
        if isinstance(source, str) and source.startswith("{"):
            source = literal(source)
        if isinstance(source, Mapping) or source == "render":
            return cls("render", Portable({**render_args, **({} if source == "render" else source)}), edits, flag)
        if isinstance(source, str) and source.startswith(("obs:", "camera:")):
            kind: Any = source.partition(":")[0]
            return cls(kind, source.partition(":")[2], edits, flag)
        if not (callable(source) or (isinstance(source, str) and usercode.is_reference(source))):
            raise InputError(
                f"{flag} takes render, obs:PATH, camera:NAME, a dict of render()'s arguments, or file.py:function, "
                f"and then perhaps ,flip ,rotate=180 or ,size=224x224; not {choice!r}."
            )
        return cls("function", env_function(source, flag, may_import), edits, flag)

    def read(self, batch: EnvBatch, slot: int, final: bool = False, args: Mapping[str, object] = {}) -> list[Array]:
        """Its RGB images, mostly one. They may share memory with the simulator. Call it inside `while_rendering`."""
        watchdog.beats += 1
        with self._explaining_errors(batch.env(slot)):
            drawn = _listed(self._draw(batch, slot, final, args))
            return [self._edited(to_rgb(each, self.bgr, self.pixel_range)) for each in drawn]

    def check_gl(self, env: object) -> None:
        if self.kind in ("render", "camera") and lacks_gl(env):
            raise RunError(GL_ADVICE)

    def _draw(self, batch: EnvBatch, slot: int, final: bool, args: Mapping[str, object]) -> Any:
        if self.kind == "render":
            return batch.render(slot, final, {**self.value.value, **args})
        if self.kind == "camera":
            size = self.edits.size and (self.edits.size * 2)[:2]
            return draw_camera(
                batch.env(slot), self.value, size[::-1] if size and self.edits.quarter_turns % 2 else size
            )
        if self.kind == "function":
            return batch.call_on_env(slot, self.value)
        layout = batch.observation_layout
        found = lookup(layout.split(batch.observations[slot : slot + 1])[0], self.value)
        if not isinstance(found, np.ndarray):
            raise RunError(f"The observation has no image at {self.value!r}. It has: {', '.join(layout.leaves)}.")
        stacked = found.ndim == 4 or (found.ndim == 3 and len(found) != 3 and found.shape[2] not in CHANNELS)
        return found[-1] if stacked else found

    def _edited(self, image: Array) -> Array:
        for axis in self.edits.flip_axes:
            image = np.flip(image, axis)
        image = np.ascontiguousarray(np.rot90(image, -self.edits.quarter_turns) if self.edits.quarter_turns else image)
        image = resized(image, *self.edits.size) if self.edits.size else image
        return padded(image, *(self.edits.pad * 2)[:2]) if self.edits.pad else image

    @contextlib.contextmanager
    def _explaining_errors(self, env: object) -> Iterator[None]:
        try:
            yield
        except NotImplementedError:
            raise RunError("The environment has no render(). Give it one that returns an RGB array.") from None
        except InputError as error:
            raise RunError(str(error)) from None
        except Exception as error:
            if isinstance(error, RunError) and not isinstance(error, ExternalError):
                raise
            raise RunError(self._failure(env, last_line(error))) from error

    def _failure(self, env: object, cause: str) -> str:
        if self.kind == "function":
            return f"The function given as {self.flag} failed with {cause}."
        if cause.startswith("TypeError") and "keyword argument" in cause:
            return f"render() failed with {cause}. Gymnasium's own environments take such settings as --env-arg."
        advice = f" {GL_ADVICE}" if uses_mujoco(env) else ""
        return f"render() failed with {cause}.{advice}"


def last_line(error: Exception) -> str:
    return error.brief if isinstance(error, ExternalError) else brief(error)


def _listed(drawn: Any) -> Sequence[Any]:
    """The images in what a source gave: a list of several, or one, which may itself be nested lists of numbers."""
    several = isinstance(drawn, list | tuple) and drawn and not isinstance(drawn[0], list | tuple)
    is_one_image_as_lists = several and np.ndim(drawn[0]) == 1
    return drawn if several and not is_one_image_as_lists else [drawn]


def read_observe(settings: Settings) -> dict[str, Any]:
    """The checked sources of --observe, as a Group holds them."""
    for source in settings.policy.observe.values():
        ImageSource.parse(source, "--observe", may_import=settings.env.python is None)
    return {name: portable_source(source) for name, source in settings.policy.observe.items()}


def space_with_images(space: Space[Any], shapes: Mapping[str, Sequence[int]]) -> Space[Any]:
    """An image replaces a part of the observation that has its name."""
    if not shapes:
        return space
    if not isinstance(space, spaces.Dict) and OBSERVATION in shapes:
        raise InputError(f"The environment's own observation goes under {OBSERVATION!r}. Give the image another name.")
    parts = space.spaces if isinstance(space, spaces.Dict) else {OBSERVATION: space}
    images = {name: spaces.Box(0, 255, tuple(shape), np.uint8) for name, shape in shapes.items()}
    return spaces.Dict([*{**parts, **images}.items()])


def with_images(layout: Layout, observation: Any, images: Images) -> dict[str, Any]:
    return {**(observation if isinstance(layout.space, spaces.Dict) else {OBSERVATION: observation}), **images}


def policy_spaces(batch: EnvBatch) -> Spaces:
    observation_space, action_space = batch.spaces
    return space_with_images(observation_space, batch.group.traits.observed_shapes), action_space


class Observer:
    """Gives a slot's observation with its images. By default they are those of the group's --observe."""

    def __init__(self, batch: EnvBatch, sources: Mapping[str, object] | None = None, flag: str = "--observe") -> None:
        self._batch, self.seconds = batch, 0.0
        chosen = batch.group.observe if sources is None else sources
        self._sources = {name: ImageSource.parse(each, flag, may_import=False) for name, each in chosen.items()}
        self.shapes = dict(batch.group.traits.observed_shapes) if sources is None else {}
        # Where every step is rendered, a camera's noise moves its generator on, as in a plain loop.
        self.keeps_draws = batch.group.traits.observes_every_step and chosen == batch.group.observe

    def layout(self) -> Layout:
        """The layout of what `combine` gives. The shapes must be known: from the probe, or from a call of `images`."""
        own = self._batch.observation_layout.leaves
        for name, source in self._sources.items():
            if source.flag == "--picture" and f"/{name}" in own and len(own[f"/{name}"][1].shape or ()) < 2:
                raise InputError(f"The image would replace the observation's {name!r}. Give --picture NAME=SOURCE.")
        return Layout(space_with_images(self._batch.observation_layout.space, self.shapes))

    def images(self, slot: int, final: bool = False) -> Images:
        """`final` says that the slot's episode has just ended."""
        if not self._sources:
            return {}
        began, batch = perf_counter(), self._batch
        for source in self._sources.values():
            source.check_gl(batch.env(slot))
        with batch.while_rendering(slot, self.keeps_draws):
            images = {name: in_a_row(source.read(batch, slot, final)).copy() for name, source in self._sources.items()}
        self.seconds += perf_counter() - began
        for name, image in images.items():
            if image.shape != tuple(self.shapes.setdefault(name, image.shape)):
                raise RunError(
                    f"The image {name!r} had the shape {tuple(self.shapes[name])}, and now has {image.shape}. "
                    "End its source with a size, such as ,size=224x224."
                )
        return images

    def combine(self, observation: Array, images: Images) -> Any:
        """One value from a batch of one observation. It shares no memory with the batch."""
        layout = self._batch.observation_layout
        value = layout.row(layout.tree(observation.copy()), 0)
        return with_images(layout, value, images) if images else value

    def as_batch(self, slot: int, images: Images, layout: Layout) -> Array:
        """A copy of the slot's observation with these images, as a batch of one in the layout that `layout` gave."""
        observation = self._batch.observations[slot : slot + 1]
        if not images:
            return observation.copy()
        layout.put(combined := layout.blank(1), 0, self.combine(observation, images))
        return combined
