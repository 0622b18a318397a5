"""Reads pickles as data. Only NumPy arrays are rebuilt: any other class or function becomes an inert stand-in."""

import codecs
import collections
import io
import pickle
import warnings
from typing import Any

import numpy as np

from rollcast.private.numpy import ARRAY_BUILDERS

REAL: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    **ARRAY_BUILDERS,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("_codecs", "encode"): lambda text, encoding: codecs.encode(text, "latin1"),
}


class Inert:
    """Stands for an object of the class `origin`, and keeps its state."""

    origin = ("", "")
    state: Any = None

    def __init__(self, *args: Any, **keywords: Any) -> None:
        pass

    def __call__(self, *args: Any, **keywords: Any) -> "Inert":
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, values: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    """Calls nothing but what REAL lists."""

    def find_class(self, module: str, name: str) -> Any:
        origin = module.replace("numpy.core", "numpy._core"), name
        return REAL.get(origin) or type("Inert", (Inert,), {"origin": origin})


def load_inert(data: bytes) -> Any:
    with warnings.catch_warnings(action="ignore"):  # NumPy's, about old files
        return _Unpickler(io.BytesIO(data)).load()
