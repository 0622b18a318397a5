"""Finds the checkpoints in a folder, as they arrive."""

import logging
import re
import time
from pathlib import Path
from typing import Any

from rollcast.core.errors import InputError
from rollcast.core.settings import Settings
from rollcast.policies.finding import find_policy
from rollcast.policies.loaders import SUFFIXES
from rollcast.policies.source import PolicySource
from rollcast.policies.torch_files import torch_file_kind

log = logging.getLogger("rollcast")
SETTLED_SECONDS = 1  # a checkpoint that changed more recently may be half written
ABANDONED_SECONDS = 30  # one that is still unreadable after this long is broken


class CheckpointFolder:
    """A folder that training may still be adding to."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self.path, self._settings = path, settings
        self._seen: set[Path] = set()
        self.expecting = False  # whether one is being written

    def arrivals(self) -> dict[str, PolicySource]:
        files = [path for path in self.path.iterdir() if is_checkpoint(path, self._settings)]
        found, self.expecting = {}, False
        for path in sorted(set(files) - self._seen, key=natural_order):
            age = abs(time.time() - path.stat().st_mtime) if path.exists() else 0
            try:
                if age > SETTLED_SECONDS:
                    found[path.name] = find_policy(path, self._settings)
                    self._seen.add(path)
            except InputError as error:
                if age > ABANDONED_SECONDS:
                    log.warning(f"Skipped: {error}")
                    self._seen.add(path)
            self.expecting |= path not in self._seen
        return found


def is_checkpoint(path: Path, settings: Settings) -> bool:
    # Other .pt files, such as an optimiser's state, often lie beside the checkpoints.
    is_script = settings.policy.trust_code and path.suffix == ".pt" and torch_file_kind(path) == "script"
    return (path.suffix in SUFFIXES or is_script) and not path.name.startswith(".")


def natural_order(path: Path) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.as_posix())]
