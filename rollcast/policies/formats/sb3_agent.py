"""A Stable-Baselines3 agent, from a `.zip` or from a model that the caller holds. Reading it runs none of its code."""

import base64
import functools
import io
import json
import re
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import Space, spaces

from rollcast.data.training import SavedTraining
from rollcast.errors import InputError, UntrustedError, brief
from rollcast.policies.formats.sb3_files import (
    Inert,
    given_file,
    is_outside,
    load_inert,
    missing_statistics,
    read_companions,
    read_statistics,
    statistics_file,
)
from rollcast.private.libraries import LAST_OBSERVATION, ORIGINAL_OBSERVATION

LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "torch.nn.")
TRUST = "If you trust whoever made it, pass --trust-code."
BY_MODULE = {"ppo_recurrent": "RecurrentPPO", "recurrent": "RecurrentPPO", "maskable": "MaskablePPO"}
BY_MODULE |= {"qrdqn": "QRDQN", "crossq": "CrossQ"} | {
    name: name.upper() for name in ("dqn", "sac", "td3", "tqc", "ars")
}
HYPERPARAMETERS = ("learning_rate", "gamma", "n_steps", "batch_size", "ent_coef", "gae_lambda", "n_epochs", "tau")
KNOWN_WRAPPERS = {
    "AtariWrapper": "stable_baselines3.common.atari_wrappers:AtariWrapper",
    "TimeFeatureWrapper": "sb3_contrib.common.wrappers:TimeFeatureWrapper",
    "FlatObsWrapper": "minigrid.wrappers:FlatObsWrapper",
    "ImgObsWrapper": "minigrid.wrappers:ImgObsWrapper",
}
STATISTICS = "rollcast.statistics"  # among a held model's weights: those of its VecNormalize


@dataclass(frozen=True)
class Library:
    """A class that Stable-Baselines3 or PyTorch defines."""

    module: str
    name: str


@dataclass(frozen=True)
class Agent:
    """What was read from an agent's file, and from the files beside it."""

    name: str
    algorithm: str
    policy_class: Library | bytes  # bytes are the file's own pickle, kept only where the user trusts it
    policy_kwargs: dict[str, Any] | bytes
    weights: bytes
    observation_space: Space[Any]
    action_space: Space[Any]
    exploration_rate: float
    statistics: dict[str | None, tuple[Any, Any]] = field(default_factory=dict)  # mean and deviation, by key
    clip: float = 10.0
    wrappers: tuple[tuple[str, dict[str, Any]], ...] = ()
    env_args: dict[str, Any] = field(default_factory=dict)
    files: tuple[Path, ...] = ()  # beside the .zip, that were used
    network: bytes = b""  # a pickle of a network that the caller held, in place of a class and weights
    training: SavedTraining = field(default_factory=SavedTraining)

    @property
    def has_shifted_space(self) -> bool:
        """Whether it observes or acts in a Discrete space that does not start at 0."""
        observed = getattr(self.observation_space, "spaces", {"": self.observation_space}).values()
        return any(isinstance(each, spaces.Discrete) and each.start for each in (*observed, self.action_space))

    @property
    def plays_atari(self) -> bool:
        return any(name.endswith(":AtariWrapper") for name, _ in self.wrappers)


def read_agent(path: Path, content: bytes, policy_args: Mapping[str, object], trusted: bool) -> Agent:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            data, weights = json.loads(archive.read("data")), archive.read("policy.pth")
        code = {name: _code(data.get(name, {}), path, trusted) for name in ("policy_class", "policy_kwargs")}
        observed, acted = (_space(load_inert(_pickled(data[name]))) for name in ("observation_space", "action_space"))
        if data.get("use_sde") and isinstance(code["policy_kwargs"], dict):
            code["policy_kwargs"]["use_sde"] = True
        companions = read_companions(path)
        config = companions.config
        file = statistics_file(path, companions.folder, policy_args, _was_normalised(data, config, observed))
        return Agent(
            name=path.name,
            algorithm=_algorithm(data),
            weights=weights,
            observation_space=observed,
            action_space=acted,
            exploration_rate=data.get("exploration_rate", 0.0),
            wrappers=_wrappers(config, path, trusted),
            env_args=companions.env_args,
            files=(*companions.files, *filter(None, [file])),
            training=_training(data),
            **code,
            **(read_statistics(file) if file else {}),
        )
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is cut off, or is not a Stable-Baselines3 agent ({brief(error)}). Copy or save it again."
        ) from None


def _was_normalised(data: dict[str, Any], config: dict[str, Any], observed: Space[Any]) -> bool | None:
    """Whether its observations were normalised in training, or None if nothing shows it."""
    if "normalize" in config:
        return bool(config["normalize"]) and not re.search(r"norm_obs\W+False", str(config["normalize"]))
    if "buffer_size" not in data:  # off-policy agents keep an original observation even with no VecNormalize
        return bool(data.get(ORIGINAL_OBSERVATION))
    last = data.get(LAST_OBSERVATION)
    return is_outside(load_inert(_pickled(last)) if last else None, observed) or None


