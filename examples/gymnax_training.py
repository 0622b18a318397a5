"""Trains a small network on gymnax's CartPole. On the actors, policy and environment are one compiled program.

pip install ".[gymnax]" && python examples/gymnax_training.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import rollcast

GAMMA, OPTIMISER = 0.98, optax.adam(0.02)


def logits(weights, observations):
    return jnp.tanh(observations @ weights["hidden"]) @ weights["out"]


def act(weights, observation, key):
    return jax.random.categorical(key, logits(weights, observation))


def loss(weights, observations, actions, fell, ended):
    """A policy gradient, in which a step's cost is how soon the pole falls after it."""

    def cost(later, step):
        now = jnp.where(step[1], step[0], GAMMA * later)
        return now, now

    costs = jax.lax.scan(cost, jnp.zeros(fell.shape[1]), (fell, ended), reverse=True)[1]
    log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits(weights, observations)), actions[..., None], -1)[..., 0]
    return (log_probs * (costs - costs.mean(axis=1, keepdims=True))).mean()


@jax.jit
def update(weights, state, *batch):
    changes, state = OPTIMISER.update(jax.grad(loss)(weights, *batch), state)
    return optax.apply_updates(weights, changes), state


def main(updates=60, **options):
    weights = {"hidden": np.random.default_rng(0).normal(size=(4, 32)), "out": np.zeros((32, 2))}
    state = OPTIMISER.init(weights)
    policy = rollcast.JaxPolicy(act, weights)
    with rollcast.Rollout("gymnax:CartPole-v1", policy, max_lag=0, **{"best": 1} | options) as rollout:
        for fragment in rollout.fragments(length=128, batch=512, count=updates):
            ended = fragment.terminated | fragment.truncated
            weights, state = update(weights, state, fragment.observations, fragment.actions, fragment.terminated, ended)
            rollout.set_weights(weights)
        mean = rollout.evaluate(256, best=0).mean
    print(f"Mean return {mean:.0f} after {rollout.summary['steps']:,} steps. The run is in {rollout.folder}")
    return mean


if __name__ == "__main__":
    main()
