"""JAX environments and policies, and a plain loop that needs no Rollcast."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from toys import colour_for, length_for

import rollcast


def plain_episode(env, params, seed, policy):
    """As docs/jax.md gives the keys. `policy` takes the observation and its key."""
    key = jax.random.key(seed)
    observation, state = env.reset(key, params)
    observations, actions, rewards = [observation], [], []
    while True:
        actions.append(policy(observation, jax.random.fold_in(key, 2**30 + len(actions))))
        step_key = jax.random.fold_in(key, 2**31 + len(rewards))
        observation, state, reward, terminated, truncated, info = env.step(step_key, state, actions[-1], params)
        observations.append(info["final_observation"])
        rewards.append(reward)
        if terminated or truncated:
            return *map(np.array, (observations, actions, rewards)), bool(terminated), bool(truncated)


def lean(weights, observation, key):
    """Pushes the cart towards the side that the pole leans to, with noise."""
    logit = observation @ weights
    action = (logit + jax.random.normal(key) > 0).astype(jnp.int32)
    return rollcast.Decision(action, {"logit": logit})


LEANING = np.array([0, 0, 20, 3], np.float32)
leaning = rollcast.JaxPolicy(lean, LEANING)


@jax.jit
def upright(observation):
    return (observation[2] > 0).astype(jnp.int32)


@struct.dataclass
class CounterState(environment.EnvState):
    seed: jax.Array


@struct.dataclass
class CounterParams(environment.EnvParams):
    max_steps_in_episode: int = 1000
    bonus: float = 0.0
    nan_at: int = -1  # the step at which episodes with an even seed give NaN


class JaxCounter(environment.Environment):
    """Plays `toys.Counter`'s episodes, and succeeds where the seed is even."""

    @property
    def default_params(self):
        return CounterParams()

    def observation_space(self, params):
        return spaces.Box(0, 2**16, (3,), jnp.float32)

    def action_space(self, params=None):
        return spaces.Discrete(3)

    def get_obs(self, state, params=None, key=None):
        return jnp.array([state.seed >> 16, state.seed & 0xFFFF, state.time], jnp.float32)

    def reset_env(self, key, params):
        state = CounterState(time=0, seed=jax.random.key_data(key)[1])
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        is_even = state.seed % 2 == 0
        reward = jnp.where(is_even & (state.time == params.nan_at), jnp.nan, action / 8 + params.bonus)
        return (
            self.get_obs(state),
            state,
            reward,
            state.time == length_for(state.seed),
            {"t": state.time, "success": is_even},
        )

    def render(self, state, params):
        return np.full((32, 48, 3), colour_for(int(state.seed), int(state.time)), np.uint8)


BONUS = 0


def with_bonus():
    return JaxCounter(), CounterParams(bonus=BONUS)


class WalkState(NamedTuple):
    obs: Any
    reward: Any
    done: Any
    metrics: Any
    info: Any


class Walk:
    """Has Brax's interface: a noisy walk that ends once it is far from its start."""

    action_size = 2

    def reset(self, key):
        key, start = jax.random.split(key)
        zero = jnp.zeros(())
        return WalkState({"at": jax.random.uniform(start, (2,))}, zero, zero, {"far": zero}, {"rng": key})

    def step(self, state, action):
        key, noise = jax.random.split(state.info["rng"])
        at = state.obs["at"] + action + jax.random.normal(noise, (2,))
        far = abs(at).max()
        return WalkState({"at": at}, -far, (far > 5).astype(float), {"far": far}, {"rng": key})
