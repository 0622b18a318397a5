"""RLlib's checkpoints and RLModules. They play through RLlib's own connectors, which hold the normalisation."""

import copy
import sys
from pathlib import Path
from typing import Any

from gymnasium import Space

from rollcast import usercode
from rollcast.errors import InputError, UntrustedError, first_few
from rollcast.options.settings import Settings
from rollcast.policies.formats.loaders import FolderFormat, folder_source, model_options
from rollcast.policies.source import PolicySource
from rollcast.private.libraries import prepare_connector

MODULES, CONNECTORS = "learner_group/learner/rl_module", "env_runner"
PIPELINES = {"env_to_module": "EnvToModulePipeline", "module_to_env": "ModuleToEnvPipeline"}


def _library(module: str) -> Any:
    return usercode.require(f"ray.rllib.{module}", "An RLlib policy")


def _holds_checkpoint(folder: Path) -> bool:
    return (folder / "rllib_checkpoint.json").is_file() or any(folder.glob("module_state.*"))


def _read(folder: Path, settings: Settings) -> PolicySource:
    if not settings.policy.trust_code:
        raise UntrustedError(
            f"{folder} holds pickles, and loading it runs code. If you trust whoever made it, pass --trust-code."
        )
    top = next((each for each in (folder, *folder.parents[:4]) if (each / "rllib_checkpoint.json").is_file()), None)
    if top and not (top / MODULES).is_dir():
        raise InputError(
            f"{folder} is of RLlib's old API stack, or is cut off. Give a function that calls compute_single_action."
        )
    modules = [folder] if folder != top else sorted(each for each in (top / MODULES).iterdir() if each.is_dir())
    modules = [each for each in modules if (each / "class_and_ctor_args.pkl").is_file()]
    if len(modules) != 1 or (top and len([each for each in (top / MODULES).iterdir() if each.is_dir()]) > 1):
        names = first_few([each.name for each in modules], 5) or "none"
        raise InputError(
            f"{folder} must hold one agent's module, and has {names}. For several agents, write a --loader."
        )
    connectors = {name: str(top / CONNECTORS / f"{name}_connector") for name in PIPELINES} if top else {}
    for path in connectors.values():
        if not Path(path).is_dir():
            raise InputError(
                f"{path} is missing, and the module's observations may need its filters. Copy the whole checkpoint."
            )
    parts = {"module": str(modules[0]), **connectors}
    return folder_source(folder, "rllib:RllibPolicy", parts, model_options(settings))


def _from_object(policy: object, settings: Settings) -> tuple[str, dict[str, Any]] | None:
    library = sys.modules.get("ray.rllib.core.rl_module.rl_module")
    algorithms = sys.modules.get("ray.rllib.algorithms.algorithm")
    if algorithms and isinstance(policy, algorithms.Algorithm):
        raise InputError(
            "An Algorithm cannot be sent to workers. Give the folder of its save_to_path(), with trust_code."
        )
    is_module = library and isinstance(policy, library.RLModule)
    return ("rllib:RllibPolicy", {"module": policy, **model_options(settings)}) if is_module else None


RLLIB = FolderFormat(_holds_checkpoint, _read, _from_object)


class RllibPolicy:
    """A policy of one observation. Each episode gets a copy, which shares the module and the connectors."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        module: Any,
        deterministic: bool,
        device: str,
        **connectors: str,
    ) -> None:
        self._spaces = {"observation_space": observation_space, "action_space": action_space}
        self._module = (
            _library("core.rl_module.rl_module").RLModule.from_checkpoint(module)
            if isinstance(module, str)
            else copy.deepcopy(module)
        )
        self._module.to(device).eval()
        self._explores, self._last = not deterministic, dict[str, Any]()
        self._episode: Any = None
        self._inward, self._outward = _stored_pipelines(connectors) if connectors else self._usual_pipelines()
        expected = self._inward.input_observation_space, self._module.action_space
        if expected[1] != action_space or (expected[0] is not None and expected[0].shape != observation_space.shape):
            raise InputError(f"The RLlib policy is for the spaces {expected}. Give it that environment.")
        for connector in self._inward.connectors:
            if getattr(connector, "n_prev_rewards", 0):
                raise InputError(
                    "The RLlib policy reads earlier rewards, which a policy does not get. Train it without."
                )
            prepare_connector(connector, device)

    def _usual_pipelines(self) -> tuple[Any, Any]:
        """For a module alone."""
        if self._module.observation_space != self._spaces["observation_space"]:
            raise InputError(
                f"The RLModule takes {self._module.observation_space}, so connectors changed its observations in "
                "training. Give the algorithm's whole checkpoint, which holds them."
            )
        config = _library("algorithms.algorithm_config").AlgorithmConfig
        spaces = {"__env_single__": tuple(self._spaces.values())}
        return config().build_env_to_module_connector(spaces=spaces), config().build_module_to_env_connector(
            spaces=spaces
        )

    def __deepcopy__(self, memo: object) -> "RllibPolicy":
        return copy.copy(self)

    def reset(self) -> None:
        self._episode = None

    def __call__(self, observation: object) -> Any:
        if self._episode is None:
            self._episode = _library("env.single_agent_episode").SingleAgentEpisode(
                observations=[observation], **self._spaces
            )
        else:
            self._episode.add_env_step(observation, self._last.pop("actions"), 0.0, extra_model_outputs=self._last)
        shared = {"episodes": [self._episode], "rl_module": self._module, "explore": self._explores, "shared_data": {}}
        forward = self._module.forward_exploration if self._explores else self._module.forward_inference
        output = self._outward(batch=forward(self._inward(batch={}, **shared)), **shared)
        self._last = {name: values[0] for name, values in output.items()}
        return self._last.pop("actions_for_env", self._last["actions"])


def _stored_pipelines(folders: dict[str, str]) -> tuple[Any, ...]:
    kinds = (getattr(_library(f"connectors.{name}"), kind) for name, kind in PIPELINES.items())
    return tuple(kind.from_checkpoint(folders[name]) for kind, name in zip(kinds, PIPELINES, strict=True))
