"""An episode as LeRobot's features, and the statistics that LeRobot normalises them with."""

import re
from typing import Any, NamedTuple

import numpy as np

from rollcast.core.episode_arrays import EpisodeArrays
from rollcast.core.errors import InputError
from rollcast.core.layout import Layout
from rollcast.core.normaliser import Moments
from rollcast.core.records import Array

SMALLEST_SIDE = 16  # of what is taken for an image
LARGEST_STATE_PART = 1024  # a larger array of several dimensions, such as a depth map, is a feature of its own
LEAST_SAMPLES, MOST_SAMPLES, MOST_SAMPLED_NUMBERS = 100, 100_000, 2**24  # kept for quantiles
SAMPLED_PIXELS = 16  # along each side of an image
QUANTILES = (1, 10, 50, 90, 99)


class Feature(NamedTuple):
    """A value for each step of an episode."""

    values: Array  # (T, ...)
    names: list[str] | None = None  # of a vector's elements
    is_video: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[1:] or (1,)

    def describe(self) -> dict[str, Any]:
        """As in meta/info.json."""
        if self.is_video:
            return {"dtype": "video", "shape": self.shape, "names": ["height", "width", "channels"]}
        dtype = "string" if self.values.dtype == object else self.values.dtype.name
        return {"dtype": dtype, "shape": self.shape, "names": self.names}


def features_of(row: dict[str, Any], arrays: EpisodeArrays) -> dict[str, Feature]:
    """Each frame has an observation and the action that was taken on it, so the final observation is left out."""
    features, state = {}, {}
    for name, column in _parts(arrays.observation_layout, arrays.observations[:-1]).items():
        if _is_image(column):
            features[f"observation.images.{name or 'pixels'}"] = Feature(_even_rgb(column), is_video=True)
        elif column.dtype == object and not isinstance(column[0], str):
            raise InputError(f"LeRobot cannot hold the observation's {column[0]!r:.60}. Wrap the environment.")
        elif column.dtype == object or (column.ndim > 2 and column[0].size > LARGEST_STATE_PART):
            features[f"observation.{name or 'value'}"] = Feature(column)
        else:
            state[name or "state"] = column
    if state:
        features["observation.state"] = _vector(state, np.float32)
    actions = {name or "action": each for name, each in _parts(arrays.action_layout, arrays.actions).items()}
    kinds = {each.dtype.kind for each in actions.values()}
    if "U" in kinds:
        raise InputError("LeRobot's actions are numbers, and this run's are text. Export --to npz or --to minari.")
    features["action"] = _vector(actions, np.float32 if "f" in kinds else np.int64)
    is_last = np.arange(row["length"]) == row["length"] - 1
    features["next.reward"] = Feature(arrays.rewards.astype(np.float32))
    features["next.done"] = Feature(is_last)
    if row["success"] is not None:
        features["next.success"] = Feature(is_last & bool(row["success"]))
    return features


def _parts(layout: Layout, batch: Array) -> dict[str, Array]:
    """By names that are also safe as folders. That of a space with no parts is empty."""
    names = [re.sub(r"[^\w-]+", "_", path.strip("/")) for path in layout.leaves]
    if len(set(names)) < len(names):
        raise InputError(f"Two of {', '.join(layout.leaves)} get one name in LeRobot. Rename one of them.")
    return dict(zip(names, layout.columns(batch), strict=True))


def _is_image(column: Array) -> bool:
    has_channels = column.dtype == np.uint8 and column.ndim == 4 and column.shape[3] in (1, 3)
    return has_channels and min(column.shape[1:3]) >= SMALLEST_SIDE


def _even_rgb(images: Array) -> Array:
    """H.264 needs even sides."""
    padding = (0, 0), (0, images.shape[1] % 2), (0, images.shape[2] % 2), (0, 3 - images.shape[3])
    return np.pad(images, padding, "edge") if np.any(padding) else images


def _vector(parts: dict[str, Array], dtype: Any) -> Feature:
    columns = [column.reshape(len(column), -1) for column in parts.values()]
    names = [f"{name}.{place}" for name, each in zip(parts, columns, strict=True) for place in range(each.shape[1])]
    return Feature(np.concatenate(columns, axis=1).astype(dtype), names)


class FeatureStatistics:
    """Of one feature over all episodes. Quantiles come from a random sample of steps, and images from some pixels."""

    def __init__(self, is_video: bool) -> None:
        self._is_video, self._rng = is_video, np.random.default_rng(0)
        self._frames, self._share = 0, 1.0  # `_share` of the rows are sampled
        self._samples: list[Array] = []
        self._sampled = 0
        self._low: Any = np.inf
        self._high: Any = -np.inf
        self._moments = Moments(0, np.zeros(()), np.zeros(()))

    def add(self, values: Array) -> None:
        self._frames += len(values)
        if self._is_video:
            down, across = (side // SAMPLED_PIXELS for side in values.shape[1:3])
            rows = values[:, ::down, ::across].reshape(-1, 3) / 255
        else:
            rows = values.astype(np.float64).reshape(len(values), *values.shape[1:] or (1,))
        self._low, self._high = np.minimum(self._low, rows.min(0)), np.maximum(self._high, rows.max(0))
        self._moments = self._moments.merged(Moments.of(rows))
        self._samples.append(rows[self._rng.random(len(rows)) < self._share])
        self._sampled += len(self._samples[-1])
        while self._sampled > min(MOST_SAMPLES, max(LEAST_SAMPLES, MOST_SAMPLED_NUMBERS // rows[0].size)):
            samples = np.concatenate(self._samples)
            self._samples, self._share = [samples[self._rng.random(len(samples)) < 0.5]], self._share / 2
            self._sampled = len(self._samples[0])

    def describe(self) -> dict[str, Any]:
        """As in meta/stats.json."""
        quantiles = np.percentile(np.concatenate(self._samples), QUANTILES, axis=0)
        found = {"min": self._low, "max": self._high, "mean": self._moments.mean, "std": self._moments.variance**0.5}
        found |= {f"q{percent:02}": each for percent, each in zip(QUANTILES, quantiles, strict=True)}
        shaped = {name: each.reshape(3, 1, 1) if self._is_video else each for name, each in found.items()}
        return {name: each.tolist() for name, each in shaped.items()} | {"count": [self._frames]}
