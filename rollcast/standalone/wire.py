"""Messages between a worker and its simulator's interpreter: JSON, followed by the bytes of its arrays. No pickle."""

from __future__ import annotations

import json
import os
import socket
import struct
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from .errors import InputError

LONGEST_TEXT = 2**16
TAG = "$"  # marks a JSON object that stands for something else
LENGTHS = struct.Struct("<QQ")  # of the JSON and of the arrays
ALIGNMENT = 16
LARGE_BYTES = 2**16  # a message of more is sent in parts, to save a copy
ARRAY_KINDS = "biufcSU"
_PLAIN = frozenset([type(None), bool, int, float, np.float64, str])  # JSON takes these as they are
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def describe_space(space: Any) -> list[Any]:
    """The name of Gymnasium's class, and what `rollcast.data.transitions.build_space` needs in order to build it."""
    kind, parts = type(space).__name__, getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        return ["Dict", {key: describe_space(part) for key, part in parts.items()}]
    if type(parts) in (list, tuple):
        return ["Tuple", [describe_space(part) for part in parts]]
    if hasattr(space, "nvec"):
        return ["MultiDiscrete", {"nvec": space.nvec, "start": getattr(space, "start", None)}]
    if hasattr(space, "n"):
        if "Binary" in kind or getattr(space, "shape", None):
            return ["MultiBinary", {"n": space.n}]
        return ["Discrete", {"n": space.n, "start": getattr(space, "start", 0)}]
    if hasattr(space, "max_length") or getattr(getattr(space, "dtype", None), "kind", "") == "U":
        text = {"max_length": getattr(space, "max_length", LONGEST_TEXT), "min_length": getattr(space, "min_length", 0)}
        return ["Text", {**text, "charset": space.characters} if hasattr(space, "characters") else text]
    shape = getattr(space, "shape", None)
    if shape is None and not hasattr(space, "low"):
        raise InputError(
            f"The environment's space {space!r} cannot pass between interpreters. "
            "Use Box, Discrete, MultiDiscrete, MultiBinary or Text, or a Dict or Tuple of those."
        )
    shape = np.shape(space.low) if shape is None else tuple(map(int, shape))
    dtype = np.dtype(getattr(space, "dtype", None) or np.float32)
    bounds = {"low": getattr(space, "low", -np.inf), "high": getattr(space, "high", np.inf)}
    arrays = {key: np.full(shape, each, dtype if np.isfinite(each).all() else float) for key, each in bounds.items()}
    return ["Box", {**arrays, "dtype": dtype.str}]


def space_holding(value: object) -> Any:
    """A stand-in for a space that holds any value of this one's shape and type."""
    if isinstance(value, Mapping):
        return {key: space_holding(part) for key, part in value.items()}
    array = np.asarray(value)
    if array.dtype.kind in "fU":
        return SimpleNamespace(shape=array.shape, dtype=array.dtype)
    low, high = (0, 1) if array.dtype == bool else (np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    return SimpleNamespace(shape=array.shape, dtype=array.dtype, low=low, high=high)


class Encoder:
    """Turns the values of one message into JSON's terms. It copies arrays at once, since simulators reuse them."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._size = 0

    def encode(self, value: Any, lenient: bool = False, parents: tuple[int, ...] = ()) -> Any:
        """With `lenient`, whatever cannot be sent becomes None."""
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in ARRAY_KINDS:
            return {TAG: ["array", self._add(value.tobytes()), value.dtype.str, value.shape]}
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return {TAG: ["number", value.item(), value.dtype.str]}
        if id(value) not in parents:
            parents = (*parents, id(value))
            if kind is dict or isinstance(value, Mapping):
                parts = {
                    key: part if type(part) in _PLAIN else self.encode(part, lenient, parents)
                    for key, part in value.items()
                }
                if TAG not in parts and set(map(type, parts)) <= {str}:
                    return parts
                return {TAG: ["dict", [[self.encode(key, lenient), part] for key, part in parts.items()]]}
            if isinstance(value, (list, tuple)):
                items = [self.encode(part, lenient, parents) for part in value]
                return {TAG: ["tuple", items]} if isinstance(value, tuple) else items
            if isinstance(value, bytes):
                return {TAG: ["bytes", self._add(value), len(value)]}
            if isinstance(value, (int, float, str)):
                return value
            if (simpler := _simpler(value)) is not None:
                return self.encode(simpler, lenient, parents)
        if lenient:
            return None
        raise InputError(
            f"A {kind.__name__} cannot pass between Rollcast and the interpreter of --python. "
            "Use numbers, text, arrays, lists, tuples and dicts."
        )

    def _add(self, data: bytes) -> int:
        start, padding = self._size, -len(data) % ALIGNMENT
        self._parts += [data, bytes(padding)] if padding else [data]
        self._size += len(data) + padding
        return start

    def message(self, encoded: object) -> list[bytes]:
        text = _to_json(encoded).encode()
        text += b" " * (-len(text) % ALIGNMENT)
        return [LENGTHS.pack(len(text), self._size) + text, *self._parts]

    def send(self, connection: socket.socket, encoded: object) -> None:
        parts = self.message(encoded)
        for part in parts if self._size > LARGE_BYTES else [b"".join(parts)]:
            connection.sendall(part)


def _simpler(value: Any) -> Any:
    """The same as a value that can be sent, or None."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(type(value), "detach") and hasattr(type(value), "numpy"):
        return value.detach().cpu().numpy()
    if not isinstance(value, np.generic) and any(hasattr(type(value), name) for name in ("__array__", "getbands")):
        return np.asarray(value.convert("RGB") if hasattr(value, "getbands") else value)
    return None


def send(connection: socket.socket, value: object) -> None:
    encoder = Encoder()
    encoder.send(connection, encoder.encode(value))


def receive(connection: socket.socket) -> Any:
    """Raises EOFError if the other side has gone."""
    text_size, data_size = LENGTHS.unpack(_fill(connection, bytearray(LENGTHS.size)))
    return _decoded(_fill(connection, np.empty(text_size + data_size, np.uint8).data), text_size)


def to_bytes(value: object) -> bytes:
    encoder = Encoder()
    return b"".join(encoder.message(encoder.encode(value)))


def from_bytes(message: bytes) -> Any:
    return _decoded(memoryview(bytearray(message))[LENGTHS.size :], LENGTHS.unpack_from(message)[0])


def _decoded(message: memoryview, text_size: int) -> Any:
    text, data = str(message[:text_size], "ascii"), message[text_size:]

    def decode(value: dict[str, Any]) -> Any:
        if TAG not in value:
            return value
        kind, content, *details = value[TAG]
        if kind == "array":
            if (dtype := np.dtype(details[0])).kind not in ARRAY_KINDS:
                raise ValueError(f"Arrays of {dtype} are not accepted.")
            return np.ndarray(details[1], dtype, data, content)
        if kind == "number":
            return np.dtype(details[0]).type(content)
        if kind == "bytes":
            return data[content : content + details[0]].tobytes()
        return dict(content) if kind == "dict" else tuple(content)

    return json.loads(text, object_hook=decode)


def _fill(connection: socket.socket, buffer: Any) -> memoryview:
    whole = rest = memoryview(buffer)
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return whole
