"""The command that plays a run's episodes again."""

import json
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

from rollcast.core.checks import flag
from rollcast.core.groups import Group
from rollcast.core.settings import options_tagged
from rollcast.core.storable import from_typed_json, is_nameless, stored_settings
from rollcast.core.vary_option import vary_texts
from rollcast.recording.formats import POLICY_COLUMN

REPEATED = {"env_args": "env_arg", "policy_args": "policy_arg", "render_args": "render_arg", "resources": "resource"}


def command_for(description: Mapping[str, Any], groups: Collection[Group]) -> str:
    """`rollcast run`, if that can name it all. Otherwise the commands that made the run."""
    settings, defaults = stored_settings(description), stored_settings({"settings": {}})
    incidental = options_tagged("incidental")
    changed = {
        name: value for name, value in settings.items() if value != defaults.get(name) and name not in incidental
    }
    named = [description["env"], description["policy"], *changed.values(), *settings["picture"]]
    named += settings["policy_for"].values()
    nameless = any(isinstance(each, str) and each.startswith("<") for each in named) or is_nameless(changed)
    holds_numpy = any(re.search(r"\barray\(|\bnp\.", repr((each.env_args, each.wrappers))) for each in groups)
    lines = [shlex.join(["cd", description["working_folder"]])]
    if "goal" not in description or nameless or holds_numpy:
        lines += [_as_typed(description[key]) for key in ("command", "resumed_by") if key in description]
        return "\n".join([*lines, "# If that names the run's folder, change the name first."])
    words, several = ["rollcast", "run", description["env"]], len({each.policy_label for each in groups}) > 1
    if description["policy"] != POLICY_COLUMN:
        for policy in description["policy"].split(", ") if several else [description["policy"]]:
            words += ["--policy", policy]
    goal = {name: description["goal"][name] for name in ("episodes", "steps")}
    for name, value in (goal | {"seed": settings["seed"]} | changed).items():
        words += flags_for(name, from_typed_json(value))
    return "\n".join([*lines, shlex.join(words)])


def _as_typed(command: list[str]) -> str:
    program, *words = command or [""]
    own = PurePath(program).name == "rollcast" or PurePath(program).parts[-2:] == ("rollcast", "__main__.py")
    return shlex.join(["rollcast", *words] if own else ["python", program, *words])


def _text(value: Any) -> str:
    """As the command line reads it back: text that would be taken for a number is quoted."""
    plain = isinstance(value, str) and value[:1] not in "0123456789+-.[{(\"'"
    return value if plain and value.lower() not in ("true", "false", "null", "none", "nan") else json.dumps(value)


def flags_for(name: str, value: Any) -> list[str]:
    if name == "deterministic" and value is False:
        return ["--stochastic"]
    if value is None or isinstance(value, bool):
        return [flag(name)] if value else []
    if name in REPEATED:
        name, texts = REPEATED[name], [f"{key}={_text(part)}" for key, part in value.items()]
    elif name == "wrappers":
        calls = [(each, ", ".join(f"{key}={part!r}" for key, part in args.items())) for each, args in value]
        name, texts = "wrapper", [f"{each}({args})" if args else each for each, args in calls]
    elif name == "vary":
        texts = vary_texts(value)
    elif name in ("observe", "policy_for"):
        texts = [f"{key}={part if isinstance(part, str) else json.dumps(part)}" for key, part in value.items()]
    elif name in ("pixel_range", "return_range"):
        return [flag(name), *map(str, value)]
    elif name == "size":
        texts = ["x".join(map(str, value))]
    else:
        texts = [
            each if isinstance(each, str) else json.dumps(each) for each in (value if type(value) is list else [value])
        ]
    return [word for text in texts for word in (flag(name), text)]
