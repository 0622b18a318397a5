"""A node's copy of the caller's files. Its actors share it, and it is removed when the last of them has ended."""

import contextlib
import io
import os
import secrets
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO

import filelock

from rollcast.core.errors import MIRROR_PREFIX

USERS, UNPACKING, SENT = ".users", ".unpacking", ".sent"  # two locks, and the list of the files
_held: list[IO[bytes]] = []  # a shared lock, which ends with the process


def pack(files: list[Path]) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", strict_timestamps=False) as archive:
        archive.comment = secrets.token_hex(12).encode()  # names the mirror
        for path in files:
            archive.write(path, path.relative_to(path.anchor))
    return data.getvalue()


def unpack(data: bytes) -> Path:
    """The folder that mirrors the caller's file system."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        mirror = Path(tempfile.gettempdir(), MIRROR_PREFIX + archive.comment.decode())
        _join(mirror)
        with filelock.FileLock(mirror / UNPACKING):
            if not (mirror / SENT).exists():
                (partial := mirror / f"{SENT}.partial").write_bytes("\0".join(archive.namelist()).encode())
                for member in archive.infolist():
                    os.chmod(archive.extract(member, mirror), member.external_attr >> 16 & 0o700 | 0o200)
                partial.rename(mirror / SENT)
    return mirror


def _join(mirror: Path) -> None:
    """It tries again if the mirror was being removed."""
    import fcntl

    while True:
        with contextlib.suppress(FileNotFoundError):
            mirror.mkdir(mode=0o700, exist_ok=True)
            _held[:] = [(mirror / USERS).open("a+b")]
            fcntl.flock(_held[0], fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(_held[0].fileno()), (mirror / USERS).stat()):
                return


def leave() -> None:
    if _held:
        _held.pop().close()
        remove_unused()


def remove_unused() -> None:
    """Also the mirrors of this user's that a node's crash left. What an environment wrote there stays."""
    import fcntl

    for users in Path(tempfile.gettempdir()).glob(f"{MIRROR_PREFIX}*/{USERS}"):
        with contextlib.suppress(OSError), users.open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if users.parent.lstat().st_uid == os.getuid() and os.path.samestat(os.fstat(lock.fileno()), users.stat()):
                _remove(users.parent)


def _remove(mirror: Path) -> None:
    for listing in mirror.glob(f"{SENT}*"):
        for name in filter(None, listing.read_bytes().decode().split("\0")):
            (mirror / name).unlink(missing_ok=True)
        listing.unlink()
    for cache in list(mirror.rglob("__pycache__")):
        shutil.rmtree(cache, ignore_errors=True)
    for folder in [folder for folder, _, _ in os.walk(mirror, topdown=False)][:-1]:
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    for name in (UNPACKING, USERS):
        (mirror / name).unlink(missing_ok=True)
    mirror.rmdir()
