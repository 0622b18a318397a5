"""The policy that `rollcast train` trains, as actors play it: an MLP in NumPy, after a CNN in PyTorch for images."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from gymnasium import Space, spaces

from rollcast import usercode
from rollcast.data.layout import Layout
from rollcast.data.normaliser import Normaliser
from rollcast.data.records import Array
from rollcast.errors import InputError, brief
from rollcast.policies.interface import Context, Decision
from rollcast.policies.sampling import choose, normal

CHECKPOINT, CHECKPOINT_FORMAT = "checkpoint.safetensors", 1
STRIDES = (4, 2, 1)  # of the three convolutions
HALF_LOG_TAU = 0.5 * np.log(2 * np.pi)
TRAINING_POLICY = "rollcast.policies.ppo:PpoPolicy"  # as trained runs have stored it, wherever the class may move


def read_checkpoint(content: bytes, name: object) -> tuple[dict[str, Any], dict[str, dict[str, Array]]]:
    """Its notes, and its arrays by section: network, statistics and optimiser."""
    try:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        notes, arrays = json.loads(header["__metadata__"]["rollcast"]), safetensors.numpy.load(content)
    except Exception as error:
        raise InputError(f"{name} is cut off, or is no checkpoint of `rollcast train` ({brief(error)}).") from None
    if notes["format"] > CHECKPOINT_FORMAT:
        raise InputError(
            f"{name} has format {notes['format']}, and this Rollcast reads {CHECKPOINT_FORMAT}. Upgrade Rollcast."
        )
    sections: dict[str, dict[str, Array]] = {"network": {}, "statistics": {}, "optimiser": {}}
    for key, array in arrays.items():
        section, _, name = key.partition("/")
        sections.setdefault(section, {})[name] = array
    return notes, sections


class Inputs:
    """Observations as the network takes them: one vector, and at most one image with its channels first."""

    def __init__(self, space: Space[Any]) -> None:
        self.layout = Layout(space)
        self._leaves = [leaf for _, leaf in self.layout.leaves.values()]
        shapes = [leaf.shape or () for leaf in self._leaves]
        # The convolutions need 36 pixels each way. Anything smaller is flattened.
        self.image = next((n for n, shape in enumerate(shapes) if len(shape) == 3 and sorted(shape)[1] >= 36), None)
        self.flattened_images = [
            leaf
            for place, (leaf, shape) in enumerate(zip(self._leaves, shapes, strict=True))
            if place != self.image and leaf.dtype == np.uint8 and len(shape) > 1 and sorted(shape)[-2] >= 36
        ]

    def __call__(self, observations: object) -> tuple[Array, Array | None]:
        parts = self.layout.parts(observations)
        vectors, image = [np.zeros((len(parts[0]), 0), np.float32)], None
        for position, (leaf, part) in enumerate(zip(self._leaves, parts, strict=True)):
            if position == self.image:
                image = part.transpose(0, 3, 1, 2) if part.shape[3] < part.shape[1] else part
            elif isinstance(leaf, spaces.Discrete):
                vectors.append(part[:, None] == leaf.start + np.arange(leaf.n))
            elif part.dtype != object:  # text is left out
                vectors.append(part.reshape(len(part), -1))
        return np.concatenate(vectors, axis=1, dtype=np.float32), image


def cnn_features(image: Any, weights: Mapping[str, Any]) -> Any:
    """The convolutions of Mnih et al. (2015), on tensors. The learner and the actors share this."""
    functional = usercode.require("torch.nn.functional", "A policy for images")
    values = image.float() if image.is_floating_point() else image / 255
    for layer, stride in enumerate(STRIDES):
        values = functional.conv2d(values, weights[f"eye.{layer}.weight"], weights[f"eye.{layer}.bias"], stride).relu()
    return functional.linear(values.flatten(1), weights["eye.3.weight"], weights["eye.3.bias"]).relu()


class PpoPolicy:
    """Plays the network that `rollcast train` is training."""

    respects_active = True

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], deterministic: bool = False) -> None:
        if not isinstance(action_space, spaces.Discrete | spaces.Box):
            raise InputError(
                f"Rollcast's PPO acts in Discrete or Box spaces, not {action_space}. Wrap the environment."
            )
        self._inputs = Inputs(observation_space)
        self._space = action_space
        self._deterministic = deterministic
        self._layers: list[tuple[Array, Array]] = []

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        count = sum(name.startswith("actor.") for name in weights) // 2
        self._layers = [(weights[f"actor.{n}.weight"].T.copy(), weights[f"actor.{n}.bias"]) for n in range(count)]
        self._log_std = weights["log_std"]
        if self._inputs.image is not None:
            self._torch = usercode.require("torch", "A policy for images")
            self._cnn_weights = {
                name: self._torch.tensor(value) for name, value in weights.items() if name.startswith("eye.")
            }

    def act(self, observations: object, context: Context) -> Any:
        values, image = self._inputs(observations)
        if image is not None:
            values = np.concatenate(
                [values, cnn_features(self._torch.as_tensor(image), self._cnn_weights).numpy()], axis=1
            )
        for weight, bias in self._layers[:-1]:
            values = np.tanh(values @ weight + bias)
        outputs = values @ self._layers[-1][0] + self._layers[-1][1]
        space = self._space
        if isinstance(space, spaces.Discrete):
            if self._deterministic:
                return outputs.argmax(axis=1) + space.start
            choices = choose(outputs, context)
            outputs = outputs - outputs.max(axis=1, keepdims=True)
            log_probs = outputs[np.arange(len(choices)), choices] - np.log(np.exp(outputs).sum(axis=1))
            return Decision(choices + space.start, {"choice": choices, "log_prob": log_probs})
        noise = np.zeros_like(outputs) if self._deterministic else normal(context, outputs.shape[1:]).astype(np.float32)
        choices = outputs + np.exp(self._log_std) * noise
        log_probs = -(0.5 * noise**2 + self._log_std + HALF_LOG_TAU).sum(axis=1)
        actions = choices.reshape(-1, *space.shape).clip(space.low, space.high)
        actions = actions if np.issubdtype(space.dtype, np.floating) else np.rint(actions)
        return Decision(actions, {"choice": choices, "log_prob": log_probs})


class TrainedPolicy(PpoPolicy):
    """A checkpoint: the weights, behind their frozen statistics."""

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], content: bytes, deterministic: bool, device: str
    ) -> None:
        super().__init__(observation_space, action_space, deterministic)
        notes, sections = read_checkpoint(content, "The checkpoint")
        if notes["shapes"] != space_shapes(observation_space, action_space):
            raise InputError(
                f"This is a policy for another environment: it was trained on {notes['env']}. Check the id and the "
                "wrappers."
            )
        self.set_weights(sections["network"])
        blank = Normaliser.blank(self._inputs.layout, notes["normalised"], notes["scaled"], 0, frozen=True)
        self._normaliser = blank.restored(sections["statistics"])

    def act(self, observations: object, context: Context) -> Any:
        return super().act(self._normaliser.observations(self._inputs.layout, observations), context)


def space_shapes(*each: Space[Any]) -> list[dict[str, Any]]:
    return [
        {
            path: int(leaf.n) if isinstance(leaf, spaces.Discrete) else list(leaf.shape or ())
            for path, (_, leaf) in Layout(space).leaves.items()
        }
        for space in each
    ]
