"""Plays a JAX environment and a JAX policy as one compiled `lax.scan`."""

import functools
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from rollcast.actors.actions import ActionSource
from rollcast.actors.players import EXTRA, Readers, StepBlock
from rollcast.actors.slot_jobs import SlotJobs
from rollcast.data.agents import each_array
from rollcast.data.layout import Layout
from rollcast.data.normaliser import Scales, scaled
from rollcast.data.records import Array
from rollcast.envs.functional.batch import JaxEnvBatch
from rollcast.envs.functional.slots import SlotFunctions, Slots
from rollcast.errors import RunError, explain
from rollcast.policies.jax_policy import JaxPolicy
from rollcast.policies.weights import Weights, with_weights

BLOCK_BYTES, FEWEST_STEPS, MOST_STEPS = 2**23, 4, 512
MOST_PHYSICS_STEPS = 64  # so that even on a CPU, a block takes about a second at most


class _Wanted(NamedTuple):
    """What a scan gives besides the steps themselves."""

    observations: bool  # those that were acted on, and the policy's extras
    info_keys: frozenset[str] | None  # None for all


def _fits(actions: jax.Array, space: object) -> jax.Array:
    if isinstance(space, spaces.Discrete):
        is_whole = actions == jnp.round(actions) if actions.dtype.kind == "f" else True
        return is_whole & (actions >= int(space.start)) & (actions < int(space.start + space.n))
    return jnp.isfinite(actions).reshape(len(actions), -1).all(axis=1)


