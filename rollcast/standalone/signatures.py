"""Which keywords an environment's constructor and methods take."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

from .errors import UsageError


def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function.__init__ if inspect.isclass(function) else function).parameters
    except (TypeError, ValueError):
        return {}


def accepts(function: Any, keyword: str) -> bool:
    if inspect.isclass(function) and function.__init__ is object.__init__:
        return False
    return any(each.name == keyword or each.kind is each.VAR_KEYWORD for each in parameters(function).values())


def requires(function: Any, keyword: str) -> bool:
    parameter = parameters(function).get(keyword)
    return parameter is not None and parameter.default is parameter.empty


def render_keywords(env: Any) -> dict[str, Any]:
    """What an old `render(mode="human")` needs in order to return an image."""
    return _render_keywords(getattr(type(getattr(env, "unwrapped", env)), "render", None))


@functools.lru_cache(64)
def _render_keywords(render: Any) -> dict[str, Any]:
    mode = parameters(render).get("mode")
    return {"mode": "rgb_array"} if mode and mode.default != "rgb_array" else {}


TRUTH_WORDS = {
    True: ("true", "yes", "y", "on", "1", "wahr", "ja", "vrai", "oui", "verdadero", "vero", "waar"),
    False: ("false", "no", "n", "off", "0", "falsch", "nein", "faux", "non", "falso", "onwaar"),
}


def named_parameters(function: Any) -> dict[str, inspect.Parameter]:
    """With those of the base classes, as far as a constructor passes its keywords on."""
    found: dict[str, inspect.Parameter] = {}
    for each in function.__mro__ if inspect.isclass(function) else [function]:
        own = parameters(each).values()
        found = {**{one.name: one for one in own if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}, **found}
        if not any(one.kind is one.VAR_KEYWORD for one in own):
            break
    return found


def with_booleans_read(function: Any, args: Mapping[str, Any]) -> dict[str, Any]:
    """Reads text that is given for a boolean parameter. Python would take any for true, also "no"."""
    known = named_parameters(function) if any(isinstance(value, str) for value in args.values()) else {}
    return with_booleans_read_by_default({name: False for name, each in known.items() if _is_boolean(each)}, args)


def _is_boolean(parameter: inspect.Parameter) -> bool:
    annotation = str(parameter.annotation)
    takes_text = re.search(r"\b(str|Literal|Any)\b", annotation)
    return not takes_text and bool(isinstance(parameter.default, bool) or re.search(r"\bbool\b", annotation))


def with_booleans_read_by_default(defaults: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    """The same, for settings that are known by their default values."""
    read, texts = dict(args), {name: value for name, value in args.items() if isinstance(value, str)}
    for name in (name for name in texts if isinstance(defaults.get(name), bool)):
        word = texts[name].strip().lower()
        meanings = [truth for truth, words in TRUTH_WORDS.items() if word in words]
        if not meanings:
            raise UsageError(
                f"The argument {name} is a switch, and {texts[name]!r} cannot be read. Write true or false."
            )
        read[name] = meanings[0]
    return read
