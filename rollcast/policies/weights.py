"""Weights on their way from a learner into a policy."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast.data.agents import OTHER_AGENTS, each_array
from rollcast.data.layout import Layout
from rollcast.data.normaliser import Normaliser
from rollcast.errors import InputError, RunError, explain
from rollcast.policies.interface import Context, Policy
from rollcast.policies.kinds import users_part
from rollcast.standalone.generators import is_typed_jax_key


class _TensorObservations:
    """Gives a policy tensors. If its first call fails on their type, it gets NumPy arrays from then on."""

    def __init__(self, policy: Policy, device: str) -> None:
        self._policy, self._device = policy, device
        self._takes_tensors: bool | None = None

    def act(self, observations: object, context: Context) -> Any:
        import torch

        if self._takes_tensors is False:
            return self._policy.act(observations, context)
        tensors = each_array(lambda array: torch.as_tensor(array, device=self._device), observations)
        try:
            result = self._policy.act(tensors, context)
        except Exception as error:
            is_about_the_type = isinstance(error.__cause__ or error, TypeError | AttributeError)
            if self._takes_tensors or not is_about_the_type:
                raise
            try:
                result, self._takes_tensors = self._policy.act(observations, context), False
            except Exception:
                raise error from error.__cause__
            return result
        self._takes_tensors = True
        return result


def with_tensors(policy: Any, device: str) -> Policy:
    """Rollcast's own policies, such as those for model files, take arrays."""
    return _TensorObservations(policy, device) if device and users_part(policy) is not None else policy


@dataclass(frozen=True)
class Weights:
    """One version of a policy's weights, with the statistics that its observations are scaled by."""

    version: int = 0
    values: Any = None  # nested NumPy arrays
    normaliser: Normaliser | None = None


def snapshot(weights: Any) -> Any:
    """A copy as nested NumPy arrays, from NumPy, PyTorch or JAX on any device."""
    if hasattr(weights, "state_dict"):
        weights = weights.state_dict()
    jax = sys.modules.get("jax")
    if jax and not isinstance(weights, dict | list | tuple | None) and not jax.tree_util.all_leaves([weights]):
        return jax.tree.map(snapshot, weights)  # such as Flax's, which keeps its class
    if isinstance(weights, Mapping):
        parts = {key: snapshot(part) for key, part in weights.items()}
        return defaultdict(weights.default_factory, parts) if isinstance(weights, defaultdict) else parts
    if isinstance(weights, list | tuple):
        rebuild: Any = getattr(weights, "_make", list if isinstance(weights, list) else tuple)  # keeps a NamedTuple
        return rebuild(map(snapshot, weights))
    if hasattr(weights, "detach"):
        weights = weights.detach().cpu()
        return (weights.float() if "bfloat" in str(weights.dtype) else weights).numpy().copy()
    if hasattr(weights, "__array__") and not is_typed_jax_key(weights):
        return np.array(weights)
    if weights is None or isinstance(weights, int | float | str) or is_typed_jax_key(weights):
        return weights
    raise InputError(f"Weights must be arrays, or dicts, lists and tuples of them, not a {type(weights).__name__}.")


def check_weights_by_pattern(weights: object, patterns: Sequence[str]) -> None:
    """For a rollout with `policy_for`. `patterns` are those whose policies take weights."""
    if not (isinstance(weights, Mapping) and weights and weights.keys() <= set(patterns)):
        example = "{" + ", ".join(f"{pattern!r}: weights" for pattern in patterns) + "}"
        raise InputError(
            f"With policy_for, weights are a dict by pattern, in which {OTHER_AGENTS!r} stands for the rollout's own "
            f"policy. Give some or all of {example}: only those policies take weights."
        )


def load_module(module: Any, values: Mapping[str, Any]) -> None:
    import torch

    module.load_state_dict({name: torch.as_tensor(value) for name, value in values.items()})
    module.eval()


class _Normalised:
    """A policy whose observations are scaled first."""

    def __init__(self, policy: Policy, layout: Layout, normaliser: Normaliser) -> None:
        self._policy, self._layout, self._normaliser = policy, layout, normaliser

    def act(self, observations: object, context: Context) -> Any:
        return self._policy.act(self._normaliser.observations(self._layout, observations), context)


def with_weights(policy: Any, layout: Layout, weights: Weights, tensor_device: str = "") -> Policy:
    """Loads the weights into the policy, and wraps it so that it gets normalised observations or tensors."""
    try:
        if weights.values is not None:
            values = snapshot(weights.values)  # those in Ray's store are read-only
            if hasattr(policy, "set_weights"):
                policy.set_weights(values)
            elif hasattr(policy, "load_state_dict"):
                load_module(policy, values)
            else:
                raise InputError("A class that takes weights must act on a whole batch: act(observations, context).")
        if hasattr(policy, "load_state_dict"):
            policy.eval()
    except Exception as error:
        raise RunError(
            f"The policy could not take version {weights.version} of the weights:\n{explain(error)}"
        ) from None
    policy = with_tensors(policy, tensor_device)
    return _Normalised(policy, layout, weights.normaliser) if weights.normaliser else policy
