"""Proximal policy optimisation (Schulman et al., 2017), on fragments from the public feed."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rollcast.data.agents import each_array
from rollcast.data.records import Array
from rollcast.data.transitions import Fragment
from rollcast.learner.hyperparameters import Hyperparameters
from rollcast.policies.ppo import HALF_LOG_TAU, STRIDES, Inputs, cnn_features

ADAM_NAMES = {"step": "step", "mean": "exp_avg", "square": "exp_avg_sq"}  # as stored, and as PyTorch has them


def advantages(
    rewards: Array, values: Array, next_values: Array, terminated: Array, ended: Array, gamma: float, lam: float
) -> Array:
    """Generalised advantage estimates, for (length, batch) arrays. A truncated episode bootstraps."""
    estimates: Array = rewards + gamma * next_values * ~terminated - values
    for time in reversed(range(len(rewards) - 1)):
        estimates[time] += gamma * lam * ~ended[time] * estimates[time + 1]
    return estimates


def _initialised(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def _mlp(sizes: list[int], last_gain: float) -> nn.ModuleList:
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(sizes)]
    return nn.ModuleList([*map(_initialised, layers[:-1]), _initialised(layers[-1], last_gain)])


def _apply_mlp(layers: list[Any], values: Tensor) -> Tensor:
    for layer in layers[:-1]:
        values = nn.functional.linear(values, layer.weight, layer.bias).tanh()
    return nn.functional.linear(values, layers[-1].weight, layers[-1].bias)


class Network(nn.Module):
    """Separate actor and critic. For images they share one CNN, and need no hidden layers of their own."""

    def __init__(self, inputs: Inputs, action_space: Space[Any], hidden: list[int]) -> None:
        super().__init__()
        vector, image = inputs(inputs.layout.tree(inputs.layout.blank(1)))
        width, outputs = vector.shape[1], spaces.flatdim(action_space)
        if image is not None:
            channels = [image.shape[1], 32, 64, 64]
            size = np.array(image.shape[2:])
            self.eye = nn.ModuleList()
            for (a, b), kernel, stride in zip(itertools.pairwise(channels), (8, 4, 3), STRIDES, strict=True):
                self.eye.append(_initialised(nn.Conv2d(a, b, kernel, stride)))
                size = (size - kernel) // stride + 1
            self.eye.append(_initialised(nn.Linear(64 * int(size.prod()), 512)))
            width, hidden = width + 512, hidden if width else []
        self.actor = _mlp([width, *hidden, outputs], 0.01)
        self.critic = _mlp([width, *hidden, 1], 1)
        self.log_std = nn.Parameter(torch.zeros(outputs))
        self._heads = list(self.actor), list(self.critic)

    def forward(self, vector: Tensor, image: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if image is not None:
            vector = torch.cat([vector, cnn_features(image, dict(self.named_parameters()))], dim=1)
        return _apply_mlp(self._heads[0], vector), _apply_mlp(self._heads[1], vector)[:, 0]


class Ppo:
    """The policy and value networks, and their update from one fragment."""

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], settings: Hyperparameters, seed: int, device: str
    ) -> None:
        self._settings, self._device, self._seed = settings, device, seed
        self._inputs = Inputs(observation_space)
        self._discrete = isinstance(action_space, spaces.Discrete)
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.network = Network(self._inputs, action_space, list(settings.hidden)).to(device)
        # All parameters are views of one tensor, so clipping and Adam each take one operation.
        parameters = list(self.network.parameters())
        self._flat = nn.utils.parameters_to_vector(parameters).detach()
        self._gradient = self._flat.grad = torch.zeros_like(self._flat)
        sizes = [parameter.numel() for parameter in parameters]
        views = torch.split(self._flat, sizes), torch.split(self._gradient, sizes)
        for parameter, values, gradient in zip(parameters, *views, strict=True):
            parameter.data = values.view_as(parameter)
            parameter.grad = gradient.view_as(parameter)
        self._adam = torch.optim.Adam([self._flat], eps=1e-5, fused=True)
        self.optimiser = {name: torch.zeros_like(self._flat) for name in ADAM_NAMES}
        self.optimiser["step"] = torch.zeros((), device=device)
        self._adam.state[self._flat] = {theirs: self.optimiser[own] for own, theirs in ADAM_NAMES.items()}

    def restore(self, network: dict[str, Array], optimiser: dict[str, Array]) -> None:
        self.network.load_state_dict({name: torch.tensor(value) for name, value in network.items()})
        for name, value in optimiser.items():
            self.optimiser[name].copy_(torch.tensor(value))

    def _tensors(self, observations: object) -> list[Tensor]:
        flat = each_array(lambda array: array.reshape(-1, *array.shape[2:]), observations)
        return [torch.as_tensor(part, device=self._device) for part in self._inputs(flat) if part is not None]

    @torch.no_grad()
    def _values(self, inputs: list[Tensor], shape: tuple[int, ...]) -> Array:
        chunks = zip(*(part.split(4096 if len(inputs) == 1 else 256) for part in inputs), strict=True)  # type: ignore[no-untyped-call]
        return torch.cat([self.network(*chunk)[1] for chunk in chunks]).cpu().numpy().reshape(shape)

    def update(self, fragment: Fragment, progress: float) -> bool:
        """Learn from one fragment. `progress` runs from 0 to 1. False if the network has diverged."""
        settings = self._settings
        shape = fragment.rewards.shape
        inputs = self._tensors(fragment.observations)
        values = self._values(inputs, shape)
        next_values = self._values(self._tensors(fragment.next_observations), shape)
        ended = fragment.terminated | fragment.truncated | ~fragment.active
        advantage = advantages(
            fragment.rewards, values, next_values, fragment.terminated, ended, settings.gamma, settings.gae_lambda
        )
        columns = [torch.as_tensor(fragment.extras["choice"], device=self._device).flatten(0, 1)]
        columns += [
            torch.as_tensor(each.ravel(), dtype=torch.float32, device=self._device)
            for each in (fragment.extras["log_prob"], advantage, advantage + values)
        ]
        self._adam.param_groups[0]["lr"] = settings.learning_rate * (1 - progress if settings.anneal else 1)
        rng = np.random.default_rng([self._seed, int(self.optimiser["step"])])
        for _ in range(settings.epochs):
            order = rng.permutation(np.flatnonzero(fragment.active))
            for rows in np.array_split(order, max(1, len(order) // settings.minibatch)):
                chosen = torch.as_tensor(rows, device=self._device)
                self._gradient.zero_()
                self._loss(*(each.index_select(0, chosen) for each in (*columns, *inputs))).backward()  # type: ignore[no-untyped-call]
                nn.utils.clip_grad_norm_(self._flat, settings.max_gradient)
                self._adam.step()
        return bool(self._flat.isfinite().all() and self.network.log_std.exp().isfinite().all())

    def _loss(
        self, choices: Tensor, old_log_probs: Tensor, advantage: Tensor, targets: Tensor, *inputs: Tensor
    ) -> Tensor:
        settings, (outputs, values) = self._settings, self.network(*inputs)
        if self._discrete:
            all_log_probs = outputs.log_softmax(dim=1)
            log_probs = all_log_probs.gather(1, choices[:, None])[:, 0]
        else:
            log_std = self.network.log_std
            log_probs = (
                -0.5 * ((choices - outputs) / log_std.exp()).square().sum(dim=1) - (log_std + HALF_LOG_TAU).sum()
            )
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        ratios = (log_probs - old_log_probs).exp()
        loss = -torch.minimum(ratios * advantage, ratios.clamp(1 - settings.clip, 1 + settings.clip) * advantage).mean()
        if settings.entropy:
            entropy = -(all_log_probs.exp() * all_log_probs).sum(dim=1).mean() if self._discrete else log_std.sum()
            loss = loss - settings.entropy * entropy
        return loss + settings.value_weight * nn.functional.mse_loss(values, targets)
