"""Which keywords an environment's constructor and methods take."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .errors import InputError, SwitchError


def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function.__init__ if inspect.isclass(function) else function).parameters
    except (TypeError, ValueError):
        return {}


def accepts(function: object, keyword: str) -> bool:
    if inspect.isclass(function) and function.__init__ is object.__init__:
        return False
    return any(each.name == keyword or each.kind is each.VAR_KEYWORD for each in parameters(function).values())


def requires(function: object, keyword: str) -> bool:
    parameter = parameters(function).get(keyword)
    return parameter is not None and parameter.default is parameter.empty


def render_keywords(env: object) -> dict[str, Any]:
    """What an old `render(mode="human")` needs in order to return an image."""
    return _render_keywords(getattr(type(getattr(env, "unwrapped", env)), "render", None))


@functools.lru_cache(64)
def _render_keywords(render: object) -> dict[str, Any]:
    mode = parameters(render).get("mode")
    return {"mode": "rgb_array"} if mode and mode.default != "rgb_array" else {}


TRUTH_WORDS = {
    True: ("true", "yes", "y", "on", "1", "wahr", "ja", "vrai", "oui", "verdadero", "vero", "waar"),
    False: ("false", "no", "n", "off", "0", "falsch", "nein", "faux", "non", "falso", "onwaar"),
}


def named_parameters(function: object) -> dict[str, inspect.Parameter]:
    """With those of the base classes, as far as a constructor passes its keywords on."""
    found: dict[str, inspect.Parameter] = {}
    for each in function.__mro__ if inspect.isclass(function) else [function]:
        own = parameters(each).values()
        found = {**{one.name: one for one in own if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}, **found}
        if not any(one.kind is one.VAR_KEYWORD for one in own):
            break
    return found


def with_booleans_read(function: object, args: Mapping[str, Any]) -> dict[str, Any]:
    """Reads text that is given for a boolean parameter. Python would take any for true, also "no"."""
    known = named_parameters(function) if any(isinstance(value, str) for value in args.values()) else {}
    switches = {name: each for name, each in known.items() if _is_boolean(each) and isinstance(args.get(name), str)}
    # A default of False may also stand for "none of the kinds that text names".
    unsure = [name for name, each in switches.items() if each.annotation is each.empty and _truth(args[name]) is None]
    read = with_booleans_read_by_default({name: False for name in switches if name not in unsure}, args)
    return {**read, **{name: NoSwitch(args[name]) for name in unsure}}


class NoSwitch(str):
    """Text that may have been meant as false. It is text in every way, but code that takes it for true is refused."""

    def __bool__(self) -> bool:
        raise SwitchError(
            f"The text {str(self)!r} is used as a switch, and any text would be true. Write true or false. "
            "If it is meant as text, give the constructor a parameter for it with the annotation str."
        )


def with_switches_guarded(values: object, known: Callable[[], Collection[str]] = tuple) -> Any:
    """For options, nested settings and a factory's `**keywords`, where no signature shows what is a switch."""
    if type(values) is not dict:
        return values
    return {
        key: NoSwitch(value)
        if type(value) is str and len(value) > 1 and _truth(value) is False and key not in known()
        else with_switches_guarded(value)
        for key, value in values.items()
    }


def _truth(text: str) -> bool | None:
    return next((truth for truth, words in TRUTH_WORDS.items() if text.strip().lower() in words), None)


def _is_boolean(parameter: inspect.Parameter) -> bool:
    annotation = str(parameter.annotation)
    takes_text = re.search(r"\b(str|Literal|Any)\b", annotation)
    return not takes_text and bool(isinstance(parameter.default, bool) or re.search(r"\bbool\b", annotation))


def with_booleans_read_by_default(defaults: Mapping[str, object], args: Mapping[str, object]) -> dict[str, Any]:
    """The same, for settings that are known by their default values."""
    read = dict(args)
    texts = {name: value for name, value in args.items() if isinstance(value, str)}
    for name in texts:
        if not isinstance(defaults.get(name), bool):
            continue
        read[name] = _truth(texts[name])
        if read[name] is None:
            raise InputError(
                f"The argument {name} is a switch, and {texts[name]!r} cannot be read. Write true or false."
            )
    return read
