"""Trains a recurrent PyTorch policy, and evaluates it as it learns. docs/training.md explains it.

The network sees CartPole's position and angle but not their speeds, so it has to remember earlier steps. It learns to
imitate a controller that sees everything, on the states that it reaches itself (DAgger).
"""

import torch

import rollcast

LENGTH, BATCH, HIDDEN = 32, 32, 32


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = torch.nn.GRUCell(2, HIDDEN), torch.nn.Linear(HIDDEN, 2)

    def forward(self, observations, state, first):
        """One step. `first` marks the rows whose episode begins, which must forget their state."""
        seen = observations[:, [0, 2]] * torch.tensor([1.0, 20.0])
        state = self.cell(seen, torch.where(first[:, None], 0.0, state))
        return self.head(state), state


class Policy:
    """Each worker builds one, and calls it with one row for each of its environments."""

    def __init__(self, observation_space, action_space):
        self.network, self.state = Network(), torch.zeros(1, HIDDEN)

    def set_weights(self, weights):
        self.network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    @torch.no_grad()
    def act(self, observations, context):
        logits, self.state = self.network(torch.tensor(observations), self.state, torch.tensor(context.first))
        return logits.argmax(dim=1).numpy()


def imitation_loss(network, fragment, state):
    """Also gives the state with which the next fragment goes on."""
    observations, logits = torch.tensor(fragment.observations), []
    for step, first in zip(observations, torch.tensor(fragment.first), strict=True):
        step_logits, state = network(step, state, first)
        logits.append(step_logits)
    wanted = (observations @ torch.tensor([0.03, 0.1, 1.0, 0.3]) > 0).long()
    return torch.nn.functional.cross_entropy(torch.cat(logits), wanted.flatten()), state.detach()


def main(updates=100):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    network, state = Network(), torch.zeros(BATCH, HIDDEN)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
    with rollcast.Rollout("CartPole-v1", Policy, max_steps=200, max_lag=0, best=0) as rollout:
        rollout.set_weights(network)
        for update, fragment in enumerate(rollout.fragments(LENGTH, BATCH, count=updates), 1):
            loss, state = imitation_loss(network, fragment, state)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            rollout.set_weights(network)
            if update % 25 == 0:
                stage = rollout.evaluate(20, label=update * LENGTH * BATCH)
                print(f"After {stage.steps:,} steps: mean return {stage.mean:.1f}")
    print(f"rollcast view runs/{rollout.folder.name}")


if __name__ == "__main__":
    main()
