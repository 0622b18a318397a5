"""The random generators that one environment holds for itself."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np

from .generators import Generator, find_generators, set_seed
from .private import existing_np_random

NP_RANDOM = "np_random"  # the name of Gymnasium's own generator, whose place depends on the wrappers


def instance_generators(env: Any, shared: Container[Generator], with_unused: bool) -> dict[str, Generator]:
    """By their path in the environment. Those in `shared` are left out."""
    names: dict[int, tuple[str, Generator]] = {}
    for root, prefix in ((env.unwrapped, ""), (env, "wrappers")):
        for path, generator in find_generators(root, with_unused=with_unused):
            if generator not in shared:
                is_np_random = generator is existing_np_random(env.unwrapped)
                names.setdefault(id(generator), (NP_RANDOM if is_np_random else prefix + path, generator))
    return dict(names.values())


def seed_np_random(env: Any, seed: int) -> None:
    """With the numbers that `super().reset(seed=seed)` would give."""
    if existing_np_random(env) is None:
        env.np_random = np.random.default_rng(seed)
    else:
        set_seed(env.np_random, seed)
