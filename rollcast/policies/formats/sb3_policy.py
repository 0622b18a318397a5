"""Plays a Stable-Baselines3 agent as its `predict` would, behind its normalisation and frame stack."""

import importlib
import inspect
import io
import pickle
import re
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.preprocessing import preprocess_obs

from rollcast.data.records import Array
from rollcast.errors import InputError
from rollcast.policies.formats.sb3_agent import STATISTICS, TRUST, Agent, Library
from rollcast.policies.formats.torch_policy import torch_device
from rollcast.policies.interface import Context
from rollcast.policies.sampling import choose, normal, uniform
from rollcast.policies.weights import load_module
from rollcast.private.libraries import best_actions
from rollcast.standalone.signatures import parameters


def _real(value: object) -> Any:
    if isinstance(value, bytes):
        return pickle.loads(value)  # kept only under --trust-code
    if isinstance(value, Library):
        found = getattr(importlib.import_module(value.module), value.name, None)
        if not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
            raise InputError(f"The agent names {value.module}.{value.name}, which is no network class. {TRUST}")
        return found
    if isinstance(value, dict):
        return {key: _real(part) for key, part in value.items()}
    return [_real(part) for part in value] if isinstance(value, list) else value


def _modernise(kwargs: dict[str, Any], weights: dict[str, Any]) -> None:
    layers = kwargs.get("net_arch")
    if isinstance(layers, list) and layers and isinstance(layers[-1], dict):  # shared layers, then two heads
        kwargs["net_arch"] = {head: [*layers[:-1], *layers[-1].get(head, [])] for head in ("pi", "vf")}
    if "action_net.weight" in weights and not any(key.startswith("value_net.") for key in weights):  # old linear ARS
        for part in [part for part in ("weight", "bias") if f"action_net.{part}" in weights]:
            weights[f"action_net.0.{part}"] = weights.pop(f"action_net.{part}")
    shared = sum(bool(re.fullmatch(r"mlp_extractor\.shared_net\.\d+\.weight", key)) for key in weights)
    old = {key: weights.pop(key) for key in list(weights) if shared and key.startswith("mlp_extractor.")}
    for key, value in old.items():  # each head gets the shared layers before its own
        _, net, position, part = key.split(".")
        for head in ("policy_net", "value_net"):
            if net in (head, "shared_net"):
                offset = 2 * shared if net == head else 0  # each layer is followed by its activation
                weights[f"mlp_extractor.{head}.{int(position) + offset}.{part}"] = value


def build_network(agent: Agent, device: str) -> Any:
    network = pickle.loads(agent.network) if agent.network else _from_weights(agent)
    network.to(device).set_training_mode(False)
    return network


def _from_weights(agent: Agent) -> Any:
    kind, kwargs = _real(agent.policy_class), dict(_real(agent.policy_kwargs))
    weights = torch.load(io.BytesIO(agent.weights), map_location="cpu", weights_only=True)
    _modernise(kwargs, weights)
    kwargs |= {"lr_schedule": lambda _: 0.0, "ortho_init": False}
    kwargs |= {"use_sde": True} if "log_std" in weights and weights["log_std"].ndim == 2 else {}
    with_constructor = [each for each in kind.__mro__ if "__init__" in vars(each)]
    parameters = [inspect.signature(each.__init__).parameters for each in with_constructor]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters[0].values()):
        parameters = parameters[:1]
    known = {name: value for name, value in kwargs.items() if any(name in each for each in parameters)}
    network = kind(agent.observation_space, agent.action_space, **known)
    missing = network.load_state_dict(weights, strict=False).missing_keys
    # Old files lack the two aliases of a shared extractor, and acting needs no critic.
    if lacking := [key for key in missing if not re.match(r"(pi|vf)_features_extractor|critic|\w+_target", key)]:
        raise InputError(f"{agent.name} lacks the weights {', '.join(lacking[:3])}. Save it again.")
    return network


