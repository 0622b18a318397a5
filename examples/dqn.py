"""An off-policy learner: double DQN on Rollcast's replay buffer. Actors play in NumPy; the learner uses PyTorch.

python examples/dqn.py
"""

import copy

import numpy as np
import torch

import rollcast


class EpsilonGreedy:
    def __init__(self, observation_space, action_space):
        self.choices = action_space.n

    def set_weights(self, weights):
        self.epsilon, arrays = weights["epsilon"], list(weights["network"].values())
        self.layers = list(zip(arrays[::2], arrays[1::2], strict=True))

    def act(self, observations, context):
        values = observations
        for weight, bias in self.layers[:-1]:
            values = np.maximum(values @ weight.T + bias, 0)
        best = (values @ self.layers[-1][0].T + self.layers[-1][1]).argmax(axis=1)
        pairs = zip(context.rngs, best, strict=True)
        return [rng.integers(self.choices) if rng.random() < self.epsilon else action for rng, action in pairs]


def loss(online, target, batch, gamma=0.98):
    now, following = torch.tensor(batch.observations), torch.tensor(batch.next_observations)
    with torch.no_grad():
        future = target(following).gather(1, online(following).argmax(1, keepdim=True))[:, 0]
        # Only a true end stops the bootstrap: a time limit does not.
        goal = torch.tensor(batch.rewards).float() + gamma * future * torch.tensor(~batch.terminated)
    return torch.nn.functional.smooth_l1_loss(online(now).gather(1, torch.tensor(batch.actions)[:, None])[:, 0], goal)


def main(fragments=120, workers=None):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    online = torch.nn.Sequential(linear(4, 128), relu(), linear(128, 128), relu(), linear(128, 2))
    optimiser = torch.optim.Adam(online.parameters(), lr=2e-3)
    buffer = rollcast.ReplayBuffer(50_000, samples_per_insert=16, min_size=1000)

    with rollcast.Rollout("CartPole-v1", EpsilonGreedy, workers=workers, envs_per_worker=4, max_lag=0) as rollout:
        rollout.set_weights({"network": online, "epsilon": 1.0})
        for count, fragment in enumerate(rollout.fragments(length=32, batch=8, count=fragments)):
            buffer.add(fragment)
            target = copy.deepcopy(online)
            for batch in buffer.batches(128):
                optimiser.zero_grad()
                loss(online, target, batch).backward()
                optimiser.step()
            rollout.set_weights({"network": online, "epsilon": max(0.02, 1 - count / 30)})
    latest = np.mean([row["return"] for row in rollcast.open(rollout.folder).rows()][-20:])
    print(f"Mean return of the last 20 episodes: {latest:.0f}. Videos are in {rollout.folder}")
    return latest


if __name__ == "__main__":
    main()
