"""Copies of an environment that was built already.

Gymnasium's EzPickle builds a copy anew from the constructor's arguments, and so loses what the user has set since.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from .errors import UsageError
from .objects import attributes, is_users_code

_PLAIN = (int, float, str, type(None), np.generic, np.ndarray)
LOST = (
    "The simulator builds itself anew when it is copied for a slot, and would lose what was set as its `{name}`. "
    "Give a function that builds the environment and makes that change."
)


class _Part(NamedTuple):
    """An object, a function or a container of those that a simulator holds, with what is set in it."""

    kind: str
    is_users_function: bool
    values: dict[Any, Any]


def copy_of_env(env: Any) -> Any:
    memo: dict[int, Any] = {}
    duplicate = copy.deepcopy(env, memo)
    restore_copies(filter(is_built_anew, memo.get(id(memo), ())), memo)  # there deepcopy lists all that it has copied
    return duplicate


def restore_copies(originals: Iterable[object], memo: dict[int, Any]) -> None:
    """For environments that a deep copy has built anew. `memo` is that copy's."""
    for original in originals:
        if memo.get(id(original), original) is not original:
            restore(memo[id(original)], settings_of(original))


def is_built_anew(value: object) -> bool:
    return getattr(getattr(type(value), "__setstate__", None), "__qualname__", "") == "EzPickle.__setstate__"


def _is_plain(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN) or getattr(type(value), "__module__", "").startswith(
        ("gym.spaces", "gymnasium.spaces")
    )


def _is_mujoco_model(value: object) -> bool:
    return type(value).__name__ == "MjModel"


def _is_box2d_world(value: object) -> bool:
    return type(value).__name__ == "b2World"


def _kind(value: Any) -> str:
    if isinstance(value, (list, tuple, dict)):
        return f"{len(value)} items"
    definition = getattr(value, "__func__", value)
    return (definition if isinstance(definition, FunctionType) else type(value)).__qualname__


def _contents(value: Any) -> dict[Any, Any]:
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: part for key, part in items if _is_plain(key)}
    return {"gravity": tuple(value.gravity)} if _is_box2d_world(value) else attributes(value)


def settings_of(env: object) -> dict[str, Any]:
    """The numbers, texts, spaces and MuJoCo models in an environment, and in the objects of its own package."""
    packages = {kind.__module__.partition(".")[0] for kind in type(env).__mro__} - {"builtins", "gymnasium"}
    seen = {id(env)}

    def describe(value: Any) -> Any:
        if _is_plain(value) or _is_mujoco_model(value):
            return value
        definition = getattr(value, "__func__", value if isinstance(value, FunctionType) else type(value))
        is_users = is_users_code(definition)
        # Another library's numbers may be handles, such as that of a connection.
        is_own = is_users or getattr(definition, "__module__", "").partition(".")[0] in packages
        is_entered = is_own or isinstance(value, (list, tuple, dict)) or _is_box2d_world(value)
        is_new = id(value) not in seen
        seen.add(id(value))
        inside = _contents(value) if is_entered and is_new else {}
        return _Part(
            _kind(value), is_users and callable(value), {name: describe(part) for name, part in inside.items()}
        )

    found = {name: describe(value) for name, value in vars(env).items()}
    # A method that is replaced in the object, as by a mock or a partial, is the user's doing.
    patched = (name for name, part in found.items() if isinstance(part, _Part) and _is_method(env, name))
    return {**found, **{name: found[name]._replace(is_users_function=True) for name in patched}}


def _is_method(holder: object, name: object) -> bool:
    return isinstance(getattr(type(holder), str(name), None), FunctionType)


def restore(holder: Any, values: dict[Any, Any], path: str = "") -> None:
    """Sets what `settings_of` gave. Arrays are written in place, since the simulator may hold them too."""
    contents = _contents(holder)
    for name, value in values.items():
        own: Any = contents.get(name)
        if _is_mujoco_model(own) and _is_mujoco_model(value):
            _restore_fields(own, value)
            _restore_fields(own.opt, value.opt)
        elif isinstance(value, _Part):
            if value.kind == _kind(own):
                restore(own, value.values, f"{path}{name}.")
            elif value.is_users_function or not _is_plain(own):  # else `reset` or `render` has made it
                raise UsageError(LOST.format(name=f"{path}{name}"))
        elif _is_plain(value) and (_is_plain(own) or type(own) is type(value)) and not _write_in_place(own, value):
            _set(holder, name, copy.deepcopy(value))


def _set(holder: Any, name: Any, value: object) -> None:
    if isinstance(holder, (list, dict)):
        holder[name] = value
    elif _is_box2d_world(holder):
        holder.gravity = value
    elif not isinstance(holder, tuple):
        object.__setattr__(holder, name, value)


def _restore_fields(own: Any, original: Any) -> None:
    for name in dir(original):
        value = getattr(original, name)
        if isinstance(value, (int, float)) and value != getattr(own, name):
            with contextlib.suppress(AttributeError):  # the size of a model that was compiled anew
                setattr(own, name, value)
        else:
            _write_in_place(getattr(own, name), value)


def _write_in_place(own: object, value: object) -> bool:
    """Says whether they were arrays of one kind."""
    if not (isinstance(own, np.ndarray) and isinstance(value, np.ndarray) and own.flags.writeable):
        return False
    fits = (own.shape, own.dtype) == (value.shape, value.dtype)
    if fits:
        own[...] = value
    return fits