@functools.lru_cache(maxsize=4)
def _compiled_scan(functions: SlotFunctions, policy: JaxPolicy, wanted: _Wanted) -> Any:
    """The result is cached, so that the next call for episodes or fragments does not compile it again."""
    observed, space = Layout(functions.env.spaces[0]), functions.env.spaces[1]

    def scan(slots: Slots, active: Any, seeds: Any, counts: Any, weights: Any, scales: Scales, params: Any) -> Any:
        """Takes as many steps as each slot has `seeds`, of which the first `counts` are real."""

        def step(carry: tuple[Slots, Any, Any], _: None) -> tuple[tuple[Slots, Any, Any], dict[str, Any]]:
            slots, active, begun = carry
            begins = ~active & (begun < counts)
            slots = functions.reset(slots, begins, seeds[jnp.arange(len(seeds)), begun], params)
            active, observations = active | begins, slots.observations
            actions, extras = policy.choose(
                weights, scaled(observed, observations, scales), slots.seeds, slots.steps, active
            )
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
    """The Player for JAX. Weights, seeds and parameters are arguments, so new ones need no compilation."""

    def __init__(
        self, batch: JaxEnvBatch, policy: JaxPolicy, jobs: SlotJobs, readers: Readers, is_for_fragments: bool
    ) -> None:
        self._batch, self._policy, self._jobs, self._readers = batch, policy, jobs, readers
        self._weights, self._no_source = Weights(), ActionSource(batch)
        self._tells_every_step = bool(readers.hooks) or readers.scorer.reads_every_step
        step_bytes = batch.group.width * max(1, batch.observation_layout.row_bytes)
        most = MOST_STEPS if batch.is_cheap else MOST_PHYSICS_STEPS
        self._steps = 0 if is_for_fragments else min(most, max(FEWEST_STEPS, BLOCK_BYTES // step_bytes))

    def set_weights(self, weights: Weights) -> None:
        if weights is not self._weights:
            with_weights(self._policy, self._batch.observation_layout, weights)
            self._weights = weights

    def drop_all(self) -> None:
        for slot in np.flatnonzero(self._jobs.in_play).tolist():
            self._readers.scorer.drop(slot)
            for hook in self._readers.hooks:
                hook.drop(slot)

    def play(self, most_steps: int, deadline: float) -> StepBlock:
        """A block of episodes has a fixed length, since each length needs its own compilation."""
        batch, began, keys = self._batch, perf_counter(), self._batch.wanted_info_keys
        wants_observations = self._readers.keeps_observations or self._tells_every_step
        wanted = _Wanted(wants_observations, None if keys is None else frozenset(keys))
        seeds, counts = self._jobs.waiting_seeds(self._steps or most_steps)
        scan = _compiled_scan(batch.functions, self._policy, wanted)
        scales = self._weights.normaliser.scales() if self._weights.normaliser else {}
        try:
            arguments = self._jobs.in_play, seeds, counts.astype(np.int32), self._policy.weights, scales, batch.params
            batch.slots, in_play, rows = scan(batch.slots, *arguments)
            in_play, rows = jax.tree.map(np.asarray, (in_play, rows))
        except Exception as error:  # it concerns the whole program, and so every episode
            raise RunError(f"The JAX environment and policy could not be run:\n{explain(error)}") from None
        for name in rows.keys() & {"observations", "next_observations"}:
            rows[name] = batch.packed(rows[name], seeds.shape[::-1])
        ended = rows["terminated"] | rows["truncated"]
        following = rows["next_observations"]
        if rows["infos"] or self._readers.scorer.reads_every_episode or self._tells_every_step:
            self._tell_readers(rows, ended)
        batch.observations = following[-1].copy()
        return StepBlock(
            self._columns(rows),
            rows["active"],
            rows["terminated"],
            rows["truncated"],
            np.linspace(began, perf_counter(), seeds.shape[1] + 1)[1:],
            following.reshape(seeds.size, *following.shape[2:]).take(ended.ravel().nonzero()[0], axis=0),
            in_play,
            {"environment": perf_counter() - began},
            following,
        )

    def _places_to_tell(self, rows: dict[str, Any], ended: Array) -> Array:
        """Reading every step takes far longer than playing it. A success signal is read only where it may change."""
        active: Array = rows["active"]
        if self._tells_every_step:
            return active
        is_read, keys = ended.copy(), self._readers.scorer.success_keys
        for signal in jax.tree.leaves([rows["infos"][key] for key in keys & rows["infos"].keys()]):
            has_changed = (signal[1:] != signal[:-1]).reshape(*active[1:].shape, signal[0, 0].size).any(axis=2)
            is_read[0] = True
            is_read[1:] |= has_changed | ended[:-1]
        return np.asarray(is_read & active)

    def _tell_readers(self, rows: dict[str, Any], ended: Array) -> None:
        """Puts one step after another into the batch, as if it had just been played."""
        batch, scorer, hooks, width = self._batch, self._readers.scorer, self._readers.hooks, ended.shape[1]
        is_told = self._places_to_tell(rows, ended)
        jobs = self._jobs.jobs_in(ended)
        first = rows["active"] & np.concatenate([~self._jobs.in_play[None], ended[:-1]])
        for time in np.flatnonzero(is_told.any(axis=1)).tolist():
            slots = np.flatnonzero(is_told[time]).tolist()
            ends = np.flatnonzero(ended[time]).tolist()
            if self._tells_every_step:
                begun = {slot: jobs[time, slot].item() for slot in np.flatnonzero(first[time]).tolist()}
                batch.observations, batch.infos.batched = rows["observations"][time], [{}] * width
                scorer.begin(begun)
                for hook in hooks:
                    hook.begin(begun)
                    hook.before_step(slots, rows["actions"][time].astype(batch.action_layout.dtype), self._no_source)
            batch.observations = rows["next_observations"][time]
            batch.infos.batched = [each_array(itemgetter(time), rows["infos"])] * width
            scorer.after_step(slots)
            scorer.end(ends, jobs[time]["episode"].tolist())
            for hook in hooks:
                hook.after_step(slots, rows["rewards"][time].astype(np.float64), ends)

    def _columns(self, rows: dict[str, Any]) -> dict[str, Array]:
        columns = {"actions": rows["actions"], "rewards": rows["rewards"]}
        if self._readers.keeps_observations:
            observations, shape = rows["observations"], rows["active"].shape
            boxed = self._batch.observation_layout.boxed(observations.reshape(-1, *observations.shape[2:]))
            columns["observations"] = boxed.reshape(*shape, *boxed.shape[1:])
            columns |= {EXTRA + name: values for name, values in rows["extras"].items()}
        return columns
