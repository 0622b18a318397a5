"""Random actions, from each episode's own generator: the random policy's, and those from a policy's distributions."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollcast.data.layout import ActionLayout
from rollcast.data.records import Array
from rollcast.errors import InputError
from rollcast.policies.interface import Context, HoldsRandomness

Uniform = Callable[[tuple[int, ...]], Array]  # gives numbers from 0 to 1, in a shape


def _draw(method: str, context: Context, shape: tuple[int, ...], rows: slice = slice(None)) -> Array:
    values, rngs = np.zeros((len(context.active), *shape)), context.rngs
    for row in (context.active[rows].nonzero()[0] + (rows.start or 0)).tolist():
        values[row] = getattr(rngs[row], method)(shape or None)
    return values[rows]


def uniform(context: Context, shape: tuple[int, ...] = (), rows: slice = slice(None)) -> Array:
    return _draw("random", context, shape, rows)


def normal(context: Context, shape: tuple[int, ...]) -> Array:
    return _draw("standard_normal", context, shape)


def choose(logits: Array, context: Context) -> Array:
    """One category for each row of (rows, categories)."""
    totals = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1, dtype=np.float64)
    chosen: Array = (totals < (uniform(context) * totals[:, -1])[:, None]).sum(axis=1)
    return chosen


def is_distribution(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].distributions.Distribution)


def pick(distribution: Any, uniform: Uniform | None) -> Any:
    """The most likely action, or one that is sampled with the episode's own random numbers."""
    torch = sys.modules["torch"]
    kinds = torch.distributions
    if isinstance(distribution, kinds.Independent):
        return pick(distribution.base_dist, uniform)
    if isinstance(distribution, kinds.TransformedDistribution):
        return kinds.ComposeTransform(distribution.transforms)(pick(distribution.base_dist, uniform))
    if isinstance(distribution, kinds.Bernoulli) and uniform is None:
        return distribution.probs > 0.5
    if uniform is None:
        mode = distribution.mode
        return torch.where(mode.isnan(), distribution.mean, mode) if mode.is_floating_point() else mode
    levels = np.clip(uniform((*distribution.batch_shape, *distribution.event_shape)), 1e-7, 1 - 1e-7)
    return _quantiles(distribution, torch.as_tensor(levels, device=distribution.mode.device))


def _quantiles(distribution: Any, levels: Any) -> Any:
    torch = sys.modules["torch"]
    kinds = torch.distributions
    if isinstance(distribution, kinds.Categorical):
        return (distribution.probs.cumsum(-1)[..., :-1] < levels[..., None]).sum(-1)
    if isinstance(distribution, kinds.Bernoulli):
        return levels < distribution.probs
    if isinstance(distribution, kinds.MultivariateNormal):
        noise = torch.special.ndtri(levels).to(distribution.loc.dtype)
        return distribution.loc + (distribution.scale_tril @ noise[..., None])[..., 0]
    if isinstance(distribution, kinds.Beta):
        from scipy.special import betaincinv

        arguments = (distribution.concentration1, distribution.concentration0, levels)
        return torch.as_tensor(betaincinv(*(each.detach().cpu().numpy() for each in arguments)))
    try:
        return distribution.icdf(levels.to(distribution.mode.dtype))
    except NotImplementedError:
        kind = type(distribution).__name__
        raise InputError(f"Rollcast cannot sample from a {kind}. Return its sample() from a function.") from None


class RandomPolicy(HoldsRandomness):
    """Uniform actions from each episode's own generator, drawn a block at a time."""

    respects_active = True

    def __init__(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        self._space = copy.deepcopy(action_space)
        self._layout = ActionLayout(action_space)
        bounded = isinstance(action_space, spaces.Box) and action_space.is_bounded()
        self._uniform = bounded and np.issubdtype(self._layout.dtype, np.floating)
        self._block = 64 if self._uniform or isinstance(action_space, spaces.Discrete) else 1
        self._drawn = self._used = self._rows = np.empty(0, int)

    def act(self, observations: object, context: Context) -> Any:
        if len(self._rows) != (rows := len(context.active)):
            self._rows, self._used = np.arange(rows), np.zeros(rows, int)
            self._drawn = np.stack([self._layout.blank(self._block)] * rows)
        self._used += context.active
        self._used %= self._block
        self._used[context.first] = 0
        for row in ((self._used == 0) & context.active).nonzero()[0].tolist():
            self._drawn[row] = self._draw(context.rngs[row])
        return self._layout.tree(self._drawn[self._rows, self._used])

    def reseed(self, row: int, seed: int) -> None:
        self._used[row : row + 1] = self._block - 1  # so that the next step draws a new block

    def _draw(self, rng: np.random.Generator) -> Array:
        space: Any = self._space
        if isinstance(space, spaces.Discrete):
            return (rng.random(self._block) * int(space.n)).astype(np.int64) + int(space.start)
        if self._uniform:
            return np.asarray(rng.uniform(space.low, space.high, (self._block, *space.shape)))
        space.seed(int(rng.integers(2**31)))
        block = self._layout.blank(1)
        self._layout.put(block, 0, space.sample())
        return block
