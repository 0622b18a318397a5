"""The infos of a shard of `make_vec`, in a form that is quick to send and to batch."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rollcast.core.paths import DEEPEST
from rollcast.standalone.raw_score import RAW_RETURN

NUMBER_TYPES: tuple[type, ...] = (float, bool, int, *(np.dtype(code).type for code in "bhilBHILefd"))
TYPE_CODES = {kind: code for code, kind in enumerate(NUMBER_TYPES)}  # a type itself is slow to pickle
# A pickle of the dicts. Or, in the usual case of the same numbers in each: by key, their type's code and their bytes.
PackedInfos = bytes | dict[str, tuple[int, bytes]]


def pack_infos(infos: Sequence[Mapping[str, Any]]) -> PackedInfos:
    keys = list(infos[0])
    values: list[Any] = []
    for info in infos:
        if list(info) != keys:
            return pickled(infos)
        values += info.values()
    kinds = list(map(type, values))
    if kinds != kinds[: len(keys)] * len(infos):
        return pickled(infos)
    try:
        return {
            key: (TYPE_CODES[kinds[place]], np.array(values[place :: len(keys)], kinds[place]).tobytes())
            for place, key in enumerate(keys)
        }
    except (KeyError, OverflowError):  # no number, or too large a one
        return pickled(infos)


def pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return bytes(cloudpickle.dumps(list(map(_sendable, value)) if isinstance(value, list) else _sendable(value)))


def _sendable(value: Any, depth: int = 0) -> Any:
    """None in place of whatever cannot leave the process."""
    if isinstance(value, dict) and depth < DEEPEST:
        return {key: _sendable(part, depth + 1) for key, part in value.items()}
    try:
        cloudpickle.dumps(value)
    except Exception:
        return None
    return value


def unpack_infos(packed: PackedInfos, count: int) -> list[dict[str, Any]]:
    """One dict for each of the shard's `count` slots."""
    if isinstance(packed, bytes):
        return list(pickle.loads(packed))
    columns = {}
    for key, (code, data) in packed.items():
        columns[key] = list(map(NUMBER_TYPES[code], np.frombuffer(data, NUMBER_TYPES[code]).tolist()))
    return [{key: values[slot] for key, values in columns.items()} for slot in range(count)]


def batch_infos(shards: Sequence[PackedInfos]) -> dict[str, Any] | None:
    """As Gymnasium batches them, at a fraction of its cost. None unless all shards have the same numbers."""
    numbers = [shard for shard in shards if isinstance(shard, dict)]
    if len(numbers) < len(shards) or any(shard.keys() != numbers[0].keys() for shard in numbers):
        return None
    batched: dict[str, Any] = {}
    for key, (code, _) in numbers[0].items():
        codes, parts = zip(*[shard[key] for shard in numbers], strict=True)
        if codes.count(code) < len(codes):
            return None
        if key != RAW_RETURN:
            batched[key] = np.frombuffer(bytearray().join(parts), NUMBER_TYPES[code])
            batched[f"_{key}"] = np.frombuffer(bytearray(b"\1" * len(batched[key])), np.bool_)
    return batched
