"""The gradient of PPO's loss for small MLPs on a CPU, by hand: autograd's overhead is most of such a step."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rollcast.core.records import Array
from rollcast.learner.hyperparameters import Hyperparameters
from rollcast.policies.ppo import HALF_LOG_TAU


class _Mlp:
    """A tanh MLP in NumPy, which reads and writes the memory of PyTorch's parameters and gradients."""

    def __init__(self, layers: Iterable[Any]) -> None:
        pairs = [(layer.weight, layer.bias) for layer in layers]
        self._layers = [(weight.data.numpy(), bias.data.numpy()) for weight, bias in pairs]
        self._gradients = [(weight.grad.numpy(), bias.grad.numpy()) for weight, bias in pairs]

    def forward(self, values: Array) -> Array:
        self._inputs: list[Array] = []
        for weight, bias in self._layers:
            self._inputs.append(np.tanh(values, out=values) if self._inputs else values)
            values = values @ weight.T
            values += bias
        return values

    def backward(self, grads: Array) -> None:
        ones = np.ones(len(grads), np.float32)
        for depth, inputs in reversed(list(enumerate(self._inputs))):
            np.matmul(grads.T, inputs, out=self._gradients[depth][0])
            np.matmul(ones, grads, out=self._gradients[depth][1])
            if depth:
                grads = np.dot(grads, self._layers[depth][0])
                grads *= 1 - inputs * inputs


class MlpGradient:
    """Sets the network's gradients to those of `Ppo._loss`."""

    def __init__(self, network: Any, discrete: bool, settings: Hyperparameters) -> None:
        self._actor, self._critic = _Mlp(network.actor), _Mlp(network.critic)
        self._log_std, self._log_std_gradient = network.log_std.data.numpy(), network.log_std.grad.numpy()
        self._discrete, self._settings = discrete, settings

    @np.errstate(all="ignore")  # the learner looks for NaN afterwards
    def __call__(self, choices: Array, old_log_probs: Array, advantage: Array, targets: Array, vector: Array) -> None:
        settings, count, outputs = self._settings, len(vector), self._actor.forward(vector)
        if self._discrete:
            outputs -= outputs.max(axis=1, keepdims=True)
            all_log_probs = outputs - np.log(np.exp(outputs).sum(axis=1, keepdims=True))
            log_probs = all_log_probs[np.arange(count), choices]
        else:
            deviations = (choices - outputs) * np.exp(-self._log_std)
            log_probs = -0.5 * (deviations * deviations).sum(axis=1) - float((self._log_std + HALF_LOG_TAU).sum())
        advantage, ratios = (advantage - advantage.mean()) / (advantage.std() + 1e-8), np.exp(log_probs - old_log_probs)
        clipped = np.where(advantage > 0, ratios > 1 + settings.clip, ratios < 1 - settings.clip)
        log_prob_grads = (np.where(clipped, 0, -advantage * ratios) / count)[:, None]
        if self._discrete:
            probs = np.exp(all_log_probs)
            grads = log_prob_grads * ((np.arange(all_log_probs.shape[1]) == choices[:, None]) - probs)
            if settings.entropy:
                negative_entropy = (probs * all_log_probs).sum(axis=1, keepdims=True)
                grads += settings.entropy / count * probs * (all_log_probs - negative_entropy)
        else:
            grads = log_prob_grads * deviations * np.exp(-self._log_std)
            self._log_std_gradient[:] = log_prob_grads[:, 0] @ (deviations * deviations - 1) - settings.entropy
        self._actor.backward(grads)
        self._critic.backward(2 * settings.value_weight / count * (self._critic.forward(vector) - targets[:, None]))
