"""run.json: what was run, with which settings and packages."""

import os
import re
import sys
import time
from collections.abc import Sequence
from typing import Any

from rollcast import usercode
from rollcast.core.image_edits import split_edits
from rollcast.core.settings import Settings
from rollcast.core.storable import OPAQUE, as_json, as_typed_json
from rollcast.envs.packages import common_versions
from rollcast.envs.wrapping import Choice
from rollcast.recording.formats import FORMAT
from rollcast.usercode import Portable


def _stored_name(choice: Any) -> Any:
    """A function by a name that holds in any folder, where it has one."""
    if isinstance(choice, Portable) or callable(choice):
        return usercode.name_of(choice.value if isinstance(choice, Portable) else choice).replace("<", OPAQUE, 1)
    name, edits = split_edits(choice)
    return usercode.absolute(name) + edits if isinstance(name, str) and usercode.is_reference(name) else choice


def describe(subject: dict[str, Any], settings: Settings, wrappers: Sequence[Choice]) -> dict[str, Any]:
    arguments = {
        "env_args": settings.env.env_args,
        "vary": as_typed_json(settings.env.vary),
        "policy_args": {name: value for name, value in settings.policy.policy_args.items() if name != "api_key"},
        "policy_for": {pattern: name for pattern, name, _ in subject.get("agent_policies", ())},
        "render_args": settings.frames.render_args,
        "wrappers": [(_stored_name(name), as_typed_json(args)) for name, args in wrappers],
        "picture": list(map(_stored_name, settings.frames.picture)),
        "observe": {name: _stored_name(source) for name, source in settings.policy.observe.items()},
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
        "versions": common_versions(),
    }