class _Input:
    """One entry of the observation, on its way to the form that the network was trained on."""

    def __init__(
        self, given: Space[Any] | None, trained: Space[Any], scale: tuple[Array, Array] | None, clip: float
    ) -> None:
        self.scale, self._clip = scale, clip
        self._transposed, self._axis, self.depth = False, -1, 1
        self._stack = np.empty(0)
        # VecNormalize lay outside VecFrameStack, so its statistics are for the whole stack.
        self._scales_stack = bool(scale and given and np.size(scale[0]) > np.prod(given.shape or ()))
        if isinstance(given, spaces.Box) and isinstance(trained, spaces.Box) and len(given.shape) == len(trained.shape):
            shape, wanted = given.shape, trained.shape
            image = len(shape) == 3 and given.dtype == np.uint8
            self._transposed = image and shape != wanted and shape[:2] == wanted[1:]
            shape = (shape[2], *shape[:2]) if self._transposed else shape
            self._axis = -3 if image else -1
            self.depth = max(1, wanted[self._axis] // shape[self._axis])
            stacked = list(shape)
            stacked[self._axis] *= self.depth
            self.fits = tuple(stacked) == wanted
            # Stacking repeats the bounds, which tells it from another environment of twice the size.
            if self.fits and self.depth > 1 and not image:
                bounds = np.repeat(given.high, self.depth, axis=-1), np.tile(given.high, self.depth)
                self.fits = any(np.allclose(each, trained.high) for each in bounds)
        else:
            self.fits = type(given) is type(trained) and spaces.flatdim(given or trained) == spaces.flatdim(trained)
            self.fits = self.fits and np.array_equal(getattr(given, "start", 0), getattr(trained, "start", 0))
        if self.fits and scale and spaces.flatdim(trained) / np.size(scale[0]) not in (1, self.depth):
            raise InputError(
                f"The statistics are for observations of shape {np.shape(scale[0])}, and the agent observes "
                f"{trained.shape}. Give its own with --policy-arg statistics=FILE."
            )

    def __call__(self, values: Array, context: Context) -> Array:
        if self.scale and not self._scales_stack:
            values = self._normalised(values)
        if self._transposed:
            values = values.transpose(0, 3, 1, 2)
        if self.depth == 1:
            return values
        if len(self._stack) != len(values):
            self._stack = np.zeros_like(np.concatenate([values] * self.depth, self._axis))
        self._stack[context.first] = 0
        kept = np.split(self._stack, [values.shape[self._axis]], self._axis)[1]
        self._stack[context.active] = np.concatenate([kept, values], self._axis)[context.active]
        return self._normalised(self._stack) if self._scales_stack else self._stack

    def _normalised(self, values: Array) -> Array:
        assert self.scale
        mean, deviation = self.scale
        if self._scales_stack and mean.shape != values.shape[1:]:  # images were normalised with their channels last
            mean = mean.transpose(2, 0, 1)
            deviation = deviation.transpose(2, 0, 1)
        return np.asarray(np.clip((values - mean) / deviation, -self._clip, self._clip), np.float32)


def _entries(space: Space[Any]) -> dict[Any, Space[Any]]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def _are_same_actions(given: Any, trained: Any) -> bool:
    if type(given) is not type(trained) or spaces.flatdim(given) != spaces.flatdim(trained):
        return False
    bounds = [name for name in ("low", "high", "nvec", "start") if hasattr(trained, name)]
    return all(np.allclose(np.ravel(getattr(given, name)), np.ravel(getattr(trained, name))) for name in bounds)


def _masks(context: Context, size: int) -> Array:
    masks = np.ones((len(context.active), size), bool)
    from_method = context.ask_envs("action_masks")
    for row in context.active.nonzero()[0].tolist():
        mask = context.infos[row].get("action_mask") if from_method[row] is None else from_method[row]
        if mask is None:
            raise InputError(
                "MaskablePPO needs action masks, and would make illegal moves without them. The environment has no "
                "action_masks() and no info['action_mask'], or the policy is on a server, which gets neither. Wrap the "
                "environment in sb3_contrib's ActionMasker, as in training, and give the agent's file as --policy."
            )
        masks[row] = np.concatenate([np.ravel(part) for part in mask])
    return masks


class Sb3Policy:
    """Plays a Stable-Baselines3 agent for a batch of slots."""

    respects_active = True

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], agent: Agent, deterministic: bool, device: str
    ) -> None:
        given, trained = _entries(observation_space), agent.action_space
        self._inputs = {
            key: _Input(given.get(key), space, agent.statistics.get(key), agent.clip)
            for key, space in _entries(agent.observation_space).items()
        }
        if not (_are_same_actions(action_space, trained) and all(each.fits for each in self._inputs.values())):
            raise InputError(
                f"{agent.name} is a policy for another environment. It observes {agent.observation_space} and acts in "
                f"{trained}, but this one has {observation_space} and {action_space}. Check the id and the wrappers."
            )
        self._agent, self._deterministic, self._device = agent, deterministic, device
        self._network = build_network(agent, torch_device(device))
        self.stacks_frames = any(each.depth > 1 for each in self._inputs.values())
        self._memory: Any = None
        self._takes_masks = "action_masks" in parameters(self._network.predict)
        is_built_in = type(self._network).__module__.startswith("stable_baselines3.")  # a subclass may act otherwise
        is_actor_critic = hasattr(self._network, "mlp_extractor")
        self._is_plain_discrete = is_built_in and is_actor_critic and isinstance(trained, spaces.Discrete)

    def act(self, observations: Any, context: Context) -> Array:
        network, space = self._network, self._agent.action_space
        with torch.inference_mode():
            tensors = {
                key: torch.as_tensor(
                    prepare(observations if key is None else observations[key], context), device=self._device
                )
                for key, prepare in self._inputs.items()
            }
            actions: Array = self._best(tensors.get(None, tensors), context).cpu().numpy()
            actions = actions if self._deterministic else self._sampled(actions, context)
        actions = actions.reshape(len(context.active), *(space.shape or ()))
        if isinstance(space, spaces.Box):
            return np.asarray(
                network.unscale_action(actions) if network.squash_output else actions.clip(space.low, space.high)
            )
        return actions  # the library ignores a Discrete space's `start`, in training too

    def _best(self, inputs: Any, context: Context) -> Any:
        network = self._network
        if hasattr(network, "lstm_actor"):
            layers, _, size = network.lstm_hidden_state_shape
            if self._memory is None or self._memory[0].shape[1] != len(context.active):
                self._memory = [torch.zeros(layers, len(context.active), size, device=self._device)] * 2
            first, active = (torch.tensor(flags, device=self._device) for flags in (context.first, context.active))
            actions, memory = best_actions(network, inputs, tuple(self._memory), first.float())
            self._memory = [
                torch.where(active[:, None], new, old) for new, old in zip(memory, self._memory, strict=True)
            ]
            return actions
        if self._takes_masks:
            size = spaces.flatdim(self._agent.action_space)
            if isinstance(self._agent.action_space, spaces.MultiBinary):  # each bit has a mask for 0 and one for 1
                size *= 2
            return best_actions(network, inputs, action_masks=_masks(context, size))
        if self._deterministic and self._is_plain_discrete:
            # Building a distribution only to take its mode would cost more than the network.
            features = network.pi_features_extractor(
                preprocess_obs(inputs, network.observation_space, network.normalize_images)
            )
            return network.action_net(network.mlp_extractor.forward_actor(features)).argmax(dim=1)
        return best_actions(network, inputs)

    def _sampled(self, best: Array, context: Context) -> Array:
        """Draws with each episode's own generator from the distribution that `_best` left behind."""
        head = getattr(getattr(self._network, "actor", self._network), "action_dist", None)
        if head is None:  # Q-learning explores at its last rate; a deterministic actor has nothing to draw
            if not isinstance(space := self._agent.action_space, spaces.Discrete):
                return best
            draws = uniform(context, (2,))
            return np.where(draws[:, 0] < self._agent.exploration_rate, (draws[:, 1] * space.n).astype(int), best)
        found = getattr(head, "distributions", None) or head.distribution
        if isinstance(found, torch.distributions.Normal):
            values = found.loc.cpu().numpy() + found.scale.cpu().numpy() * normal(context, best.shape[1:])
            return np.asarray(np.tanh(values) if self._network.squash_output else values)
        if isinstance(found, torch.distributions.Bernoulli):
            return np.asarray(uniform(context, best.shape[1:]) < found.probs.cpu().numpy())
        return np.stack(
            [choose(each.logits.cpu().numpy(), context) for each in (found if isinstance(found, list) else [found])], 1
        )


class HeldSb3Policy(Sb3Policy):
    """A model that the caller holds, and may go on training."""

    def set_weights(self, weights: dict[str, Any]) -> None:
        for key, scale in weights.pop(STATISTICS, {}).items():
            self._inputs[key].scale = scale
        load_module(self._network, weights)
