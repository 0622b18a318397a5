"""Options and arguments in the form that a run folder holds them."""

import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.options.settings import Settings

OPAQUE, TYPE = "<object ", "__type__"
NUMBERS = tuple(np.dtype(code).name for code in "?bhiqBHIQefd")
BUILT_TYPES: dict[str, Callable[[Any], Any]] = {"tuple": tuple, "dict": dict, "path": Path, "float": float}
MOST_ELEMENTS = 4096  # of an array. A larger one may be weights


def as_json(value: object) -> Any:
    """The value as JSON data. An object with no JSON form becomes a placeholder, which `is_nameless` detects."""
    if isinstance(value, Mapping):
        return {str(key): as_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(part) for part in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if tolist := getattr(type(value), "tolist", None):
        return as_json(tolist(value)) if math.prod(getattr(value, "shape", ())) <= MOST_ELEMENTS else f"{OPAQUE}array>"
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return f"{OPAQUE}{value if isinstance(value, float) else type(value).__name__}>"


def as_typed_json(value: object) -> Any:
    """Like `as_json`, but keeps the types of tuples, keys, paths and NumPy values, since code may depend on them."""
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key != TYPE for key in value):
            return {key: as_typed_json(part) for key, part in value.items()}
        return {TYPE: "dict", "value": [[as_typed_json(key), as_typed_json(part)] for key, part in value.items()]}
    if isinstance(value, Path):
        return {TYPE: "path", "value": os.fspath(value)}
    if isinstance(value, list | tuple):
        parts = list(map(as_typed_json, value))
        return {TYPE: "tuple", "value": parts} if isinstance(value, tuple) else parts
    if isinstance(value, np.ndarray | np.generic) and value.dtype.name in NUMBERS and value.size <= MOST_ELEMENTS:
        return {TYPE: value.dtype.name, "value": as_typed_json(value.tolist())}
    if isinstance(value, float) and not math.isfinite(value):
        return {TYPE: "float", "value": repr(value)}
    return as_json(value)


def from_typed_json(value: object) -> Any:
    if isinstance(value, list):
        return list(map(from_typed_json, value))
    if not isinstance(value, dict):
        return value
    if value.get(TYPE) in NUMBERS:
        return np.array(from_typed_json(value["value"]), value[TYPE])[()]
    if kind := BUILT_TYPES.get(str(value.get(TYPE))):
        return kind(from_typed_json(value["value"]))
    return {key: from_typed_json(part) for key, part in value.items()}


def is_nameless(value: object) -> bool:
    """Whether a stored value stands for Python objects that the folder cannot name."""
    return OPAQUE in repr(value)


def stored_settings(description: Mapping[str, Any]) -> dict[str, Any]:
    """By keyword. An option that the run's release did not have gets its default, and an unknown one is left out."""
    defaults = as_json(Settings().keywords())
    return {name: description["settings"].get(name, default) for name, default in defaults.items()}


def typed_settings(description: Mapping[str, Any]) -> dict[str, Any]:
    """Like `stored_settings`, with the arguments as they were given, for code that gets them again."""
    typed: dict[str, Any] = from_typed_json(stored_settings(description) | description.get("typed_arguments", {}))
    return typed
