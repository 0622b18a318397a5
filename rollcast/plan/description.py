"""run.json: what was run, with which settings and packages."""

import hashlib
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, cast

from rollcast import usercode
from rollcast.data.groups import RULES
from rollcast.envs.installed import common_versions
from rollcast.envs.wrappers import Choice
from rollcast.options.image_edits import split_edits
from rollcast.options.secrets import Scrubber, without_secrets
from rollcast.options.settings import ARGUMENTS, Settings
from rollcast.options.stored import OPAQUE, as_json, as_typed_json
from rollcast.recording.formats import FORMAT, Description
from rollcast.standalone.objects import attributes, variables_of
from rollcast.usercode import Portable, names_function


def _stored_name(choice: object) -> Any:
    """A function by a name that holds in any folder, where it has one."""
    if isinstance(choice, Portable) or callable(choice):
        return usercode.name_of(choice.value if isinstance(choice, Portable) else choice).replace("<", OPAQUE, 1)
    name, edits = split_edits(choice)
    return usercode.absolute(name) + edits if isinstance(name, str) and usercode.is_reference(name) else choice


def _success_checksum(success: Any) -> dict[str, str]:
    """Tells apart functions of one name, such as lambdas, and closures around different numbers."""
    if names_function(success):
        success = usercode.load(success)
    if not callable(success):
        return {}
    values = [each.get() for each in variables_of(success)] + list(attributes(success).values())
    numbers = [value for value in values if isinstance(value, int | float | str | tuple) and "0x" not in repr(value)]
    return {"success_checksum": hashlib.sha256(f"{usercode.checksum(success)}{numbers}".encode()).hexdigest()}


def describe(
    subject: dict[str, Any], settings: Settings, wrappers: Sequence[Choice], scrubber: Scrubber
) -> Description:
    given = {name: without_secrets(settings.keywords()[name]) for name in ARGUMENTS}
    arguments = given | {
        "vary": as_typed_json(settings.env.vary),
        "policy_for": {pattern: name for pattern, name, _ in subject.get("agent_policies", ())},
        "wrappers": [(_stored_name(name), as_typed_json(without_secrets(args))) for name, args in wrappers],
        "picture": list(map(_stored_name, settings.frames.picture)),
        "observe": {name: _stored_name(source) for name, source in settings.policy.observe.items()},
        "adjust_camera": _stored_name(settings.frames.adjust_camera),
        "loader": _stored_name(settings.policy.loader),
        "clip_when": _stored_name(settings.videos.clip_when),
    }
    description = {
        "format": FORMAT,
        "rules": RULES,
        **_success_checksum(settings.scoring.success),
        **subject,
        "seed": settings.env.seed,
        "settings": as_json(settings.plain().keywords() | arguments),
        "typed_arguments": {
            name: typed for name, args in given.items() if (typed := as_typed_json(args)) != as_json(args)
        },
        "started": time.time(),
        "command": scrubber.command(sys.argv),
        "working_folder": os.getcwd(),
        "versions": common_versions(),
    }
    return cast(Description, description)
