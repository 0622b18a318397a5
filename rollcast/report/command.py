"""The command that plays a run's episodes again."""

import json
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

from rollcast.data.groups import Group
from rollcast.data.variation import vary_texts
from rollcast.options.checks import is_label, literal
from rollcast.options.secrets import Scrubber, without_secrets
from rollcast.options.settings import ARGUMENTS, OPTIONS, options_tagged
from rollcast.options.stored import as_json, is_nameless, stored_settings, typed_settings
from rollcast.recording.formats import POLICY_COLUMN, Description, is_of_first_release


def command_for(description: Description, groups: Collection[Group]) -> str:
    """`rollcast run`, if that can name it all. Otherwise the commands that made the run."""
    settings = without_secrets(typed_settings(description))
    defaults = stored_settings({"settings": {}})
    incidental = options_tagged("incidental")
    changed = {
        name: value for name, value in settings.items() if as_json(value) != defaults[name] and name not in incidental
    }
    named = [description["env"], description["policy"], *changed.values(), *settings["picture"]]
    named += settings["policy_for"].values()
    nameless = any(map(is_label, named)) or is_nameless(changed)
    arguments = [*(settings[name] for name in ARGUMENTS), *(args for _, args in settings["wrappers"])]
    if is_of_first_release(description):  # it kept the types only there
        arguments += [each.env_args for each in groups]
    lines = [shlex.join(["cd", description["working_folder"]])]
    if "goal" not in description or nameless or not all(map(_can_be_typed, arguments)):
        lines += [_as_typed(description[key]) for key in ("command", "resumed_by") if key in description]
        return "\n".join([*lines, "# If that names the run's folder, change the name first."])
    words = ["rollcast", "run", description["env"]]
    several = len({each.policy_label for each in groups}) > 1
    if description["policy"] != POLICY_COLUMN:
        for policy in description["policy"].split(", ") if several else [description["policy"]]:
            words += ["--policy", policy]
    goal = {name: description["goal"][name] for name in ("episodes", "steps")}
    for name, value in (goal | {"seed": settings["seed"]} | changed).items():
        words += flags_for(name, value)
    return "\n".join([*lines, shlex.join(words)])


def _as_typed(command: list[str]) -> str:
    program, *words = Scrubber().command(command) or [""]
    own = PurePath(program).name == "rollcast" or PurePath(program).parts[-2:] == ("rollcast", "__main__.py")
    return shlex.join(["rollcast", *words] if own else ["python", program, *words])


def _text(value: object) -> str | None:
    """The plainest text that the command line reads back as this very value, if there is one."""
    forms = (value if isinstance(value, str) else None, json.dumps(as_json(value)), repr(value))
    return next(
        (text for text in forms if text is not None and "\0" not in text and repr(literal(text)) == repr(value)), None
    )


def _can_be_typed(args: Mapping[str, object]) -> bool:
    return all(re.fullmatch(r"[^=\s]+", str(key)) and _text(value) is not None for key, value in args.items())


def flags_for(name: str, value: Any) -> list[str]:
    flag, _, opposite = (OPTIONS[name].flag if name in OPTIONS else f"--{name}").partition("/")
    if value is None or isinstance(value, bool):
        return [flag] if value else [opposite] if opposite and value is False else []
    if name in (*ARGUMENTS, "resources"):
        texts = [f"{key}={_text(part)}" for key, part in value.items()]
    elif name == "wrappers":
        calls = [(each, ", ".join(f"{key}={part!r}" for key, part in args.items())) for each, args in value]
        texts = [f"{each}({args})" if args else each for each, args in calls]
    elif name == "vary":
        texts = vary_texts(value)
    elif name in ("observe", "policy_for"):
        texts = [f"{key}={part if isinstance(part, str) else json.dumps(part)}" for key, part in value.items()]
    elif name in ("pixel_range", "return_range"):
        return [flag, *map(str, value)]
    elif name == "size":
        texts = ["x".join(map(str, value))]
    else:
        texts = [
            each if isinstance(each, str) else json.dumps(each) for each in (value if type(value) is list else [value])
        ]
    return [word for text in texts for word in (flag, text)]
