"""LeRobot's folders and policy objects. They play through LeRobot's own processors, which hold the normalisation."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from rollcast import usercode
from rollcast.errors import InputError, UntrustedError
from rollcast.options.settings import Settings
from rollcast.policies.formats.loaders import FolderFormat, folder_source, model_options
from rollcast.policies.source import PolicySource

PROCESSORS = ("preprocessor", "postprocessor")


def _model_in(folder: Path) -> Path | None:
    """A training's checkpoint has it one folder down."""
    for each in (folder, folder / "pretrained_model"):
        if (each / "config.json").is_file() and b'"input_features"' in (each / "config.json").read_bytes():
            return each
    return None


def _read(folder: Path, settings: Settings) -> PolicySource:
    model = _model_in(folder)
    assert model
    for name in ("model.safetensors", *(f"policy_{each}.json" for each in PROCESSORS)):
        try:
            steps = (
                json.loads((model / name).read_bytes())["steps"]
                if name.endswith(".json")
                else (model / name).stat() and []
            )
        except (OSError, ValueError, KeyError):
            raise InputError(
                f"{model} lacks a whole {name}, and a policy cannot play without its weights and its normalisation. "
                "Copy it again. For an older model, run LeRobot's migrate_policy_normalization."
            ) from None
        if any("class" in step for step in steps) and not settings.policy.trust_code:
            raise UntrustedError(
                f"{model / name} names code to import. If you trust whoever made it, pass --trust-code."
            )
    return folder_source(folder, "lerobot:LeRobotPolicy", {"policy": str(model)}, _options(settings))


def _options(settings: Settings, *own: str) -> dict[str, Any]:
    if settings.policy.deterministic is not None:
        raise InputError(
            "A LeRobot policy has one way to choose its actions. Leave out --deterministic and --stochastic."
        )
    return model_options(settings, *own)


def _from_object(policy: object, settings: Settings) -> tuple[str, dict[str, Any]] | None:
    library = sys.modules.get("lerobot.policies.pretrained")
    given = settings.policy.policy_args
    if not (library and isinstance(policy, library.PreTrainedPolicy)):
        return None
    if not given.keys() >= set(PROCESSORS):
        raise InputError(
            "A LeRobot policy's normalisation is in its processors. Give its folder, or add "
            "policy_args={'preprocessor': ..., 'postprocessor': ...} from make_pre_post_processors."
        )
    processors = {name: given[name] for name in PROCESSORS}
    return "lerobot:LeRobotPolicy", {"policy": policy, **processors, **_options(settings, *PROCESSORS)}


LEROBOT = FolderFormat(lambda folder: _model_in(folder) is not None, _read, _from_object)


def _check_has_statistics(name: str, processor: Any) -> None:
    """LeRobot passes a feature on unchanged if it has none. That is no fault in a few, since training did the same."""
    for step in processor.steps:
        modes = getattr(step, "norm_map", None) or {}
        features = step.features.items() if modes else ()
        wanted = [key for key, feature in features if modes.get(feature.type, "IDENTITY") != "IDENTITY"]
        if wanted and {key.rpartition(".")[0] for key in step.state_dict()}.isdisjoint(wanted):
            raise InputError(
                f"The LeRobot policy's {name} has no statistics for {', '.join(wanted)}, so it would play without its "
                "normalisation. Make the processors with the dataset_stats of its training, and save them with it."
            )


class LeRobotPolicy:
    """A policy of one observation. Each episode gets a copy, with its own queue of actions."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        policy: Any,
        deterministic: bool,
        device: str,
        **processors: Any,
    ) -> None:
        factory = usercode.require("lerobot.policies.factory", "A LeRobot policy")
        if isinstance(policy, str):
            config = usercode.require("lerobot.configs.policies", policy).PreTrainedConfig.from_pretrained(policy)
            config.device = device
            overrides = {"device_processor": {"device": device}}
            made = factory.make_pre_post_processors(config, policy, preprocessor_overrides=overrides)
            processors = dict(zip(PROCESSORS, made, strict=True))
            policy = factory.get_policy_class(config.type).from_pretrained(policy, config=config, strict=True)
        self._policy = policy
        self._steps = [processors[name] for name in PROCESSORS]
        for name, processor in zip(PROCESSORS, self._steps, strict=True):
            _check_has_statistics(name, processor)
        self._batch_of = usercode.require("lerobot.envs.utils", "A LeRobot policy").preprocess_observation

    def reset(self) -> None:
        self._policy.eval()
        for each in (self._policy, *self._steps):
            each.reset()

    def __call__(self, observation: object, case: Mapping[str, object]) -> Any:
        if not isinstance(observation, Mapping):
            raise InputError(
                "A LeRobot policy takes a dict, with keys such as pixels and agent_pos. Wrap the environment."
            )
        batch = self._steps[0](
            self._batch_of(observation) | {"task": [case.get("prompt") or observation.get("prompt", "")]}
        )
        # Some policies would put blanks in place of a camera that is missing.
        wanted = [name for name in self._policy.config.input_features if "empty_camera" not in name]
        if lacking := [name for name in wanted if name not in batch]:
            has = ", ".join(name for name in batch if name.startswith("observation"))
            raise InputError(
                f"The LeRobot policy needs {', '.join(lacking)}, and the environment gives {has}. Wrap it."
            )
        with sys.modules["torch"].no_grad():
            return np.asarray(self._steps[1](self._policy.select_action(batch))[0].cpu())
