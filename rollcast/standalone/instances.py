"""Copies of an environment that was built already.

Gymnasium's EzPickle builds a copy anew from the constructor's arguments, and so loses what the user has set since.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

_PLAIN = (int, float, str, type(None), np.generic, np.ndarray)


def copy_of_env(env: Any) -> Any:
    memo: dict[int, Any] = {}
    duplicate = copy.deepcopy(env, memo)
    restore_copies(filter(is_built_anew, memo.get(id(memo), ())), memo)  # there deepcopy lists all that it has copied
    return duplicate


def restore_copies(originals: Iterable[object], memo: dict[int, Any]) -> None:
    """For environments that a deep copy has built anew. `memo` is that copy's."""
    for original in originals:
        if memo.get(id(original), original) is not original:
            restore(memo[id(original)], plain_attributes(original))


def is_built_anew(value: object) -> bool:
    return getattr(getattr(type(value), "__setstate__", None), "__qualname__", "") == "EzPickle.__setstate__"


def _is_plain(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN) or getattr(type(value), "__module__", "").startswith(
        ("gym.spaces", "gymnasium.spaces")
    )


def _is_mujoco_model(value: object) -> bool:
    return type(value).__name__ == "MjModel"


def plain_attributes(env: object) -> dict[str, Any]:
    """Those that hold numbers, text or a space, and MuJoCo's model."""
    return {name: value for name, value in vars(env).items() if _is_plain(value) or _is_mujoco_model(value)}


def restore(env: object, values: dict[str, Any]) -> None:
    """Sets what `plain_attributes` gave. Arrays are written in place, since the simulator may hold them too."""
    for name, value in values.items():
        own: Any = vars(env).get(name)
        if _is_mujoco_model(own) and _is_mujoco_model(value):
            _restore_fields(own, value)
            _restore_fields(own.opt, value.opt)
        elif _is_plain(own) and _is_plain(value) and not _write_in_place(own, value):
            vars(env)[name] = copy.deepcopy(value)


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
