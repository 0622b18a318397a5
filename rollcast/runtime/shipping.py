"""Takes the user's files to nodes that do not share the caller's disk."""

import hashlib
import io
import logging
import os
import shutil
import site
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

log = logging.getLogger("rollcast")
# For files that nobody named, but that an environment may read, such as a robot's description.
LARGEST_FILE, MOST_BYTES, MOST_FILES = 10 * 2**20, 100 * 2**20, 10_000
NOT_SOURCES = ("pyvenv.cfg", "conda-meta", "episodes.sqlite")  # mark a folder that is left behind


def _own_modules() -> Iterator[Path]:
    """The files of imported modules that are no part of Python, an installed package or Rollcast."""
    installed = [Path(folder) for folder in (sys.prefix, sys.base_prefix, site.getusersitepackages())]
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] != "rollcast" and os.path.isfile(file):
            path = Path(file).absolute()
            if "site-packages" not in path.parts and not any(map(path.is_relative_to, installed)):
                yield path


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith((".", "__pycache__"))
            and not any(os.path.exists(os.path.join(parent, name, marker)) for marker in NOT_SOURCES)
        ]
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))


def pack(named: Iterable[Path]) -> bytes:
    """A zip of the user's imported code, the named files and folders, and the small files near the work."""
    named = list(named)
    chosen = set(_own_modules())
    for path in named:
        chosen.update(_files_under(path) if path.is_dir() else [path])
    code_folders = [path.parent for path in named if path.suffix == ".py"]
    nearby = (path for folder in (*code_folders, Path.cwd()) for path in _files_under(folder))
    room = MOST_BYTES
    for count, path in enumerate(nearby):
        if path not in chosen and (size := path.stat().st_size) <= LARGEST_FILE:
            if (room := room - size) < 0 or count > MOST_FILES:
                log.warning(f"The working folder is too large to send whole: other nodes lack {path} and later files.")
                break
            chosen.add(path)
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", strict_timestamps=False) as archive:
        for path in sorted(chosen):
            archive.write(path, path.relative_to(path.anchor))
    return data.getvalue()


def unpack(data: bytes) -> Path:
    """The folder that mirrors the caller's file system. A node's actors share it."""
    mirror = Path(tempfile.gettempdir(), f"rollcast-files-{os.getuid()}-{hashlib.sha256(data).hexdigest()[:16]}")
    if not mirror.exists():
        partial = tempfile.mkdtemp(prefix="rollcast-files-")
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for member in archive.infolist():
                os.chmod(archive.extract(member, partial), member.external_attr >> 16 & 0o700)
        try:
            os.rename(partial, mirror)
        except OSError:  # a neighbour was first
            shutil.rmtree(partial)
    return mirror
