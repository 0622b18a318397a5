"""Finds the checkpoints in a folder, as they arrive."""

import itertools
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollcast.core.errors import InputError, UntrustedError
from rollcast.core.warnings import warn
from rollcast.options.settings import Settings
from rollcast.policies.finding import find_policy
from rollcast.policies.loaders import searched_suffixes
from rollcast.policies.sb3.statistics import StatisticsError
from rollcast.policies.source import PolicySource
from rollcast.policies.torch_files import torch_file_kind

SETTLED_SECONDS = 1  # a checkpoint that changed more recently may be half written
ABANDONED_SECONDS = 30  # one that is still unreadable after this long is broken


class CheckpointFolder:
    """A folder that training may still be adding to."""

    def __init__(self, path: Path, settings: Settings, checksums: Mapping[str, str]) -> None:
        """`checksums` are by label, of the policies that a resumed run has played."""
        self.path, self._settings, self._checksums = path, settings, dict(checksums)
        self._seen: dict[Path, tuple[int, int]] = {}  # with the time and the size that each had
        self._given: set[str] = set()
        self.expecting = False  # whether one is being written

    def arrivals(self) -> dict[str, PolicySource]:
        """By label. Under --follow, a file that is replaced comes again, as `best_model.zip (2)`."""
        files = [path for path in self.path.iterdir() if is_checkpoint(path, self._settings)]
        found, self.expecting = {}, False
        for path in sorted(files, key=natural_order):
            try:
                status = path.stat()
            except FileNotFoundError:
                continue
            version, age = (status.st_mtime_ns, status.st_size), abs(time.time() - status.st_mtime)
            if self._seen.get(path) == version or (path in self._seen and not self._settings.policy.follow):
                continue
            try:
                if age > SETTLED_SECONDS:
                    source = find_policy(path, self._settings)
                    found[self._label(path, source)], self._seen[path] = source, version
            except UntrustedError:
                raise
            except InputError as error:
                # Training saves the statistics just after the model.
                if isinstance(error, StatisticsError) and (age > ABANDONED_SECONDS or not self._settings.policy.follow):
                    raise
                if age > ABANDONED_SECONDS:
                    warn(f"Skipped: {error}")
                    self._seen[path] = version
            self.expecting |= self._seen.get(path) != version
        new = {label: source for label, source in found.items() if label not in self._given}
        self._given.update(new)
        return new

    def _label(self, path: Path, source: PolicySource) -> str:
        labels = (path.name if count == 1 else f"{path.name} ({count})" for count in itertools.count(1))
        if not self._settings.policy.follow:
            return path.name
        return next(each for each in labels if self._checksums.setdefault(each, source.checksum) == source.checksum)


def is_checkpoint(path: Path, settings: Settings) -> bool:
    is_script = settings.policy.trust_code and path.suffix == ".pt" and torch_file_kind(path) == "script"
    return (path.suffix in searched_suffixes() or is_script) and not path.name.startswith(".")


def natural_order(path: Path) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.as_posix())]
