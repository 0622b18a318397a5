"""Which keywords an environment's constructor and methods take."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any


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
