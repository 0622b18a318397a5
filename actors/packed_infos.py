"""The infos of a shard of `make_vec`, in a form that is quick to send and to batch."""

import contextlib
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rollcast.core.paths import DEEPEST
from rollcast.standalone.raw_score import RAW_RETURN

NUMBERS = frozenset((float, bool, int, *(np.dtype(code).type for code in "bhilBHILefd")))
# A pickle of the dicts. Or, in the usual case of the same numbers in each: by key, their type and their array's bytes.
PackedInfos = bytes | dict[str, tuple[type, bytes]]


def pack_infos(infos: Sequence[Mapping[str, Any]]) -> PackedInfos:
    first = infos[0]
    kinds = list(map(type, first.values()))
    are_numbers = NUMBERS.issuperset(kinds)
    if are_numbers and all(list(info) == list(first) and list(map(type, info.values())) == kinds for info in infos):
        columns = zip(first, kinds, zip(*(info.values() for info in infos), strict=True), strict=True)
        with contextlib.suppress(OverflowError):
            return {key: (kind, np.array(values, kind).tobytes()) for key, kind, values in columns}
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
    columns = {key: list(map(kind, np.frombuffer(data, kind).tolist())) for key, (kind, data) in packed.items()}
    return [{key: values[slot] for key, values in columns.items()} for slot in range(count)]


def batch_infos(shards: Sequence[PackedInfos]) -> dict[str, Any] | None:
    """As Gymnasium batches them, at a fraction of its cost. None unless all shards have the same numbers."""
    numbers = [shard for shard in shards if isinstance(shard, dict)]
    if len(numbers) < len(shards) or any(shard.keys() != numbers[0].keys() for shard in numbers):
        return None
    batched: dict[str, Any] = {}
    for key, (kind, _) in numbers[0].items():
        if any(shard[key][0] is not kind for shard in numbers):
            return None
        if key != RAW_RETURN:
            batched[key] = np.frombuffer(bytearray().join([shard[key][1] for shard in numbers]), kind)
            batched[f"_{key}"] = np.frombuffer(bytearray(b"\1" * len(batched[key])), np.bool_)
    return batched
