"""A Stable-Baselines3 model that the caller holds, played as its `.zip` would be."""

import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from rollcast.core.errors import InputError, brief
from rollcast.policies.sb3.agent import Agent, algorithm_by_module
from rollcast.policies.sb3.statistics import given_file, is_outside, missing_statistics, read_statistics
from rollcast.private.sb3 import LAST_OBSERVATION, ORIGINAL_OBSERVATION

STATISTICS = "rollcast.statistics"  # among a held model's weights: those of its VecNormalize


class HeldModel(NamedTuple):
    """A Stable-Baselines3 model that the user gave as an object."""

    model: Any  # the algorithm, or only its policy
    deterministic: bool  # unless the run says otherwise


def held_model(policy: Any) -> HeldModel | None:
    """For a model, its `policy`, or the `predict` of either, which samples unless it is told not to."""
    if "stable_baselines3" not in sys.modules:
        return None
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy

    if isinstance(policy, BaseAlgorithm | BasePolicy):
        return None if hasattr(policy, "act") or _has_own_predict(policy) else HeldModel(policy, True)
    is_partial = (
        isinstance(policy, functools.partial) and not policy.args and policy.keywords.keys() <= {"deterministic"}
    )
    method, keywords = (policy.func, policy.keywords) if is_partial else (policy, {})
    owner = getattr(method, "__self__", None)
    if isinstance(owner, BaseAlgorithm | BasePolicy) and method.__name__ == "predict" and not _has_own_predict(owner):
        return HeldModel(owner, bool(keywords.get("deterministic", False)))
    return None


def _has_own_predict(model: Any) -> bool:
    """Whether the user has replaced the library's `predict`. It is then called like any function."""
    modules = [getattr(each.predict, "__module__", "") for each in (model, getattr(model, "policy", model))]
    return not all(module.startswith(("stable_baselines3.", "sb3_contrib.")) for module in modules)


def agent_of(model: Any, policy_args: Mapping[str, Any]) -> Agent:
    network = getattr(model, "policy", model)
    try:
        pickled = cloudpickle.dumps(network)  # unlike deepcopy, this takes the tensors that training left behind
    except Exception as error:
        raise InputError(f"The model cannot be copied ({brief(error)}). Save it, and give its .zip.") from None
    return Agent(
        name=type(model).__name__,
        algorithm=algorithm_by_module(type(network).__module__) or type(model).__name__,
        policy_class=b"",
        policy_kwargs={},
        weights=b"",
        network=pickled,
        observation_space=network.observation_space,
        action_space=network.action_space,
        exploration_rate=getattr(model, "exploration_rate", 0.0),
        **_first_statistics(model, policy_args),
    )


def with_current_statistics(weights: Any, policy: Any, policy_args: Mapping[str, Any]) -> Any:
    """For a held model, a snapshot of its weights also gets the statistics that go with them now."""
    held = None if "statistics" in policy_args else held_model(policy)
    if held and isinstance(weights, dict) and (found := _statistics(held.model)):
        return weights | {STATISTICS: found["statistics"]}
    return weights


def _normaliser(model: Any) -> Any:
    return model.get_vec_normalize_env() if hasattr(model, "get_vec_normalize_env") else None


def _first_statistics(model: Any, policy_args: Mapping[str, Any]) -> dict[str, Any]:
    if "statistics" in policy_args:
        file = given_file(policy_args["statistics"])
        return read_statistics(file) if file else {}
    if hasattr(model, "buffer_size"):
        was_normalised = is_outside(getattr(model, LAST_OBSERVATION, None), model.observation_space)
    else:
        was_normalised = getattr(model, ORIGINAL_OBSERVATION, None) is not None
    if was_normalised and _normaliser(model) is None:
        raise missing_statistics("The model")
    return _statistics(model)


def _statistics(model: Any) -> dict[str, Any]:
    """Those of the VecNormalize that it trains in, if any."""
    normaliser = _normaliser(model)
    if normaliser is None or not normaliser.norm_obs:
        return {}
    by_key = normaliser.obs_rms if isinstance(normaliser.obs_rms, dict) else {None: normaliser.obs_rms}
    scales = {key: (each.mean.copy(), np.sqrt(each.var + normaliser.epsilon)) for key, each in by_key.items()}
    return {"statistics": scales, "clip": normaliser.clip_obs}
