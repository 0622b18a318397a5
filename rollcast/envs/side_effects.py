"""Undoes what rendering does to a simulator's state, where that state can be reached."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


@contextlib.contextmanager
def physics_preserved(env: Any) -> Iterator[None]:
    """Gives a MuJoCo simulation its arrays back. Some tasks move markers and run the solver before each frame."""
    mujoco = sys.modules.get("mujoco")
    found = [value for value in vars(env.unwrapped).values() if mujoco and isinstance(value, mujoco.MjData)]
    saved = [(data, name, getattr(data, name)) for data in found for name in _properties(type(data))]
    saved = [(data, name, value.copy()) for data, name, value in saved if isinstance(value, np.ndarray) and value.size]
    try:
        yield
    finally:
        for data, name, before in saved:
            if (now := getattr(data, name)).shape == before.shape:  # the others are worked out anew at each step
                now[...] = before


def _properties(kind: type) -> list[str]:
    # Constraints and contacts share one block of memory, whose layout changes with their number.
    shared = ("efc_", "island", "contact", "map_", "iefc_", "_")
    return [name for name, member in vars(kind).items() if isinstance(member, property) and not name.startswith(shared)]
