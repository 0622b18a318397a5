"""Finds the policies in nested folders, and those that fit a pattern such as logs/{algorithm}/seed*/model.zip."""

import glob
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollcast import usercode
from rollcast.core.errors import InputError, suggest
from rollcast.options.settings import Settings
from rollcast.policies.checkpoints import is_checkpoint, natural_order
from rollcast.policies.finding import agent_in
from rollcast.policies.loaders import searched_suffixes
from rollcast.policies.source import is_server_address

MOST_POLICIES = 10_000
PLACEHOLDERS = {"algorithm": "[^/]+?", "task": "[^/]+?", "seed": "[^/]+?", "steps": r"\d{1,15}(?:(?:\.\d+)?[kKM])?"}
WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*?", "?": "[^/]"}
SPECIAL = re.compile(r"(\*\*/?|\*|\?|\[[^/\]]+\]|\{\w+\})")


class Found(NamedTuple):
    """A policy's file or folder, or a function in a file."""

    name: str  # absolute
    root: Path  # the folder that was searched
    placeholders: dict[str, str]  # the parts of its path that the pattern named
    without_placeholders: str  # the name without its task, seed and steps


def absolute_path(policy: Any) -> Path | None:
    is_path = isinstance(policy, str | os.PathLike) and not is_server_address(str(policy))
    return Path(os.path.abspath(os.path.expanduser(policy))) if is_path and policy != "random" else None


def is_pattern(policy: Any) -> bool:
    if absolute_path(policy) is None or not SPECIAL.search(text := os.path.expanduser(policy)):
        return False
    return not any(map(os.path.exists, (_file_of(text), f"{text}.zip")))


def _file_of(name: str) -> str:
    return name.rpartition(":")[0] if usercode.is_reference(name) else name


def search(policy: Any, settings: Settings) -> list[Found]:
    """`policy` is a pattern, or a folder that is no policy itself."""
    if is_pattern(policy):
        matches = _matches(os.path.expanduser(policy), settings)
    else:
        root = Path(os.path.abspath(os.path.expanduser(policy)))
        matches = (Found(str(path), root, {}, str(path)) for path in _policies_in(root, settings))
    found = {each.name: each for each in itertools.islice(matches, MOST_POLICIES + 1)}
    if len(found) > MOST_POLICIES:
        raise InputError(f"{policy} holds more than {MOST_POLICIES:,} policies. Choose some with a narrower pattern.")
    if not found:
        raise InputError(f"No {', '.join(searched_suffixes())} file was found for {policy}. Check the path with `ls`.")
    return sorted(found.values(), key=lambda each: natural_order(Path(each.name)))


def _policies_in(top: Path, settings: Settings) -> Iterator[Path]:
    seen = set()
    for parent, folders, names in os.walk(top, followlinks=True):
        folder = Path(parent)
        is_new, is_policy = folder.resolve() not in seen, agent_in(folder) is not None
        seen.add(folder.resolve())
        folders[:] = sorted(name for name in folders if is_new and not (is_policy or name.startswith(".")))
        if is_new:
            files = (folder / name for name in names)
            yield from [folder] if is_policy else (path for path in files if is_checkpoint(path, settings))


def _matches(pattern: str, settings: Settings) -> Iterator[Found]:
    """The working folder's own name may hold special characters, so only what the user typed is a pattern."""
    files = _file_of(pattern)
    function, fixed = pattern.removeprefix(files), SPECIAL.split(files)[0].rpartition("/")
    root = Path(os.path.abspath(fixed[0] + fixed[1]))
    pieces = SPECIAL.split(files.removeprefix(fixed[0] + fixed[1]).rstrip("/"))
    expression = _as_expression(pieces)
    wildcards = "".join("*" if piece.startswith("{") else piece for piece in pieces)
    for relative in glob.iglob(wildcards, root_dir=root, recursive=True):
        path, match = root / relative, expression.fullmatch(Path(relative).as_posix())
        if not match:
            continue
        rest = match.string
        for name in sorted(match.groupdict().keys() - {"algorithm"}, key=match.start, reverse=True):
            rest = rest[: match.start(name)] + rest[match.end(name) :]
        is_policy = function or files.endswith((".pt", ".pth")) or is_checkpoint(path, settings)
        for each in _policies_in(path, settings) if path.is_dir() else [path] if is_policy else []:
            ending = str(each).removeprefix(str(path)) + function
            yield Found(f"{path}{ending}", root, match.groupdict(), f"{root}/{rest}{ending}")


def _as_expression(pieces: list[str]) -> re.Pattern[str]:
    """Every second piece is a wildcard or a placeholder."""
    parts, used = [], set()
    for place, piece in enumerate(pieces):
        name = piece[1:-1]
        if place % 2 == 0:
            parts.append(re.escape(piece))
        elif not piece.startswith("{"):
            parts.append(WILDCARDS.get(piece, "[^/]"))  # the search itself has checked a [set]
        elif name in PLACEHOLDERS:
            parts.append(f"(?P={name})" if name in used else f"(?P<{name}>{PLACEHOLDERS[name]})")
            used.add(name)
        else:
            known = ", ".join(f"{{{each}}}" for each in PLACEHOLDERS)
            raise InputError(f"A pattern of --policy can name {known}, but not {piece}.{suggest(name, PLACEHOLDERS)}")
    return re.compile("".join(parts))
