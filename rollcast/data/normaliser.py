"""Running statistics of observations and of discounted returns, merged exactly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.data.layout import Layout, nest
from rollcast.data.records import Array
from rollcast.errors import InputError, suggest

CLIP, EPSILON = 10.0, 1e-8
RETURNS = "returns"  # beside the observations' paths, which all begin with a slash
Scales = Mapping[str, tuple[Array, Array] | None]  # by path: the mean and the deviation, once there are any


@dataclass(frozen=True)
class Moments:
    """The count, mean and variance of some values."""

    count: float
    mean: Array
    variance: Array

    @classmethod
    def of(cls, rows: Array) -> "Moments":
        return cls(len(rows), rows.mean(axis=0, dtype=np.float64), rows.var(axis=0, dtype=np.float64))

    def merged(self, other: "Moments") -> "Moments":
        """As if computed over both samples at once (Chan, Golub and LeVeque)."""
        share = other.count / (self.count + other.count)
        gap = other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        return Moments(self.count + other.count, self.mean + share * gap, variance)

    @property
    def deviation(self) -> Array:
        return np.asarray(np.sqrt(self.variance + EPSILON))


def vector_paths(layout: Layout, choice: bool | str | Sequence[str]) -> list[str]:
    """The leaves that a choice of paths means. True means every Box that is no image."""
    boxes = {path: leaf for path, (_, leaf) in layout.leaves.items() if isinstance(leaf, spaces.Box)}
    vectors = [
        path for path, box in boxes.items() if len(box.shape) < 3 and (len(box.shape) < 2 or box.dtype != np.uint8)
    ]
    if choice is False:
        return []
    if choice is True and vectors:
        return vectors
    if not (choice is True or isinstance(choice, Sequence)):
        raise InputError(f"observations must be True, False or the paths of some vectors, not {choice!r}.")
    chosen = []
    for asked in ["/"] if choice is True else [choice] if isinstance(choice, str) else choice:
        stem = f"/{asked.strip('/')}".rstrip("/")
        under = [path for path in boxes if f"{path}/".startswith(f"{stem}/")]
        if not under:
            advice = suggest(asked, boxes) or " To scale only the rewards, give observations=False."
            raise InputError(f"The observation has no Box at {asked!r} to normalise.{advice}")
        if images := [path for path in under if path not in vectors]:
            raise InputError(
                f"{images[0]} is an image of shape {boxes[images[0]].shape}, and only vectors are normalised. "
                "Name the vectors' paths, and scale pixels inside the network."
            )
        chosen += under
    return chosen


def scaled(layout: Layout, tree: object, scales: Scales) -> Any:
    """Normalises observations, be they NumPy's or JAX's."""
    parts = []
    for path, part in zip(layout.leaves, layout.parts(tree), strict=True):
        if scale := scales.get(path):
            part = ((part - scale[0]) / scale[1]).clip(-CLIP, CLIP)
        parts.append(part.astype(np.float32) if path in scales else part)
    return nest(layout.space, iter(parts))


@dataclass(frozen=True)
class Normaliser:
    """Scales observations and rewards by their running statistics."""

    moments: Mapping[str, Moments]
    gamma: float = 0.99
    frozen: bool = False

    @classmethod
    def blank(cls, layout: Layout, paths: list[str], rewards: bool, gamma: float, frozen: bool) -> "Normaliser":
        shapes = {path: layout.leaves[path][1].shape or () for path in paths} | ({RETURNS: ()} if rewards else {})
        return cls({name: Moments(0, np.zeros(shape), np.ones(shape)) for name, shape in shapes.items()}, gamma, frozen)

    def arrays(self) -> dict[str, Array]:
        return {
            f"{name}:{part}": np.array(value, np.float64)
            for name, each in self.moments.items()
            for part, value in vars(each).items()
        }

    def restored(self, arrays: Mapping[str, Any]) -> "Normaliser":
        if not isinstance(arrays, Mapping):
            raise InputError(f"statistics must be a dict of arrays, such as np.load(path) gives; not {arrays!r:.60}.")
        mine = self.arrays()
        if RETURNS not in self.moments:  # an evaluation needs no scale for its rewards
            arrays = {key: value for key, value in arrays.items() if not key.startswith(f"{RETURNS}:")}
        if {key: np.shape(value) for key, value in arrays.items()} != {key: value.shape for key, value in mine.items()}:
            raise InputError(
                f"These statistics are for {sorted(arrays)}, and do not fit {sorted(mine)}. "
                "Use statistics that were saved with the same observation space and the same normalisation."
            )
        parts = {
            name: [np.array(arrays[f"{name}:{part}"], np.float64) for part in ("count", "mean", "variance")]
            for name in self.moments
        }
        return replace(
            self, moments={name: Moments(float(n), mean, variance) for name, (n, mean, variance) in parts.items()}
        )

    def measure(self, layout: Layout, observations: Array, returns: Array) -> dict[str, Moments]:
        samples = dict(zip(layout.leaves, layout.columns(observations), strict=True)) | {RETURNS: returns}
        return {} if self.frozen or not len(returns) else {name: Moments.of(samples[name]) for name in self.moments}

    def merged(self, news: Mapping[str, Moments]) -> "Normaliser":
        moments = {name: each.merged(news[name]) if name in news else each for name, each in self.moments.items()}
        return replace(self, moments=moments)

    def with_returns_of(self, other: "Normaliser") -> "Normaliser":
        return replace(
            self,
            moments={name: other.moments[name] if name == RETURNS else each for name, each in self.moments.items()},
        )

    def scales(self) -> Scales:
        return {path: (each.mean, each.deviation) if each.count else None for path, each in self.moments.items()}

    def observations(self, layout: Layout, tree: object) -> Any:
        return scaled(layout, tree, self.scales())

    def rewards(self, rewards: Array) -> Array:
        moments = self.moments.get(RETURNS)
        return (rewards / moments.deviation).clip(-CLIP, CLIP) if moments else rewards
