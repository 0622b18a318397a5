"""Builds a Gymnasium space from its description, which may have come from another program."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

LEAF_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text")


def build_space(description: Any) -> Space[Any]:
    kind, parts = description
    if kind == "Dict":
        return spaces.Dict([(key, build_space(part)) for key, part in parts.items()])
    if kind == "Tuple":
        return spaces.Tuple(map(build_space, parts))
    if kind not in LEAF_KINDS:
        raise ValueError(f"There is no space {kind!r}.")
    if kind == "Box":
        parts = {"dtype": parts["low"].dtype} | parts
        if np.dtype(parts["dtype"]).kind == "f":  # or Gymnasium warns of lost precision
            parts |= {bound: parts[bound].astype(parts["dtype"]) for bound in ("low", "high")}
    space: Space[Any] = getattr(spaces, kind)(**parts)
    return space
