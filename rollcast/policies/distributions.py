"""Actions from the PyTorch distributions that a policy returns."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rollcast.core.errors import InputError
from rollcast.core.records import Array

Uniform = Callable[[tuple[int, ...]], Array]  # gives numbers from 0 to 1, in a shape


def is_distribution(value: Any) -> bool:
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
