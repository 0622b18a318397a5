"""The files beside a Stable-Baselines3 agent: its statistics, and the Zoo's settings. Pickles are read as data."""

import codecs
import collections
import io
import os
import pickle
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from gymnasium import Space, spaces

from rollcast.errors import InputError, brief, first_few
from rollcast.private.libraries import ARRAY_BUILDERS

REAL: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    **ARRAY_BUILDERS,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("_codecs", "encode"): lambda text, encoding: codecs.encode(text, "latin1"),
}
USUAL_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")
WAYS_FORWARD = "Give them with --policy-arg statistics=FILE, or play without any with --policy-arg statistics=none."
# Any of these marks a config.yml as the Zoo's hyperparameters, and not some other program's settings.
ZOO_KEYS = {"policy", "n_timesteps"}
ORDERED_DICT = "!!python/object/apply:collections.OrderedDict"


class Inert:
    """Stands for an object of the class `origin`, and keeps its state."""

    origin = ("", "")
    state: Any = None

    def __init__(self, *args: object, **keywords: object) -> None:
        pass

    def __call__(self, *args: object, **keywords: object) -> "Inert":
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, values: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    """Calls nothing but what REAL lists."""

    def find_class(self, module: str, name: str) -> Any:
        origin = module.replace("numpy.core", "numpy._core"), name
        return REAL.get(origin) or type("Inert", (Inert,), {"origin": origin})


def load_inert(data: bytes) -> Any:
    with warnings.catch_warnings(action="ignore"):  # NumPy's, about old files
        return _Unpickler(io.BytesIO(data)).load()


class StatisticsError(InputError):
    """An agent's file is sound, but it is not known which statistics go with it."""


def statistics_file(
    agent: Path, folder: Path, policy_args: Mapping[str, object], is_needed: bool | None
) -> Path | None:
    """`folder` is where the Zoo would keep it. `is_needed` is None where the agent's files do not show that."""
    if "statistics" in policy_args:
        return given_file(policy_args["statistics"])
    of_checkpoint = agent.with_name(re.sub(r"_(\d+_steps)\.zip$", r"_vecnormalize_\1.pkl", agent.name))
    if is_needed is False:
        return None
    if of_checkpoint != agent and of_checkpoint.is_file():
        return of_checkpoint
    beside = [file for file in sorted({*agent.parent.iterdir(), *folder.glob("*")}) if _holds_statistics(file)]
    own = [file for file in beside if _bare_name(file) == _bare_name(agent) != ""]
    usual = [file for file in (folder / "vecnormalize.pkl", *map(agent.with_name, USUAL_NAMES)) if file.is_file()]
    is_alone = not any(other != agent for other in agent.parent.glob("*.zip"))
    # With no sign that it needs any, a file that is named for no agent may be another one's.
    if found := own + (usual if is_needed or is_alone or (usual and usual[0].parent != agent.parent) else []):
        return found[0]
    others = [file for file in beside if is_needed or not _is_named_for_an_agent(file)]
    if others:
        names = first_few([file.name for file in others], 5)
        raise StatisticsError(
            f"VecNormalize statistics lie beside {agent.name}: {names}. Are they its own? {WAYS_FORWARD}"
        )
    if is_needed:
        raise missing_statistics(agent.name)
    return None


def given_file(statistics: object) -> Path | None:
    return None if str(statistics).lower() == "none" else Path(os.path.expanduser(str(statistics)))


def missing_statistics(name: str) -> StatisticsError:
    return StatisticsError(f"{name} was trained under VecNormalize, but its statistics were not found. {WAYS_FORWARD}")


def is_outside(observations: object, space: Space[Any]) -> bool:
    """Whether a batch lies clearly outside a Box, as normalised values may."""
    if not (
        isinstance(observations, np.ndarray) and isinstance(space, spaces.Box) and observations.shape[1:] == space.shape
    ):
        return False
    return bool(((observations < space.low - 0.1) | (observations > space.high + 0.1)).any())


def _bare_name(file: Path) -> str:
    return re.sub(r"vec.?normali[sz]e|stat(istic)?s|norm|[\W_]", "", file.stem.lower())


def _is_named_for_an_agent(file: Path) -> bool:
    return any(_bare_name(file) == _bare_name(agent) for agent in file.parent.glob("*.zip"))


def _holds_statistics(file: Path) -> bool:
    if file.suffix == ".zip" or not file.is_file():
        return False
    try:
        with file.open("rb") as opened:
            return re.match(rb"(?s)\x80.{0,120}VecNormalize", opened.read(512)) is not None  # a pickle of one
    except OSError:
        return False


def read_statistics(file: Path) -> dict[str, Any]:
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
