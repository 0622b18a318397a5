"""Undoes what rendering does to a simulator's state, where that state can be reached."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


def physics_preserved(env: Any) -> contextlib.AbstractContextManager[None]:
    """Gives a MuJoCo simulation its arrays back. Some tasks move markers and run the solver before each frame."""
    mujoco = sys.modules.get("mujoco")
    values = vars(env.unwrapped).values()
    return data_preserved([value for value in values if mujoco and isinstance(value, mujoco.MjData)])


@contextlib.contextmanager
def data_preserved(all_data: list[Any]) -> Iterator[None]:
    """The arrays of each MjData get their values back on leaving."""
    saved = [(data, name, getattr(data, name)) for data in all_data for name in _properties(type(data))]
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
