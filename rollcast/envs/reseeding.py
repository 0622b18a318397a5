"""Gives an episode's seed to an environment whose `reset(seed=)` does not use it."""

from collections.abc import Callable, Container
from typing import Any

from rollcast.core.groups import EnvTraits
from rollcast.envs.external.env import ExternalEnv, ExternalGenerator
from rollcast.standalone.generators import Generator, derived_seed, set_seed
from rollcast.standalone.instance_generators import NP_RANDOM, instance_generators, seed_np_random


def seed_method(env: Any) -> Callable[[int], Any] | None:
    """The `seed()` of the outermost layer that has one."""
    method = env.get_wrapper_attr("seed") if env.has_wrapper_attr("seed") else None
    return method if callable(method) else None


def own_generators(env: Any, shared: Container[Generator], with_unused: bool = True) -> dict[str, Generator]:
    """The generators that this instance alone holds, by their path in it, also in another interpreter."""
    found = instance_generators(env, shared, with_unused)
    return found | env.unwrapped.generators(with_unused) if isinstance(env.unwrapped, ExternalEnv) else found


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
        if NP_RANDOM in traits.reseeded_generators:
            env = self._env.unwrapped
            if isinstance(env, ExternalEnv):
                ExternalGenerator(env, NP_RANDOM).seed(seed)
            else:
                seed_np_random(env, seed)
        if traits.calls_seed and (method := seed_method(self._env)):
            method(seed)
