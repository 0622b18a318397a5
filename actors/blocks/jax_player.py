"""Plays a JAX environment and a JAX policy as one compiled `lax.scan`."""

import functools
from time import perf_counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from rollcast.actors.batches.jax_envs import JaxEnvBatch
from rollcast.actors.blocks.interface import StepBlock
from rollcast.actors.blocks.slot_jobs import SlotJobs
from rollcast.actors.collectors.reports import EXTRA
from rollcast.core.errors import RunError, explain
from rollcast.core.trees import each_array
from rollcast.envs.functional.slots import SlotFunctions, Slots
from rollcast.policies.jax_policy import JaxPolicy
from rollcast.policies.weights import Weights, with_weights

BLOCK_BYTES, FEWEST_STEPS, MOST_STEPS = 2**23, 4, 512
MOST_PHYSICS_STEPS = 64  # so that even on a CPU, a block takes about a second at most


class _Wanted(NamedTuple):
    """What a scan gives besides the steps themselves."""

    observations: bool  # those that were acted on, and the policy's extras
    info_keys: frozenset[str] | None  # None for all


def _fits(actions: jax.Array, space: Any) -> jax.Array:
    if isinstance(space, spaces.Discrete):
        is_whole = actions == jnp.round(actions) if actions.dtype.kind == "f" else True
        return is_whole & (actions >= int(space.start)) & (actions < int(space.start + space.n))
    return jnp.isfinite(actions).reshape(len(actions), -1).all(axis=1)


@functools.lru_cache(maxsize=4)
def _compiled_scan(functions: SlotFunctions, policy: JaxPolicy, wanted: _Wanted) -> Any:
    """The result is cached, so that the next call for episodes or fragments does not compile it again."""
    space = functions.env.spaces[1]

    def scan(slots: Slots, active: Any, seeds: Any, counts: Any, weights: Any, params: Any) -> Any:
        """Takes as many steps as each slot has `seeds`, of which the first `counts` are real."""

        def step(carry: tuple[Slots, Any, Any], _: None) -> tuple[tuple[Slots, Any, Any], dict[str, Any]]:
            slots, active, begun = carry
            begins = ~active & (begun < counts)
            slots = functions.reset(slots, begins, seeds[jnp.arange(len(seeds)), begun], params)
            active, observations = active | begins, slots.observations
            actions, extras = policy.choose(weights, observations, slots.seeds, slots.steps, active)
            actions = actions.reshape(len(active), *(space.shape or ()))
            dtype = jax.dtypes.canonicalize_dtype(space.dtype)
            slots, outcome = functions.step(slots, active, actions.astype(dtype), params)
            rewards = jnp.where(_fits(actions, space), outcome.rewards, jnp.nan)
            terminated = outcome.terminated | (active & ~jnp.isfinite(rewards))
            keys = outcome.infos if wanted.info_keys is None else wanted.info_keys.intersection(outcome.infos)
            row = {
                "actions": actions,
                "rewards": rewards,
                "active": active,
                "terminated": terminated,
                "truncated": outcome.truncated,
                "next_observations": slots.observations,
                "infos": {key: outcome.infos[key] for key in keys},
                **({"observations": observations, "extras": extras} if wanted.observations else {}),
            }
            return (slots, active & ~(terminated | outcome.truncated), begun + begins), row

        (slots, active, _), rows = jax.lax.scan(step, (slots, active, jnp.zeros_like(counts)), length=seeds.shape[1])
        return slots, active, rows

    return jax.jit(scan)


class JaxPlayer:
    """The BlockPlayer for JAX. Weights, seeds and parameters are arguments, so new ones need no compilation."""

    def __init__(
        self,
        batch: JaxEnvBatch,
        policy: JaxPolicy,
        success_keys: frozenset[str],
        keeps_observations: bool,
        is_for_fragments: bool,
    ) -> None:
        self._batch, self._policy, self._weights = batch, policy, Weights()
        self._success_keys, self._keeps_observations = success_keys, keeps_observations
        step_bytes = batch.group.width * max(1, batch.observation_layout.row_bytes)
        most = MOST_STEPS if batch.is_cheap else MOST_PHYSICS_STEPS
        self._steps = 0 if is_for_fragments else min(most, max(FEWEST_STEPS, BLOCK_BYTES // step_bytes))

    def set_weights(self, weights: Weights) -> None:
        if weights is not self._weights:
            with_weights(self._policy, self._batch.observation_layout, weights)
            self._weights = weights

    def drop_all(self) -> None:
        """There is nothing to do, since only the jobs say which slots have an episode."""

    def play(self, jobs: SlotJobs, most_steps: int, deadline: float) -> StepBlock:
        """A block of episodes has a fixed length, since each length needs its own compilation."""
        batch, began, keys = self._batch, perf_counter(), self._batch.wanted_info_keys
        wanted = _Wanted(self._keeps_observations, None if keys is None else frozenset(keys))
        seeds, counts = jobs.waiting_seeds(self._steps or most_steps)
        scan = _compiled_scan(batch.functions, self._policy, wanted)
        try:
            arguments = jobs.in_play, seeds, counts.astype(np.int32), self._policy.weights, batch.params
            batch.slots, in_play, rows = scan(batch.slots, *arguments)
            in_play, rows = jax.tree.map(np.asarray, (in_play, rows))
        except Exception as error:  # it concerns the whole program, and so every episode
            raise RunError(f"The JAX environment and policy could not be run:\n{explain(error)}") from None
        ended = (rows["terminated"] | rows["truncated"]).ravel().nonzero()[0]
        following = batch.packed(rows["next_observations"], seeds.shape[::-1])
        return StepBlock(
            self._columns(rows),
            rows["active"],
            rows["terminated"],
            rows["truncated"],
            np.linspace(began, perf_counter(), seeds.shape[1] + 1)[1:],
            following.reshape(seeds.size, *following.shape[2:]).take(ended, axis=0),
            in_play,
            following,
            self._infos(rows) if rows["infos"] else {},
            seconds={"environment": perf_counter() - began},
        )

    def _infos(self, rows: dict[str, Any]) -> dict[tuple[int, int], Any]:
        """Reading every step's would take far longer than playing it."""
        active, ended = rows["active"], rows["terminated"] | rows["truncated"]
        is_read = ended.copy()
        for signal in jax.tree.leaves([rows["infos"][key] for key in self._success_keys & rows["infos"].keys()]):
            has_changed = (signal[1:] != signal[:-1]).reshape(*active[1:].shape, signal[0, 0].size).any(axis=2)
            is_read[0] = True
            is_read[1:] |= has_changed | ended[:-1]
        places = [(time, slot) for time, slot in np.argwhere(is_read & active).tolist()]
        return {place: _info_at(rows["infos"], place) for place in places}

    def _columns(self, rows: dict[str, Any]) -> dict[str, Any]:
        columns = {"actions": rows["actions"], "rewards": rows["rewards"]}
        if self._keeps_observations:
            shape = rows["active"].shape
            observations = self._batch.packed(rows["observations"], shape)
            boxed = self._batch.observation_layout.boxed(observations.reshape(-1, *observations.shape[2:]))
            columns["observations"] = boxed.reshape(*shape, *boxed.shape[1:])
            columns |= {EXTRA + name: values for name, values in rows["extras"].items()}
        return columns


def _info_at(infos: dict[str, Any], place: tuple[int, int]) -> Any:
    return each_array(lambda values: values[place], infos)
