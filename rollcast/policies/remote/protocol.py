"""openpi's wire format: msgpack, with arrays as dtype, shape and bytes. Nothing is ever unpickled."""

import ipaddress
from typing import Any

import msgpack
import numpy as np
from gymnasium import spaces

from rollcast.core.layout import Spaces, leaves, space_like
from rollcast.standalone.spaces import describe_space

EXTENSION = "__rollcast__"  # in a server's metadata, and then in requests: what openpi has no field for
KEY_VARIABLE = "ROLLCAST_API_KEY"
MOST_BYTES = 64 * 2**20
PLAIN_KINDS = "biufSU"
KNOWN_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in PLAIN_KINDS:
        if isinstance(value, np.generic):
            return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
        return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}
    raise TypeError(f"A {type(value).__name__} cannot be sent. Use numbers, text, lists, dicts and numeric arrays.")


def _decode(value: dict[Any, Any]) -> Any:
    if b"__ndarray__" not in value and b"__npgeneric__" not in value:
        return value
    if b"__ndarray__" in value:
        return array_from(value[b"data"], value[b"dtype"], value[b"shape"])
    return _plain_dtype(value[b"dtype"]).type(value[b"data"])


def _plain_dtype(name: Any) -> np.dtype[Any]:
    if (dtype := np.dtype(str(name))).kind not in PLAIN_KINDS:
        raise ValueError(f"Arrays of {dtype} are not accepted.")
    return dtype


def array_from(data: bytes, dtype: Any, shape: Any) -> Any:
    return np.frombuffer(data, _plain_dtype(dtype)).reshape(shape).copy()


def pack(message: Any) -> bytes:
    return bytes(msgpack.packb(message, default=_encode))


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, object_hook=_decode)


def describe_spaces(pair: Spaces) -> list[Any]:
    """A leaf of a kind that cannot be described, such as a Graph, is given as Text: neither is stored as numbers."""
    described = []
    for space in pair:
        known = (leaf if isinstance(leaf, KNOWN_SPACES) else spaces.Text(1024) for _, leaf in leaves(space))
        described.append(describe_space(space_like(space, known)))
    return described
