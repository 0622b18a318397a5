"""Finds and reads the VecNormalize statistics that an agent needs, or refuses to play without them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollcast.core.errors import InputError, brief, first_few
from rollcast.policies.sb3.unpickling import load_inert

USUAL_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")
WAYS_FORWARD = "Give them with --policy-arg statistics=FILE, or play without any with --policy-arg statistics=none."


class StatisticsError(InputError):
    """An agent's file is sound, but it is not known which statistics go with it."""


def statistics_file(agent: Path, folder: Path, policy_args: Mapping[str, Any], is_needed: bool | None) -> Path | None:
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


def given_file(statistics: Any) -> Path | None:
    return None if str(statistics).lower() == "none" else Path(str(statistics)).expanduser()


def missing_statistics(name: str) -> StatisticsError:
    return StatisticsError(f"{name} was trained under VecNormalize, but its statistics were not found. {WAYS_FORWARD}")


def is_outside(observations: Any, space: Space[Any]) -> bool:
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
