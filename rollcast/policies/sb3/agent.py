"""What a Stable-Baselines3 `.zip` and the files beside it say. Reading them needs no PyTorch."""

import base64
import io
import json
import logging
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from gymnasium import Space, spaces

from rollcast.core.errors import InputError, brief
from rollcast.policies.sb3.unpickling import Inert, load_inert

log = logging.getLogger("rollcast")
LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "torch.nn.")
TRUST = "If you trust whoever made it, pass --trust-code."
BY_MODULE = {"ppo_recurrent": "RecurrentPPO", "recurrent": "RecurrentPPO", "maskable": "MaskablePPO"}
BY_MODULE |= {"qrdqn": "QRDQN", "crossq": "CrossQ"} | {
    name: name.upper() for name in ("dqn", "sac", "td3", "tqc", "ars")
}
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

    @property
    def plays_atari(self) -> bool:
        return any(name.endswith(":AtariWrapper") for name, _ in self.wrappers)


def zoo_agent(folder: Path) -> Path | None:
    """The agent of a Zoo folder, which keeps `<env>.zip` beside `<env>/config.yml`."""
    named = (config.parent.with_name(f"{config.parent.name}.zip") for config in sorted(folder.glob("*/config.yml")))
    return next(filter(Path.is_file, named), None)


def read_agent(path: Path, content: bytes, statistics: str | None, trusted: bool) -> Agent:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            data, weights = json.loads(archive.read("data")), archive.read("policy.pth")
        code = {name: _code(data.get(name, {}), path, trusted) for name in ("policy_class", "policy_kwargs")}
        observed, acted = (_space(load_inert(_pickled(data[name]))) for name in ("observation_space", "action_space"))
        if data.get("use_sde") and isinstance(code["policy_kwargs"], dict):
            code["policy_kwargs"]["use_sde"] = True
        config = _zoo_config(path)
        # Off-policy agents keep an original observation even with no VecNormalize.
        normalised = bool(config.get("normalize") or (data.get("_last_original_obs") and "buffer_size" not in data))
        return Agent(
            name=path.name,
            algorithm=_algorithm(data),
            weights=weights,
            observation_space=observed,
            action_space=acted,
            exploration_rate=data.get("exploration_rate", 0.0),
            wrappers=_wrappers(config, path, trusted),
            env_args=config["env_kwargs"] if isinstance(config.get("env_kwargs"), dict) else {},
            **code,
            **_statistics(path, statistics, normalised, "buffer_size" in data),
        )
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is cut off, or is not a Stable-Baselines3 agent ({brief(error)}). Copy or save it again."
        ) from None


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
        if isinstance(value, Inert | type):
            raise LookupError
        return value

    if ":serialized:" not in entry:
        return entry
    try:
        return convert(load_inert(_pickled(entry)))
    except LookupError:
        if not trusted:
            raise InputError(f"{path} needs code of its own, such as a custom network, to be run. {TRUST}") from None
        return _pickled(entry)


def _space(stored: Inert) -> Space[Any]:
    kind, state = stored.origin[1], stored.state
    if kind == "Box":
        return spaces.Box(state["low"], state["high"], dtype=state["dtype"])
    if kind == "Dict":
        return spaces.Dict({key: _space(part) for key, part in state["spaces"].items()})
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(state["nvec"])
    return spaces.MultiBinary(state["n"]) if kind == "MultiBinary" else spaces.Discrete(int(state["n"]))


def _algorithm(data: dict[str, Any]) -> str:
    parts = str(data["policy_class"].get("__module__")).split(".")
    name = next((BY_MODULE[part] for part in parts if part in BY_MODULE), None)
    if name == "TD3" and data.get("policy_delay") == 1:
        return "DDPG"
    return name or ("TRPO" if "cg_max_steps" in data else "PPO" if "clip_range" in data else "A2C")


def _zoo_folder(path: Path) -> Path:
    configs = [config.parent for config in sorted(path.parent.glob("*/config.yml"))]
    return configs[0] if len(configs) == 1 and not path.with_suffix("").is_dir() else path.with_suffix("")


def _zoo_config(path: Path) -> dict[str, Any]:
    class Loader(yaml.SafeLoader):
        pass

    def construct(loader: Any, tag: str, node: Any) -> Any:
        if tag == "object/apply:collections.OrderedDict":
            return dict(*loader.construct_sequence(node, deep=True))
        return loader.construct_sequence(node, deep=True) if tag == "tuple" else None

    Loader.add_multi_constructor("tag:yaml.org,2002:python/", construct)
    for file in (_zoo_folder(path) / "config.yml", path.with_name("config.yml")):
        if file.is_file():
            return dict(yaml.load(file.read_text("utf-8"), Loader))
    return {}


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
            raise InputError(f"{path} was trained under the wrapper {dotted}, which has to be imported. {TRUST}")
    return tuple(wrappers)


def _statistics(path: Path, given: str | None, expected: bool, off_policy: bool) -> dict[str, Any]:
    of_checkpoint = path.with_name(re.sub(r"_(\d+_steps)\.zip$", r"_vecnormalize_\1.pkl", path.name))
    usual = [
        of_checkpoint,
        _zoo_folder(path) / "vecnormalize.pkl",
        *map(path.with_name, ("vecnormalize.pkl", "vec_normalize.pkl")),
    ]
    file = Path(given) if given else next((each for each in usual if each.suffix == ".pkl" and each.is_file()), None)
    if file and not given and not (expected or off_policy):
        log.warning(
            f"{file} is not applied: {path.name} shows no sign of it. To apply it, use --policy-arg statistics=FILE."
        )
        return {}
    if file and not (given or expected):
        log.warning(f"{file} is applied to {path.name}. If the agent was trained without it, move it away.")
    if file is None:
        if expected:
            log.warning(
                f"{path.name} was trained under VecNormalize, but its statistics were not found, so it may score far "
                "too low. Give them with --policy-arg statistics=vecnormalize.pkl."
            )
        return {}
    try:
        state = load_inert(file.read_bytes()).state
        moments = state["obs_rms"] if state["norm_obs"] else {}
        by_key = moments if isinstance(moments, dict) else {None: moments}
        scales = {
            key: (each.state["mean"], np.sqrt(each.state["var"] + state["epsilon"])) for key, each in by_key.items()
        }
        return {"statistics": scales, "clip": state["clip_obs"]}
    except Exception as error:
        raise InputError(f"{file} holds no VecNormalize statistics that can be read ({brief(error)}).") from None
