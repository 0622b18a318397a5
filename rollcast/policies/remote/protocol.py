"""openpi's wire format: msgpack, with arrays as dtype, shape and bytes. Nothing is ever unpickled."""

import ipaddress
import itertools
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
from gymnasium import spaces

from rollcast.core.errors import InputError
from rollcast.core.layout import Spaces, leaves, space_like
from rollcast.standalone.spaces import describe_space

EXTENSION = "__rollcast__"  # in a server's metadata, and then in requests: what openpi has no field for
KEY_VARIABLE = "ROLLCAST_API_KEY"
MOST_BYTES = 64 * 2**20
FREE_CONTAINERS, MOST_CONTAINERS, MOST_VALUES = 10_000, 2**20, 2**22  # in one message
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


def _refuse_extension(code: int, data: bytes) -> None:
    raise InputError("msgpack's extension types are not accepted. Send numbers, text, lists, maps and arrays.")


def unpack(data: bytes, decode: Callable[[dict[Any, Any]], Any] = _decode) -> Any:
    """One byte can stand for a list or a map, which takes a hundred in memory. So their number is limited."""
    containers, values = itertools.count(1), 0
    most_containers = min(MOST_CONTAINERS, FREE_CONTAINERS + len(data) // 4)

    def counted(container: Any) -> Any:
        nonlocal values
        values += len(container)
        if next(containers) > most_containers or values > MOST_VALUES:
            raise InputError("The message holds too many lists, maps or single values. Send large data as arrays.")
        return decode(container) if isinstance(container, dict) else container

    limits = dict.fromkeys(("max_array_len", "max_map_len"), min(len(data), MOST_CONTAINERS))
    return msgpack.unpackb(data, object_hook=counted, list_hook=counted, ext_hook=_refuse_extension, **limits)


def describe_spaces(pair: Spaces) -> list[Any]:
    """A leaf of a kind that cannot be described, such as a Graph, is given as Text: neither is stored as numbers."""
    described = []
    for space in pair:
        known = (leaf if isinstance(leaf, KNOWN_SPACES) else spaces.Text(1024) for _, leaf in leaves(space))
        described.append(describe_space(space_like(space, known)))
    return described
