"""A batch on a JAX environment, a step at a time. Each episode starts from the key of its seed."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rollcast.data.agents import each_array
from rollcast.data.arrays import widened
from rollcast.data.records import Array
from rollcast.envs.batch import EnvBatch, EpisodeEnd
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.installed import installed_versions
from rollcast.errors import InputError
from rollcast.runtime.watchdog import watchdog

GYMNAX_WIDTH, PHYSICS_WIDTH = 256, 16


class _LatestInfos(Sequence[dict[str, Any]]):
    """Each slot's `info`, taken out of the batched one of its last step only when it is read."""

    def __init__(self, width: int) -> None:
        self.batched: list[Mapping[str, Any]] = [{}] * width

    def __len__(self) -> int:
        return len(self.batched)

    def __getitem__(self, slot: Any) -> Any:
        return each_array(lambda values: np.asarray(values)[slot], self.batched[slot])


class JaxEnvBatch(EnvBatch):
    """Steps a JAX environment's slots together.

    The compiled functions have the run's full width even in a replay, since their rounding depends on it.
    """

    def __init__(self, spec: GroupSpec, render: bool = False) -> None:
        import jax

        from rollcast.envs.functional import slots as building

        super().__init__(spec, render)
        if self.group.options:
            raise InputError(f"{self.source.name} is a JAX environment, whose reset takes no options. Leave them out.")
        self._map = jax.tree.map
        self._make = functools.partial(building.make_jax_env, self.source)
        with watchdog.watching(False):
            self.functions = building.slot_functions(self.source, self.group, spec.env_key)
        self._env: Any = self.functions.env
        self.set_spaces(self._env.spaces)
        self.is_cheap = not self._env.has_physics
        self.default_width = GYMNAX_WIDTH if self.is_cheap else PHYSICS_WIDTH
        self._size = max(spec.full_width, self.group.width)
        self.has_params_by_episode = bool(building.keys_by_episode(self.group))
        self.params = self._env.params
        if self.has_params_by_episode:
            self.params = self._map(lambda value: np.repeat(np.asarray(value)[None], self._size, 0), self.params)
        self.infos = self.policy_infos = _LatestInfos(self.group.width)
        self._actions = self.action_layout.blank(self._size)

    @functools.cached_property
    def slots(self) -> Any:
        """The states of all slots."""
        return self.functions.blank(self._size)

    def packed(self, observations: object, shape: tuple[int, ...]) -> Array:
        """JAX's observations as one array, whose first axes have this shape."""
        layout = self.observation_layout
        if not layout.nested:
            return np.asarray(observations)
        batch = np.zeros(shape, layout.dtype)
        layout.put_all(batch, observations)
        return batch

    def _mask(self, slots: Collection[int]) -> Array:
        mask = np.zeros(self._size, bool)
        mask[list(slots)] = True
        return mask

    def reset(self, slot: int, seed: int, index: int) -> None:
        if self.has_params_by_episode:
            own = self._env.as_arrays(self._make(self.group, index)[1])
            self.params = self._map(functools.partial(_with_row, slot), self.params, own)
        seeds = np.full(self._size, seed % 2**32, np.uint32)
        self.slots = self.functions.reset(self.slots, self._mask([slot]), seeds, self.params)
        self.observations[slot] = self.packed(self.slots.observations, (self._size,))[slot]
        self.infos.batched[slot] = {}

    def step(self, active: Array, actions: Array) -> tuple[Array, list[EpisodeEnd]]:
        slots = np.flatnonzero(active).tolist()
        width, mask = len(actions), self._mask(slots)
        self._actions[:width] = actions
        try:
            acted = self.action_layout.tree(self._actions.copy())
            self.slots, outcome = self.functions.step(self.slots, mask, acted, self.params)
        except Exception as error:
            return np.zeros(width), [EpisodeEnd(slot, False, False, error) for slot in slots]
        self.observations[mask[:width]] = self.packed(self.slots.observations, (self._size,))[mask]
        for slot in slots:
            self.infos.batched[slot] = outcome.infos
        terminated = np.asarray(outcome.terminated)
        truncated = np.asarray(outcome.truncated)
        ended = np.flatnonzero(terminated | truncated).tolist()
        ends = [EpisodeEnd(slot, bool(terminated[slot]), bool(truncated[slot])) for slot in ended]
        return np.array(outcome.rewards, np.float64)[:width], ends

    def render(self, slot: int, final: bool, args: Mapping[str, object]) -> Any:
        state, observation = self._map(functools.partial(_row, slot), (self.slots.states, self.slots.observations))
        params = self._map(functools.partial(_row, slot) if self.has_params_by_episode else np.asarray, self.params)
        return self._env.render(state, observation, params, args)

    def reseed(self, slot: int, seed: int) -> None:
        if not self._env.draws_from_step_keys:
            super().reseed(slot, seed)
        self.slots = self.slots._replace(seeds=self.slots.seeds.at[slot].set(np.uint32(seed)))

    def env(self, slot: int) -> Any:
        return self._env.env

    def package_versions(self) -> dict[str, str]:
        return super().package_versions() | installed_versions(["jax", "jaxlib"])

    def step_limit(self) -> int | None:
        return self.functions.step_limit

    def frame_rate(self, slot: int) -> float | None:
        return self.functions.env.frame_rate


def _row(slot: int, values: Any) -> Any:
    try:
        return np.asarray(values)[slot]
    except TypeError:  # an array of random keys
        return values[slot]


def _with_row(slot: int, values: Array, value: object) -> Array:
    """A copy, since JAX may still be reading the array."""
    value = np.asarray(value)
    values = widened(values, value).copy()
    values[slot] = value
    return values
