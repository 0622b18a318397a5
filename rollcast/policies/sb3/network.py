"""Builds an agent's network with today's Stable-Baselines3, whichever version saved it."""

import importlib
import inspect
import io
import pickle
import re
from typing import Any

import torch

from rollcast.core.errors import InputError
from rollcast.policies.sb3.agent import TRUST, Agent, Library


def _real(value: Any) -> Any:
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
