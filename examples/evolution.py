"""Co-design by the cross-entropy method: each generation changes both the pole's length and the controller.

python examples/evolution.py
"""

import gymnasium as gym
import numpy as np

import rollcast


def make(half_length=0.5, render_mode=None):
    env = gym.make("CartPole-v1", render_mode=render_mode, max_episode_steps=200)
    env.unwrapped.length = half_length
    env.unwrapped.polemass_length = env.unwrapped.masspole * half_length
    return env


class Linear:
    def __init__(self, observation_space, action_space):
        self.weights = np.zeros(observation_space.shape)

    def set_weights(self, weights):
        self.weights = weights

    def act(self, observations, context):
        return (observations @ self.weights > 0).astype(int)


def main(generations=5, size=16, episodes=4):
    rng, mean, spread, history = np.random.default_rng(0), np.zeros(5), np.array([1, 1, 1, 1, 0.3]), []
    with rollcast.Rollout(make, Linear, best=1) as rollout:
        for number in range(generations):
            genes = rng.normal(mean, spread, (size, 5))
            individuals = [rollcast.Individual(each[:4], {"half_length": 0.5 * np.exp(each[4])}) for each in genes]
            fitness = np.zeros(size)
            for episode in rollout.generation(individuals, episodes):
                fitness[episode.individual] += episode.return_ / episodes
            elite = genes[np.argsort(-fitness)[: size // 4]]
            mean, spread = elite.mean(axis=0), elite.std(axis=0) + 0.05
            history.append(fitness.mean())
            print(f"Generation {number}: mean return {history[-1]:.0f}, half length {0.5 * np.exp(mean[4]):.2f}")
    print(f"Each generation's best video is under {rollout.folder}/videos")
    return history


if __name__ == "__main__":
    main()