def _training(data: dict[str, Any]) -> SavedTraining:
    plain = {name: data[name] for name in HYPERPARAMETERS if isinstance(data.get(name), int | float | str)}
    settings = {"algorithm": _algorithm(data), **plain}
    return SavedTraining(
        _whole(data.get("seed")), _whole(data.get("num_timesteps")), _whole(data.get("start_time")) or None, settings
    )


def _whole(value: object) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 2**63 else None


def _pickled(entry: dict[str, Any]) -> bytes:
    return base64.b64decode(entry[":serialized:"])


def _code(entry: dict[str, Any], path: Path, trusted: bool) -> Any:
    def convert(value: object) -> Any:
        if isinstance(value, dict):
            return {key: convert(part) for key, part in value.items() if not str(key).startswith("optimizer_")}
        if isinstance(value, list | tuple):
            return [convert(part) for part in value]
        if isinstance(value, type) and issubclass(value, Inert) and value.origin[0].startswith(LIBRARIES):
            return Library(*value.origin)
        if isinstance(value, Inert) and value.origin == ("torch", "device"):  # the run's own device is used
            return "cpu"
        if isinstance(value, Inert | type):
            raise LookupError
        return value

    if ":serialized:" not in entry:
        return entry
    try:
        return convert(load_inert(_pickled(entry)))
    except LookupError:
        if not trusted:
            raise UntrustedError(
                f"{path} needs code of its own, such as a custom network, to be run. {TRUST}"
            ) from None
        return _pickled(entry)


def _space(stored: Inert) -> Space[Any]:
    kind, state = stored.origin[1], stored.state
    if kind == "Box":
        return spaces.Box(state["low"], state["high"], dtype=state["dtype"])
    if kind == "Dict":
        return spaces.Dict([(key, _space(part)) for key, part in state["spaces"].items()])  # a dict would be sorted
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(state["nvec"], start=state.get("start"))
    return (
        spaces.MultiBinary(state["n"])
        if kind == "MultiBinary"
        else spaces.Discrete(int(state["n"]), start=int(state.get("start", 0)))
    )


def algorithm_by_module(module: str) -> str | None:
    return next((BY_MODULE[part] for part in module.split(".") if part in BY_MODULE), None)


def _algorithm(data: dict[str, Any]) -> str:
    name = algorithm_by_module(str(data["policy_class"].get("__module__")))
    if name == "TD3" and data.get("policy_delay") == 1:
        return "DDPG"
    return name or ("TRPO" if "cg_max_steps" in data else "PPO" if "clip_range" in data else "A2C")


def _wrappers(config: dict[str, Any], path: Path, trusted: bool) -> tuple[tuple[str, dict[str, Any]], ...]:
    listed, wrappers = config.get("env_wrapper") or [], []
    for entry in listed if isinstance(listed, list) else [listed]:
        dotted, args = next(iter(entry.items())) if isinstance(entry, dict) else (entry, {})
        module, _, name = dotted.rpartition(".")
        if re.match(r"gym(nasium)?\.wrappers", module):
            wrappers.append((name, args or {}))
        elif name in KNOWN_WRAPPERS or trusted:
            wrappers.append((KNOWN_WRAPPERS.get(name, f"{module}:{name}"), args or {}))
        else:
            raise UntrustedError(f"{path} was trained under the wrapper {dotted}, which has to be imported. {TRUST}")
    return tuple(wrappers)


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


def with_current_statistics(weights: object, policy: object, policy_args: Mapping[str, object]) -> Any:
    """For a held model, a snapshot of its weights also gets the statistics that go with them now."""
    held = None if "statistics" in policy_args else held_model(policy)
    if held and isinstance(weights, dict) and (found := _statistics(held.model)):
        return weights | {STATISTICS: found["statistics"]}
    return weights


def _normaliser(model: object) -> Any:
    return model.get_vec_normalize_env() if hasattr(model, "get_vec_normalize_env") else None


def _first_statistics(model: Any, policy_args: Mapping[str, object]) -> dict[str, Any]:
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


def _statistics(model: object) -> dict[str, Any]:
    """Those of the VecNormalize that it trains in, if any."""
    normaliser = _normaliser(model)
    if normaliser is None or not normaliser.norm_obs:
        return {}
    by_key = normaliser.obs_rms if isinstance(normaliser.obs_rms, dict) else {None: normaliser.obs_rms}
    scales = {key: (each.mean.copy(), np.sqrt(each.var + normaliser.epsilon)) for key, each in by_key.items()}
    return {"statistics": scales, "clip": normaliser.clip_obs}
