"""A policy-gradient learner in JAX, in a Ray actor of its own. Fragments have one shape, so it compiles once.

pip install jax && python examples/jax_learner.py
"""

import asyncio

import numpy as np

import rollcast


class Linear:
    def __init__(self, observation_space, action_space):
        self.weights = np.zeros(observation_space.shape)

    def set_weights(self, weights):
        self.weights = weights

    def act(self, observations, context):
        chance = 1 / (1 + np.exp(-observations @ self.weights))
        return (np.array([rng.random() for rng in context.rngs]) < chance).astype(int)


class Learner:
    def __init__(self, rate):
        import jax
        import jax.numpy as jnp

        self.weights, self.compilations = jnp.zeros(4), 0

        def surrogate(weights, observations, actions, fell):
            # The cost of a step is how soon the pole falls after it.
            _, costs = jax.lax.scan(
                lambda later, now: (jnp.where(now, 1, 0.95 * later),) * 2, 0.0 * fell[0], fell, reverse=True
            )
            log_probs = jax.nn.log_sigmoid((2 * actions - 1) * (observations @ weights))
            return (log_probs * (costs - costs.mean())).mean()

        def update(weights, *batch):
            self.compilations += 1  # runs only while JAX traces
            gradient = jax.grad(surrogate)(weights, *batch)
            return weights - rate * gradient / (jnp.linalg.norm(gradient) + 1e-9)

        self.update = jax.jit(update)

    def learn(self, fragment):
        self.weights = self.update(self.weights, fragment.observations, fragment.actions, fragment.terminated)
        return self.weights

    def result(self):
        return self.compilations


async def main(fragments=40):
    async with rollcast.Rollout("CartPole-v1", Linear, max_lag=0, best=1) as rollout:
        rollout.normalize()
        compilations = await rollout.feed_learner(rollout.fragments(128, 32, fragments), Learner, rate=0.2)
    latest = np.mean([row["return"] for row in rollcast.open(rollout.folder).rows()][-20:])
    print(f"Mean return of the last 20 episodes: {latest:.0f}, after {compilations} compilation(s)")
    return latest, compilations


if __name__ == "__main__":
    asyncio.run(main())
