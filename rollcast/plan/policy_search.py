"""Finds policies in folders and by patterns, also as they arrive."""

import glob
import itertools
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rollcast import usercode
from rollcast.data.warnings import warn
from rollcast.errors import InputError, UntrustedError, suggest
from rollcast.options.settings import Settings
from rollcast.policies.fetching import fetch_folder
from rollcast.policies.finding import agent_in, find_policy
from rollcast.policies.formats.loaders import format_of_folder, searched_suffixes, torch_file_kind
from rollcast.policies.formats.sb3_files import StatisticsError
from rollcast.policies.source import PolicySource, is_server_address
from rollcast.recording.run_folder import holds_run, numbered
from rollcast.runtime.store import StoreError, is_url, with_urls

SETTLED_SECONDS = 1  # a checkpoint that changed more recently may be half written
ABANDONED_SECONDS = 30  # one that is still unreadable after this long is broken
MOST_POLICIES = 10_000
NO_MODELS = (".py", ".pyc", ".log", ".md", ".mp4", ".gif", ".png", ".tmp")
TEXTS = (".json", ".yaml", ".yml", ".txt", ".csv")
PLACEHOLDERS = {"algorithm": "[^/]+?", "task": "[^/]+?", "seed": "[^/]+?", "steps": r"\d{1,15}(?:(?:\.\d+)?[kKM])?"}
WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*?", "?": "[^/]"}
SPECIAL = re.compile(r"(\*\*/?|\*|\?|\[[^/\]]+\]|\{\w+\})")


class CheckpointFolder:
    """A folder that training may still be adding to."""

    def __init__(self, path: Path, settings: Settings, checksums: Mapping[str, str]) -> None:
        """`checksums` are by label, of the policies that a resumed run has played."""
        self.path = path
        self._settings = settings
        self._checksums = dict(checksums)
        self._seen: dict[Path, tuple[int, int]] = {}  # with the time and the size that each had
        self._given: set[str] = set()
        self._has_fetched = False
        self.expecting = False  # whether one is being written

    def arrivals(self) -> dict[str, PolicySource]:
        """By label. Under --follow, a file that is replaced comes again, as `best_model.zip (2)`."""
        if self._settings.policy.follow and is_url(url := with_urls(self.path)):
            self._fetch(url)
        files = [path for path in self.path.iterdir() if is_checkpoint(path, self._settings)]
        found, self.expecting = {}, False
        for path in sorted(files, key=natural_order):
            try:
                status = path.stat()
            except FileNotFoundError:
                continue
            version = (status.st_mtime_ns, status.st_size)
            age = abs(time.time() - status.st_mtime)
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

    def _fetch(self, url: str) -> None:
        try:
            fetch_folder(url)
        except StoreError as error:
            if not self._has_fetched:
                raise
            warn(f"For a time, no new checkpoint could be fetched. {error}")
        self._has_fetched = True
        self.path.mkdir(parents=True, exist_ok=True)

    def _label(self, path: Path, source: PolicySource) -> str:
        if not self._settings.policy.follow:
            return path.name
        labels = numbered(path.name, "{} ({})")
        return next(each for each in labels if self._checksums.setdefault(each, source.checksum) == source.checksum)


def is_checkpoint(path: Path, settings: Settings) -> bool:
    if path.is_dir():
        return format_of_folder(path) is not None and not path.name.startswith(".")
    if settings.policy.loader:
        return _may_be_for_loader(path)
    is_script = settings.policy.trust_code and path.suffix == ".pt" and torch_file_kind(path) == "script"
    return (path.suffix in searched_suffixes() or is_script) and not path.name.startswith(".")


def _may_be_for_loader(path: Path) -> bool:
    """Any file but a training's logs and settings. Text counts where the folder holds nothing else."""

    def is_plausible(each: Path, others: tuple[str, ...]) -> bool:
        return each.is_file() and each.suffix not in others and not each.name.startswith((".", "events.out."))

    has_binary = path.suffix in TEXTS and any(is_plausible(each, NO_MODELS + TEXTS) for each in path.parent.iterdir())
    return is_plausible(path, NO_MODELS) and not has_binary


def natural_order(path: Path) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.as_posix())]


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
        matches = (Found(str(path), root, {}, str(path)) for path in _policies_below(root, settings))
    found = {each.name: each for each in itertools.islice(matches, MOST_POLICIES + 1)}
    if len(found) > MOST_POLICIES:
        raise InputError(f"{policy} holds more than {MOST_POLICIES:,} policies. Choose some with a narrower pattern.")
    if not found:
        kinds = "" if settings.policy.loader else f"{', '.join(searched_suffixes())} "
        raise InputError(f"No {kinds}file was found for {policy}. Check the path with `ls`, or add --loader.")
    return sorted(found.values(), key=lambda each: natural_order(Path(each.name)))


def has_nested_policies(top: Path, settings: Settings) -> bool:
    """Whether some are no checkpoints of the folder itself."""
    return any(path.parent != top or not is_checkpoint(path, settings) for path in _policies_below(top, settings))


def _policies_below(top: Path, settings: Settings) -> list[Path]:
    """Text counts only where there is nothing else. For a loader, the top folder's own files say which kinds count."""
    found = list(itertools.islice(_policies_in(top, settings), MOST_POLICIES + 1))
    if len(found) > MOST_POLICIES or not settings.policy.loader:
        return found
    found = [path for path in found if path.suffix not in TEXTS] or found
    suffixes = {path.suffix for path in found if path.parent == top}
    return [path for path in found if path.suffix in suffixes or not suffixes]


def _policies_in(top: Path, settings: Settings) -> Iterator[Path]:
    seen = set()
    for parent, folders, names in os.walk(top, followlinks=True):
        folder = Path(parent)
        is_new = folder.resolve() not in seen
        is_policy = agent_in(folder) is not None
        seen.add(folder.resolve())
        is_new = is_new and not (settings.policy.loader and folder != top and holds_run(folder))  # as of --out
        folders[:] = sorted(name for name in folders if is_new and not (is_policy or name.startswith(".")))
        if is_new:
            files = (folder / name for name in names)
            yield from [folder] if is_policy else (path for path in files if is_checkpoint(path, settings))


def _matches(pattern: str, settings: Settings) -> Iterator[Found]:
    """The working folder's own name may hold special characters, so only what the user typed is a pattern."""
    files = _file_of(pattern)
    function = pattern.removeprefix(files)
    fixed = SPECIAL.split(files)[0].rpartition("/")
    root = Path(os.path.abspath(fixed[0] + fixed[1]))
    pieces = SPECIAL.split(files.removeprefix(fixed[0] + fixed[1]).rstrip("/"))
    expression = _as_expression(pieces)
    wildcards = "".join("*" if piece.startswith("{") else piece for piece in pieces)
    for relative in glob.iglob(wildcards, root_dir=root, recursive=True):
        path = root / relative
        match = expression.fullmatch(Path(relative).as_posix())
        if not match:
            continue
        rest = match.string
        for name in sorted(match.groupdict().keys() - {"algorithm"}, key=match.start, reverse=True):
            rest = rest[: match.start(name)] + rest[match.end(name) :]
        is_policy = (
            function or settings.policy.loader or files.endswith((".pt", ".pth")) or is_checkpoint(path, settings)
        )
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
