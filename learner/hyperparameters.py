"""The settings of `rollcast train`."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from rollcast.errors import InputError, suggest
from rollcast.options.checks import real_number, whole_number

MAY_BE_ZERO, AT_MOST_ONE = ("max_lag", "evaluations"), ("gamma", "gae_lambda")


@dataclass(frozen=True)
class Hyperparameters:
    """PPO's hyperparameters. docs/ppo.md explains each."""

    envs: int = 16
    length: int = 128
    epochs: int = 10
    minibatch: int = 256
    learning_rate: float = 1e-3
    anneal: bool = True
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    entropy: float = 0.0
    value_weight: float = 0.5
    max_gradient: float = 0.5
    hidden: tuple[int, ...] = (64, 64)
    normalize: bool = True
    scale_rewards: bool = True
    max_lag: int = 0
    evaluations: int = 5
    evaluation_episodes: int = 16

    @classmethod
    def from_mapping(cls, given: Mapping[str, object]) -> "Hyperparameters":
        known, values = {each.name: each.default for each in fields(cls)}, {}
        for spelled, value in given.items():
            if (name := str(spelled).strip().lower().replace("-", "_")) not in known:
                raise InputError(f"There is no training setting {spelled!r}.{suggest(name, known)}")
            values[name] = _checked(name, value, known[name])
        return cls(**values)


def _checked(name: str, value: object, default: object) -> Any:
    label = f"set {name}"
    if isinstance(default, bool):
        if not isinstance(value, bool):
            raise InputError(f"--{label} must be true or false, not {value!r}.")
        return value
    if isinstance(default, tuple):
        return tuple(
            whole_number(label, size, 1, 2**14) for size in (value if isinstance(value, list | tuple) else [value])
        )
    if isinstance(default, int):
        return whole_number(label, value, 0 if name in MAY_BE_ZERO else 1, 2**20)
    with contextlib.suppress(ValueError):
        value = float(value) if isinstance(value, str) else value  # YAML reads 3e-4 as text
    number = real_number(label, value, low=0)
    if name in AT_MOST_ONE and number > 1:
        raise InputError(f"--{label} must be from 0 to 1, not {value!r}.")
    return number


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"The settings in {path} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold lines such as `learning_rate: 0.0003`, in YAML or JSON.")
    return settings
