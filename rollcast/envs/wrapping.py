"""Wrappers by name, with their arguments. They are stored with the run, so replays get them too."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from rollcast import usercode
from rollcast.core.errors import InputError, explain, suggest


def find_wrapper(name: str) -> Any:
    if usercode.is_reference(name):
        return usercode.load(name)
    if name not in gym.wrappers.__all__:
        hint = suggest(name, gym.wrappers.__all__)
        raise InputError(f"Gymnasium has no wrapper {name!r}.{hint} For your own, write file.py:name.")
    return getattr(gym.wrappers, name)


def wrap(env: Any, wrappers: Sequence[Sequence[Any]]) -> Any:
    for name, args in wrappers:
        wrapper = find_wrapper(name)
        try:
            env = wrapper(env, **args)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The wrapper {name} could not be applied:\n{explain(error)}") from None
    return env
