"""Gives an episode's seed to an environment whose `reset(seed=)` does not use it."""

from collections.abc import Callable, Container
from typing import Any

from gymnasium.utils import seeding

from rollcast.core.generators import Generator, derived_seed, find_generators, set_seed
from rollcast.core.groups import EnvTraits
from rollcast.private.gymnasium import existing_np_random

NP_RANDOM = "np_random"  # the name of Gymnasium's own generator, whose place depends on the wrappers


def seed_method(env: Any) -> Callable[[int], Any] | None:
    """The `seed()` of the outermost layer that has one."""
    method = env.get_wrapper_attr("seed") if env.has_wrapper_attr("seed") else None
    return method if callable(method) else None


def own_generators(env: Any, shared: Container[Generator], with_unused: bool = True) -> dict[str, Generator]:
    """The generators that this instance alone holds, by their path in it."""
    names: dict[int, tuple[str, Generator]] = {}
    for root, prefix in ((env.unwrapped, ""), (env, "wrappers")):
        for path, generator in find_generators(root, with_unused=with_unused):
            if generator not in shared:
                is_np_random = generator is existing_np_random(env.unwrapped)
                names.setdefault(id(generator), (NP_RANDOM if is_np_random else prefix + path, generator))
    return dict(names.values())


class Reseeder:
    """Seeds one environment before each reset, in the ways that the probe found it to need."""

    def __init__(self, env: Any, shared: Container[Generator]) -> None:
        self._env, self._shared = env, shared
        self._generators: dict[str, Generator] = {}

    def seed(self, traits: EnvTraits, seed: int) -> None:
        paths = [path for path in traits.reseeded_generators if path != NP_RANDOM]
        if not self._generators.keys() >= set(paths):  # some are made only in the first episode
            self._generators = own_generators(self._env, self._shared)
        for path in self._generators.keys() & paths:
            set_seed(self._generators[path], derived_seed(seed, path))
        if NP_RANDOM in traits.reseeded_generators:  # with the numbers that `super().reset(seed=seed)` would give
            env = self._env.unwrapped
            if existing_np_random(env) is None:
                env.np_random = seeding.np_random(seed)[0]
            else:
                set_seed(env.np_random, seed)
        if traits.calls_seed and (method := seed_method(self._env)):
            method(seed)
