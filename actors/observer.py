"""Adds camera images to an observation, for --observe. They are rendered only when they are asked for."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.image_sources import ImageSource, portable_source
from rollcast.core.errors import InputError, RunError
from rollcast.core.layout import Layout, Spaces
from rollcast.core.records import Array
from rollcast.media.frames import in_a_row
from rollcast.options.settings import Settings

OBSERVATION = "observation"  # the key under which an observation goes if it is not a dict
Images = dict[str, Array]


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

    def __init__(self, batch: EnvBatch, sources: Mapping[str, Any] | None = None, flag: str = "--observe") -> None:
        self._batch, self.seconds = batch, 0.0
        chosen = batch.group.observe if sources is None else sources
        self._sources = {name: ImageSource.parse(each, flag, may_import=False) for name, each in chosen.items()}
        self.shapes = dict(batch.group.traits.observed_shapes) if sources is None else {}
        # Where every step is rendered, a camera's noise moves its generator on, as in a plain loop.
        self.keeps_draws = batch.group.traits.observes_every_step and chosen == batch.group.observe

    def layout(self) -> Layout:
        """The layout of what `combine` gives. The shapes must be known: from the probe, or from a call of `images`."""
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
