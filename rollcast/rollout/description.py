"""run.json: what was run, and whether a stored run may be continued with these settings."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollcast.core.errors import InputError
from rollcast.core.settings import Settings, flag
from rollcast.recording.folder import FORMAT
from rollcast.recording.gallery import filled_places
from rollcast.recording.ledger import reading

PACKAGES = ("rollcast", "ray", "gymnasium", "numpy", "av", "Box2D", "mujoco", "ale-py", "minigrid", "envpool", "torch")
# These decide which episodes are played and how they are judged. Others may change on resuming.
FIXED = ("seed", "seeding", "max_steps", "env_args", "policy_args", "rank_by", "success", "success_when", "record")
INHERITED = ("best", "worst", "failed", "keep_actions")  # unless given again, so that no video is lost by omission
OPAQUE = "<object "


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def as_json(value: Any) -> Any:
    """The value in JSON's terms. What has none is named, and marks the run as needing its objects again."""
    if isinstance(value, Mapping):
        return {str(key): as_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(part) for part in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return as_json(value.tolist()) if len(getattr(value, "flat", ())) <= 4096 else f"{OPAQUE}array>"
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return f"{OPAQUE}{value if isinstance(value, float) else type(value).__name__}>"


def describe(subject: dict[str, Any], settings: Settings) -> dict[str, Any]:
    secret = {name: value for name, value in settings.policy_args.items() if name == "api_key"}
    arguments = {
        "env_args": settings.env_args,
        "policy_args": {k: v for k, v in settings.policy_args.items() if k not in secret},
    }
    return {
        "format": FORMAT,
        **subject,
        "seed": settings.seed,
        "settings": as_json(dataclasses.asdict(settings.plain()) | arguments),
        "started": time.time(),
        "command": [re.sub(r"api_key=.*", "api_key=...", word) for word in sys.argv],
        "working_folder": os.getcwd(),
        "versions": package_versions(),
    }


def check_same_run(stored: dict[str, Any], new: dict[str, Any]) -> None:
    pairs = {"the environment": (stored["env"], new["env"]), "the policy": (stored["policy"], new["policy"])}
    if stored["policy"] == new["policy"]:
        pairs["the policy's checksum"] = stored["policy_checksum"], new["policy_checksum"]
        pairs["the way of playing the policy"] = stored["policy_details"], new["policy_details"]
    pairs["the cases' checksum"] = stored["cases_checksum"], new["cases_checksum"]
    pairs |= {
        flag(name.removesuffix("s") if name.endswith("_args") else name): (
            stored["settings"][name],
            new["settings"][name],
        )
        for name in FIXED
    }
    if differences := [f"{what} was {old!r}, and is now {now!r}" for what, (old, now) in pairs.items() if old != now]:
        raise InputError(
            f"This is not the run to resume: {'; '.join(differences)}. Change it back, or choose another --out."
        )


def check_keeps_live_videos(folder: Path, stored: dict[str, Any], settings: Settings) -> None:
    with reading(folder) as ledger:
        live = any(group.capture == "live" for group in ledger.groups().values())
    for place in filled_places(folder) if live else ():
        if (count := getattr(settings, place.kind)) != "all" and place.rank > count:
            raise InputError(
                f"--{place.kind} {count} would remove videos that were captured live, and cannot be made again. "
                f"Keep it at {stored['settings'][place.kind]}, or move them out of {folder} first."
            )
