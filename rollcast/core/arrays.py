"""NumPy arrays from other libraries' tensors, and a type that holds the values of two."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.core.records import Array


def is_tensor(value: Any) -> bool:
    """Whether this is an array of PyTorch, JAX or a similar library."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)


def as_array(value: Any) -> Array:
    """Like `np.asarray`, but also for PyTorch tensors that need gradients or lie on a GPU, and for lists of them."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    elif isinstance(value, list | tuple) and any(hasattr(part, "detach") for part in value):
        value = [as_array(part) for part in value]
    return np.asarray(value)


def widened(column: Array, values: Array) -> Array:
    """The column, or a copy of it in a wider type if the values need one."""
    if column.dtype == values.dtype:
        return column
    mixes_text_and_numbers = (column.dtype.kind in "SU") != (values.dtype.kind in "SU")
    return column.astype(object if mixes_text_and_numbers else np.result_type(column, values), copy=False)


def _widest_type(pieces: Sequence[Array]) -> np.dtype[Any]:
    return functools.reduce(widened, (np.empty(0, dtype) for dtype in {piece.dtype for piece in pieces})).dtype


def joined(pieces: Sequence[Array]) -> Array:
    """End to end, in a type that holds them all."""
    return np.concatenate(pieces, dtype=_widest_type(pieces), casting="unsafe")


def stacked(rows: Sequence[Array]) -> Array:
    return joined(rows).reshape(len(rows), *rows[0].shape)
