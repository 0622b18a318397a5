"""run.json: what was run, and whether a stored run may be continued with these settings."""

import importlib.metadata
import os
import platform
import re
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollcast import usercode
from rollcast.core.checks import flag
from rollcast.core.errors import InputError
from rollcast.core.settings import Settings, options_tagged
from rollcast.core.storable import OPAQUE, as_json, as_typed_json, is_nameless, stored_settings
from rollcast.envs.wrapping import Choice
from rollcast.recording.formats import FORMAT
from rollcast.recording.ledger import reading
from rollcast.recording.video_store import episode_videos
from rollcast.usercode import Portable

PACKAGES = ("rollcast", "ray", "gymnasium", "numpy", "av", "Box2D", "mujoco", "ale-py", "minigrid", "envpool", "torch")


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def _stored_name(choice: Any) -> Any:
    """A function by a name that holds in any folder, where it has one."""
    if isinstance(choice, Portable) or callable(choice):
        return usercode.name_of(choice.value if isinstance(choice, Portable) else choice).replace("<", OPAQUE, 1)
    return usercode.absolute(choice) if isinstance(choice, str) and usercode.is_reference(choice) else choice


def inherited(description: Mapping[str, Any]) -> dict[str, Any]:
    stored = stored_settings(description)
    options = {name: stored[name] for name in options_tagged("inherited") if not is_nameless(stored[name])}
    return options if options["every"] or options.get("clip_when") else options | {"slot": None}


def describe(subject: dict[str, Any], settings: Settings, wrappers: Sequence[Choice]) -> dict[str, Any]:
    arguments = {
        "env_args": settings.env.env_args,
        "policy_args": {name: value for name, value in settings.policy.policy_args.items() if name != "api_key"},
        "render_args": settings.frames.render_args,
        "wrappers": [(_stored_name(name), as_typed_json(args)) for name, args in wrappers],
        "picture": list(map(_stored_name, settings.frames.picture)),
        "adjust_camera": _stored_name(settings.frames.adjust_camera),
        "clip_when": _stored_name(settings.videos.clip_when),
    }
    return {
        "format": FORMAT,
        **subject,
        "seed": settings.env.seed,
        "settings": as_json(settings.plain().keywords() | arguments),
        "started": time.time(),
        "command": [re.sub(r"api_key=.*", "api_key=...", word) for word in sys.argv],
        "working_folder": os.getcwd(),
        "versions": package_versions(),
    }


def check_same_run(stored: dict[str, Any], new: dict[str, Any]) -> None:
    pairs = {"the environment": (stored["env"], new["env"]), "the policy": (stored["policy"], new["policy"])}
    if stored["policy"] == new["policy"]:
        pairs["the policy's checksum"] = stored["policy_checksum"], new["policy_checksum"]
        before, now = stored["policy_details"], new["policy_details"]
        names = ({"deterministic"} | before.keys()) - {"files"}  # a later release may record more
        pairs["the way of playing the policy"] = (
            {name: before[name] for name in sorted(names & before.keys())},
            {name: now[name] for name in sorted(names & now.keys())},
        )
    pairs["the cases' checksum"] = stored["cases_checksum"], new["cases_checksum"]
    before, now = stored_settings(stored), new["settings"]
    pairs |= {
        flag(name.removesuffix("s") if name.endswith(("_args", "wrappers")) else name): (before[name], now[name])
        for name in options_tagged("fixed")
    }
    if differences := [
        f"{what} was {old!r}, and is now {value!r}" for what, (old, value) in pairs.items() if old != value
    ]:
        raise InputError(
            f"This is not the run to resume: {'; '.join(differences)}. Change it back, or choose another --out."
        )


def check_keeps_live_videos(folder: Path, stored: dict[str, Any], settings: Settings) -> None:
    with reading(folder) as ledger:
        live = any(group.capture == "live" for group in ledger.groups().values())
    for place in episode_videos(folder) if live else ():
        if place.rank and (count := getattr(settings.videos, place.kind)) != "all" and place.rank > count:
            raise InputError(
                f"--{place.kind} {count} would remove videos that were captured live, and cannot be made again. "
                f"Keep it at {stored['settings'][place.kind]}, or move them out of {folder} first."
            )
