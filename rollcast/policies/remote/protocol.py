"""openpi's wire format, and a server's metadata, which is all that tells one model from another."""

import glob
import hashlib
import ipaddress
import itertools
import json
import logging
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from gymnasium import spaces

from rollcast import usercode
from rollcast.data.layout import Spaces, leaves, space_like
from rollcast.errors import InputError
from rollcast.options.stored import as_json
from rollcast.policies.source import PolicySource
from rollcast.standalone.wire import describe_space

EXTENSION = "__rollcast__"  # in a server's metadata, and then in requests: what openpi has no field for
KEY_VARIABLE = "ROLLCAST_API_KEY"
MOST_BYTES = 64 * 2**20
FREE_CONTAINERS, MOST_CONTAINERS, MOST_VALUES = 10_000, 2**20, 2**22  # in one message
PLAIN_KINDS = "biufSU"
KNOWN_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)
log = logging.getLogger("rollcast")
MOST_FILES = 10_000
MOST_CHARACTERS = 500  # a longer value is stored as its digest
VARIES = "<differs for each connection>"
# What vla-eval's servers always send, and openpi's for a robot.
SAME_FOR_ANY_MODEL = (
    *("harness_version", "protocol_version", "model_server", "capabilities"),
    *("observation_params", "action_spec", "observation_spec", "reset_pose"),
)
Metadata = dict[str, Any]
IF_SAME_MODEL = "If the model is the same, name the keys that may change in --policy-arg ignore_metadata=KEY,KEY."


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _encode(value: object) -> Any:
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


def _plain_dtype(name: object) -> np.dtype[Any]:
    if (dtype := np.dtype(str(name))).kind not in PLAIN_KINDS:
        raise ValueError(f"Arrays of {dtype} are not accepted.")
    return dtype


def array_from(data: bytes, dtype: Any, shape: Any) -> Any:
    return np.frombuffer(data, _plain_dtype(dtype)).reshape(shape).copy()


def pack(message: object) -> bytes:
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


def of_policy(source: PolicySource, policy_args: Mapping[str, object]) -> Metadata:
    """What `rollcast serve` sends. The arguments may be secret, so only a digest of them and their files goes."""
    paths = usercode.named_files(policy_args.values())
    arguments = [as_json(policy_args), [usercode.checksum(path) for path in paths if path.is_file()]]
    folders = [_folder_checksums(path) for path in paths if path.is_dir()]
    return {
        **({"policy_folders_checksum": _digest(json.dumps(folders))} if folders else {}),
        "policy_checksum": source.checksum,
        "policy_name": source.name.rpartition(":")[2] if usercode.is_reference(source.name) else "",
        "policy_details": {name: value for name, value in source.details.items() if name != "files"},
        "modules_checksum": _digest(json.dumps(sorted(map(usercode.checksum, usercode.own_module_files())))),
        "policy_args_checksum": _digest(json.dumps(arguments, sort_keys=True)),
    }


def _folder_checksums(folder: Path) -> dict[str, str]:
    """Many checkpoints are folders. Hidden files, such as a download's locks, are no part of them."""
    names = list(itertools.islice(glob.iglob("**", root_dir=folder, recursive=True), MOST_FILES + 1))
    if len(names) > MOST_FILES:
        log.warning(
            f"{folder} holds over {MOST_FILES:,} files, so it gets no checksum. Clients cannot see if it changes."
        )
        return {}
    readable = (name for name in sorted(names) if (folder / name).is_file() and os.access(folder / name, os.R_OK))
    return {name: usercode.checksum(folder / name) for name in readable}


def storable(message: object) -> Metadata:
    """In JSON's terms, with no difference lost."""
    texts = {
        str(key): json.dumps(_plain(value), sort_keys=True)
        for key, value in (message if isinstance(message, dict) else {"metadata": message}).items()
        if key != EXTENSION
    }
    return {key: json.loads(text) if len(text) <= MOST_CHARACTERS else _digest(text) for key, text in texts.items()}


def _plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    is_json = value is None or isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value))
    return value if is_json else repr(value)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def changed_keys(before: Metadata, now: Metadata, ignored: Collection[str] = ()) -> list[str]:
    return [
        key
        for key in before | now
        if key not in ignored and before.get(key) not in (now.get(key), VARIES) and now.get(key) != VARIES
    ]


def identifies_model(found: Metadata, ignored: Collection[str]) -> bool:
    """Whether anything in it may tell one checkpoint from another."""
    return any(
        key not in (*SAME_FOR_ANY_MODEL, *ignored) and value not in (VARIES, None) for key, value in found.items()
    )


def describe_change(before: Metadata, now: Metadata, ignored: Collection[str] = ()) -> str:
    """Empty if there is none."""
    keys = changed_keys(before, now, ignored)
    return "; ".join(f"its {key!r} was {before.get(key)!r:.70}, and is now {now.get(key)!r:.70}" for key in keys[:5])


def ignored_keys(ignore_metadata: object) -> list[str]:
    keys = ignore_metadata if isinstance(ignore_metadata, list | tuple) else str(ignore_metadata or "").split(",")
    return [str(key).strip() for key in keys if key]
