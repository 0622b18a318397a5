"""What a vector environment's caller does to one of its environments, on the actor that holds it."""

import copy
from typing import Any


def get_attribute(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name)


def has_attribute(env: Any, name: str) -> bool:
    return bool(env.has_wrapper_attr(name))


def set_attribute(env: Any, setting: tuple[str, Any]) -> None:
    env.set_wrapper_attr(*copy.deepcopy(setting))  # neighbours must not share one value


def call_method(env: Any, call: tuple[str, tuple[Any, ...], dict[str, Any]]) -> Any:
    found = env.get_wrapper_attr(call[0])
    return found(*call[1], **call[2]) if callable(found) else found
