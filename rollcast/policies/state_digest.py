"""Tells whether a policy's state has changed."""

from typing import Any

import numpy as np

from rollcast.private.torch import write_count
from rollcast.standalone.objects import LARGE_BYTES, LONGEST_CONTAINER, parts, walk


def state_digest(root: Any, largest_array: int = LARGE_BYTES) -> list[Any]:
    """A list that changes when a number, a small array or a tensor inside the object does. Nothing is copied whole."""
    digest: list[Any] = []
    for path, value in walk(root):
        if hasattr(type(value), "is_inference") and value.numel() <= LONGEST_CONTAINER:
            digest.append((path, repr(value.tolist())))
        elif hasattr(type(value), "is_inference"):  # PyTorch counts each write to a tensor
            digest.append((path, id(value), write_count(value)))
        elif isinstance(value, np.ndarray | np.generic):
            digest.append((path, value.tobytes() if value.nbytes <= largest_array else id(value)))
        digest += [(path, name, repr(part)) for name, part in parts(value) if isinstance(part, int | float | str)]
    return digest
