"""openpi's wire format: msgpack, with arrays as dtype, shape and bytes. Nothing is ever unpickled."""

import ipaddress
from typing import Any

import msgpack
import numpy as np
from gymnasium import Space, spaces

EXTENSION = "__rollcast__"  # in a server's metadata, and then in requests: what openpi has no field for
KEY_VARIABLE = "ROLLCAST_API_KEY"
MOST_BYTES = 64 * 2**20
PLAIN_KINDS = "biufSU"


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
    dtype = np.dtype(str(value[b"dtype"]))
    if dtype.kind not in PLAIN_KINDS:
        raise ValueError(f"Arrays of {dtype} are not accepted.")
    if b"__ndarray__" in value:
        return np.frombuffer(value[b"data"], dtype).reshape(value[b"shape"]).copy()
    return dtype.type(value[b"data"])


def pack(message: Any) -> bytes:
    return bytes(msgpack.packb(message, default=_encode))


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, object_hook=_decode)


def describe_space(space: Space[Any]) -> list[Any]:
    if isinstance(space, spaces.Dict):
        return ["Dict", {key: describe_space(part) for key, part in space.spaces.items()}]
    if isinstance(space, spaces.Tuple):
        return ["Tuple", [describe_space(part) for part in space.spaces]]
    for kind, names in _FIELDS.items():
        if isinstance(space, getattr(spaces, kind)):
            return [kind, {name: getattr(space, name) for name in names}]
    return ["Text", {"max_length": getattr(space, "max_length", 1024)}]


def build_space(description: Any) -> Space[Any]:
    kind, parts = description
    if kind == "Dict":
        return spaces.Dict([(key, build_space(part)) for key, part in parts.items()])
    if kind == "Tuple":
        return spaces.Tuple(map(build_space, parts))
    if kind == "Box":
        return spaces.Box(parts["low"], parts["high"], dtype=parts["low"].dtype)
    space: Space[Any] = getattr(spaces, kind)(**{name: parts[name] for name in _FIELDS[kind]})
    return space


_FIELDS = {
    "Box": ("low", "high"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
    "Text": ("max_length",),
}
