"""The files that the RL Zoo and the Hugging Face Hub keep beside an agent's `.zip`."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rollcast.core.errors import InputError, brief

# Any of these marks a config.yml as the Zoo's hyperparameters, and not some other program's settings.
ZOO_KEYS = {"policy", "n_timesteps"}
ORDERED_DICT = "!!python/object/apply:collections.OrderedDict"


@dataclass(frozen=True)
class Companions:
    """What the files beside an agent say about how it was trained."""

    folder: Path  # where its statistics would lie
    config: dict[str, Any] = field(default_factory=dict)
    env_args: dict[str, Any] = field(default_factory=dict)
    files: tuple[Path, ...] = ()  # those that were used


def agent_in_folder(folder: Path) -> Path | None:
    """The Zoo keeps `<env>.zip` beside `<env>/config.yml`. A Hub repository has one `.zip` beside its settings."""
    named = (config.parent.with_name(f"{config.parent.name}.zip") for config in sorted(folder.glob("*/config.yml")))
    if found := next(filter(Path.is_file, named), None):
        return found
    agents = [path for path in folder.glob("*.zip") if path.name != "train_eval_metrics.zip"]
    is_repository = any((folder / name).is_file() for name in ("args.yml", "env_kwargs.yml", "results.json"))
    return agents[0] if is_repository and len(agents) == 1 else None


def read_companions(agent: Path) -> Companions:
    for folder in _candidates(agent):
        config, arguments, env_kwargs = (folder / name for name in ("config.yml", "args.yml", "env_kwargs.yml"))
        used = {config: _read(config)} if _is_zoo_config(config, by_name=folder == agent.with_suffix("")) else {}
        env_args = used.get(config, {}).get("env_kwargs")
        env_args = dict(env_args) if isinstance(env_args, dict) else {}
        if (used or folder != agent.parent) and (given := _read(arguments).get("env_kwargs")):
            used[arguments], env_args = given, env_args | given
        if (used or folder == agent.parent) and (given := _read(env_kwargs)):
            used[env_kwargs], env_args = given, env_args | given
        if used:
            return Companions(folder, used.get(config, {}), env_args, tuple(used))
    return Companions(agent.with_suffix(""))


def _candidates(agent: Path) -> list[Path]:
    """`<env>/` for `<env>.zip`; the same for the Zoo's best model and checkpoints; and the agent's own folder."""
    own = agent.with_suffix("")
    beside = [config.parent for config in sorted(agent.parent.glob("*/config.yml"))]
    named_by_zoo = re.fullmatch(r"best_model|rl_model_\d+_steps", agent.stem)
    of_this_run = [
        folder
        for folder in beside
        if named_by_zoo or folder.with_name(f"{folder.name}.zip").is_file() or (folder / "args.yml").is_file()
    ]
    if own.is_dir():
        return [own, agent.parent]
    return [*of_this_run, agent.parent] if len(of_this_run) == 1 else [agent.parent]


def _is_zoo_config(file: Path, by_name: bool) -> bool:
    if not file.is_file():
        return False
    if by_name or file.read_bytes().lstrip().startswith(ORDERED_DICT.encode()):
        return True
    try:
        return _read(file).keys() >= ZOO_KEYS
    except InputError:
        return False


def _read(file: Path) -> dict[str, Any]:
    """A mapping in the Zoo's YAML, whose Python tags are read as data."""

    class Loader(yaml.SafeLoader):
        pass

    def construct(loader: Any, tag: str, node: Any) -> Any:
        if tag == "object/apply:collections.OrderedDict":
            return dict(*loader.construct_sequence(node, deep=True))
        return tuple(loader.construct_sequence(node, deep=True)) if tag == "tuple" else None

    Loader.add_multi_constructor("tag:yaml.org,2002:python/", construct)
    try:
        return dict(yaml.load(file.read_bytes(), Loader) or {}) if file.is_file() else {}
    except (yaml.YAMLError, TypeError, ValueError, OSError, RecursionError) as error:
        problem = " ".join(brief(error).split())
        raise InputError(
            f"{file} is not a YAML mapping ({problem}). Correct it, or move it away from the agent."
        ) from None
