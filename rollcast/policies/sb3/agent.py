"""What a Stable-Baselines3 `.zip` and the files beside it say. Reading them needs no PyTorch."""

import base64
import io
import json
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gymnasium import Space, spaces

from rollcast.core.errors import InputError, UntrustedError, brief
from rollcast.core.training import SavedTraining
from rollcast.policies.sb3.statistics import is_outside, read_statistics, statistics_file
from rollcast.policies.sb3.unpickling import Inert, load_inert
from rollcast.policies.sb3.zoo import read_companions
from rollcast.private.sb3 import LAST_OBSERVATION, ORIGINAL_OBSERVATION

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


def read_agent(path: Path, content: bytes, policy_args: Mapping[str, Any], trusted: bool) -> Agent:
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


def _whole(value: Any) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 2**63 else None


def _pickled(entry: dict[str, Any]) -> bytes:
    return base64.b64decode(entry[":serialized:"])


def _code(entry: dict[str, Any], path: Path, trusted: bool) -> Any:
    def convert(value: Any) -> Any:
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
