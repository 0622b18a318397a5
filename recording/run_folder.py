"""The run folder: its files, its description, and the lock that admits one writer."""

import contextlib
import itertools
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from rollcast.core.errors import InputError
from rollcast.recording.formats import FORMAT

DESCRIPTION, LEDGER, MONITOR, SUMMARY, VIDEOS = "run.json", "episodes.sqlite", "monitor.csv", "summary.json", "videos"
PLOTS, PAGE, STATUS, TENSORBOARD = "plots", "index.html", "status.json", "tensorboard"
COMPARISON = "comparison.json"  # in place of a description, in a comparison's folder


def partial_for(path: Path) -> Path:
    """Where it is written until it is whole. A new recorder clears such names away."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the path's place only once it is whole."""
    partial = partial_for(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is absent or cut off."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(value := json.loads(path.read_text("utf-8")), dict):
            return value
    return {}


def safe_name(text: str) -> str:
    """The text as one harmless part of a path."""
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[:60] or "unnamed"


def holds_run(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file()


def check_unused(folder: Path) -> None:
    if holds_run(folder):
        raise InputError(f"{folder} already holds a run. Choose another --out, or continue that run with --resume.")
    if any(path.exists() and not path.is_dir() for path in (folder, *folder.parents)):
        raise InputError(f"{folder} cannot be a run folder, because a file is in the way. Choose another --out.")
    for name in (LEDGER, MONITOR, SUMMARY, VIDEOS, PAGE, STATUS):
        if (folder / name).exists():
            raise InputError(f"{folder} holds a {name} that the run would overwrite. Choose another --out.")


def new_folder(env: str) -> Path:
    stem = f"{safe_name(env.rpartition(':')[2])}-{time.strftime('%Y%m%d-%H%M%S')}"
    for count in itertools.count(1):
        folder = Path("runs", stem if count == 1 else f"{stem}-{count}")
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
    return folder


def lock(folder: Path, name: str = ".lock", wait: float = 0) -> filelock.BaseFileLock:
    """Held until released, or until the process ends, however it ends."""
    held = filelock.FileLock(folder / name, thread_local=False)
    try:
        held.acquire(wait)
    except filelock.Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait for it to end, or choose another --out.") from None
    return held


def read_description(folder: Path) -> dict[str, Any]:
    if not holds_run(folder):
        raise InputError(f"{folder} is not a run folder: it has no {DESCRIPTION}. Give the folder that --out named.")
    try:
        description: dict[str, Any] = json.loads((folder / DESCRIPTION).read_text("utf-8"))
        newer = description["format"] > FORMAT
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder / DESCRIPTION} cannot be read ({error}). Restore it from a copy.") from None
    if newer:
        raise InputError(f"{folder} has format {description['format']}, and this Rollcast reads {FORMAT}. Upgrade it.")
    return description
