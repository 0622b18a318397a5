"""The command that plays a run's episodes again."""

import json
import shlex
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from rollcast.core.checks import flag
from rollcast.core.storable import stored_settings

# Options that say where and how a run was carried out, and not what it played.
INCIDENTAL = ("out", "resume", "progress", "address", "workers", "sinks", "max_lag", "drop_oldest")
REPEATED = {"env_args": "env_arg", "policy_args": "policy_arg", "render_args": "render_arg", "resources": "resource"}


def command_for(description: Mapping[str, Any], policies: int) -> str:
    """`rollcast run`, if that can name it all. Otherwise the program that made the run."""
    settings, defaults = stored_settings(description), stored_settings({"settings": {}})
    changed = {
        name: value for name, value in settings.items() if value != defaults.get(name) and name not in INCIDENTAL
    }
    named = [description["env"], description["policy"], *changed.values(), *settings["picture"]]
    nameless = any(isinstance(each, str) and each.startswith("<") for each in named) or "<object " in repr(changed)
    if "goal" not in description or nameless:
        program, *words = description["command"] or ["python"]
        own = PurePath(program).name == "rollcast" or PurePath(program).parts[-2:] == ("rollcast", "__main__.py")
        words = ["rollcast", *_without_folder(words)] if own else ["python", program, *words]
    else:
        words = ["rollcast", "run", description["env"]]
        for policy in description["policy"].split(", ") if policies > 1 else [description["policy"]]:
            words += ["--policy", policy]
        for name, value in (description["goal"] | {"seed": settings["seed"]} | changed).items():
            words += _flags(name, value)
    return f"cd {shlex.quote(description['working_folder'])}\n{shlex.join(words)}"


def _without_folder(words: list[str]) -> Iterator[str]:
    for before, word in zip(["", *words], words, strict=False):
        if before != "--out" and word.partition("=")[0] not in ("--out", "--resume"):
            yield word


def _text(value: Any) -> str:
    """As the command line reads it back: text that would be taken for a number is quoted."""
    plain = isinstance(value, str) and value[:1] not in "0123456789+-.[{(\"'"
    return value if plain and value.lower() not in ("true", "false", "null", "none", "nan") else json.dumps(value)


def _flags(name: str, value: Any) -> list[str]:
    if value is None or isinstance(value, bool):
        return [flag(name)] if value else ["--stochastic"] * (name == "deterministic" and value is False)
    if name in REPEATED:
        name, texts = REPEATED[name], [f"{key}={_text(part)}" for key, part in value.items()]
    elif name == "wrappers":
        calls = [(each, ", ".join(f"{key}={part!r}" for key, part in args.items())) for each, args in value]
        name, texts = "wrapper", [f"{each}({args})" if args else each for each, args in calls]
    elif name == "pixel_range":
        return [flag(name), *map(str, value)]
    elif name == "size":
        texts = ["x".join(map(str, value))]
    else:
        texts = [
            each if isinstance(each, str) else json.dumps(each) for each in (value if type(value) is list else [value])
        ]
    return [word for text in texts for word in (flag(name), text)]
