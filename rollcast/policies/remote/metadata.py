"""A server's metadata, which is all that tells one model from another behind the same address."""

import glob
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollcast import usercode
from rollcast.core.storable import as_json
from rollcast.policies.remote import protocol
from rollcast.policies.source import PolicySource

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


def of_policy(source: PolicySource, policy_args: Mapping[str, Any]) -> Metadata:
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


def storable(message: Any) -> Metadata:
    """In JSON's terms, with no difference lost."""
    texts = {
        str(key): json.dumps(_plain(value), sort_keys=True)
        for key, value in (message if isinstance(message, dict) else {"metadata": message}).items()
        if key != protocol.EXTENSION
    }
    return {key: json.loads(text) if len(text) <= MOST_CHARACTERS else _digest(text) for key, text in texts.items()}


def _plain(value: Any) -> Any:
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


def ignored_keys(ignore_metadata: Any) -> list[str]:
    keys = ignore_metadata if isinstance(ignore_metadata, list | tuple) else str(ignore_metadata or "").split(",")
    return [str(key).strip() for key in keys if key]
