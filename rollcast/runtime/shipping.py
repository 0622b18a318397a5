"""The user's files for nodes that do not share the caller's disk: which are sent, and a node's copy of them."""

import contextlib
import fnmatch
import io
import logging
import os
import re
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO

import filelock

from rollcast.errors import MIRROR_PREFIX, first_few
from rollcast.usercode import own_module_files

log = logging.getLogger("rollcast")
# For files that nobody named, but that an environment may read, such as a robot's description.
LARGEST_FILE, MOST_BYTES, MOST_FILES = 10 * 2**20, 100 * 2**20, 10_000
NOT_SOURCES = ("pyvenv.cfg", "conda-meta", "episodes.sqlite")  # mark a folder that is left behind
HOMES = re.compile(r"/root|/(home|Users)(/[^/]+)?")
KEY_NAMES = (
    *(
        "*.pem",
        "*.key",
        "*.ppk",
        "*.p12",
        "*.pfx",
        "*.jks",
        "*.keytab",
        "id_rsa*",
        "id_dsa*",
        "id_ecdsa*",
        "id_ed25519*",
    ),
    *(
        "credentials",
        "credentials.*",
        "*accesskeys*.csv",
        "secrets.[jyt]*",
        "*.env",
        "kubeconfig*",
        "*_token",
        "token",
        "token.txt",
        "token.json",
    ),
    "ray_bootstrap_config.yaml",
)
PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY|(?i:aws_secret_access_key) *= *[\w/+]{40}")
KEY_BYTES = 2**14
MOST_LISTED, CACHE = 8, "__pycache__"
HOME_NOT_SENT = (
    "{folder} is a home folder, or holds one, so the other nodes get only the files in it that are named or imported. "
    "If the environment reads others, work in a folder of the project's own."
)
USERS, UNPACKING, SENT = ".users", ".unpacking", ".sent"  # two locks, and the list of the files
_held: list[IO[bytes]] = []  # a shared lock, which ends with the process


def _files_under(folder: Path, passed_over: list[Path]) -> Iterator[Path]:
    """Links are followed, but not in a circle, or out of the project. What does not go is `passed_over`."""
    bounds = _bounds_of_links(folder)
    above = {str(folder): {folder.resolve()}}
    for parent, folders, names in os.walk(folder, followlinks=True):
        inside = above.pop(parent)
        is_wanted = {name: _is_sendable(name) for name in (*folders, *names)}
        for name in is_wanted:
            if os.path.islink(os.path.join(parent, name)):
                is_wanted[name] &= any(map(Path(os.path.realpath(Path(parent, name))).is_relative_to, bounds))
        for name in folders:
            path = Path(parent, name)
            is_source = not any(os.path.exists(path / marker) for marker in NOT_SOURCES)
            is_new = not any(each.is_relative_to(path.resolve()) for each in inside)
            is_wanted[name] &= is_source and is_new
            above[os.path.join(parent, name)] = inside | {path.resolve()}
        passed_over += [Path(parent, name) for name in sorted(is_wanted) if not is_wanted[name] and name != CACHE]
        folders[:] = [name for name in sorted(folders) if is_wanted[name]]
        paths = (Path(parent, name) for name in sorted(names) if is_wanted[name])
        yield from (path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))


def _bounds_of_links(folder: Path) -> list[Path]:
    """The files of a model in Hugging Face's cache are all links to its `blobs`."""
    real = folder.resolve()
    blobs = [each.with_name("blobs") for each in real.parents if each.name == "snapshots"]
    return [each for each in (real, Path.cwd(), *blobs) if not _is_home(each)]


def _is_sendable(name: str) -> bool:
    """A zip file holds only names that are valid Unicode."""
    return not name.startswith((".", CACHE)) and name.encode(errors="replace").decode() == name


def _is_home(folder: Path) -> bool:
    """Whether it is someone's home folder, or holds this user's."""
    folder = folder.resolve()
    return Path.home().resolve().is_relative_to(folder) or HOMES.fullmatch(folder.as_posix()) is not None


def _is_key(path: Path) -> bool:
    names = {path.name.lower(), path.resolve().name.lower()}  # a link may hide what it leads to
    if any(fnmatch.filter(names, pattern) for pattern in KEY_NAMES):
        return True
    with path.open("rb") as file:
        return PRIVATE_KEY.search(file.read(KEY_BYTES)) is not None


def choose_files(named: Iterable[Path]) -> list[Path]:
    """The user's imported code, the named files and folders, and the small files near the work. Says what it chose."""
    named = list(named)
    chosen = {*own_module_files(), *(path for path in named if not path.is_dir())}
    named_folders = [path for path in named if path.is_dir()]
    nearby_folders = [*(path.parent for path in named if path.suffix == ".py"), Path.cwd()]
    keys: dict[Path, None] = {}
    too_large, room = list[Path](), MOST_BYTES

    def other_files(folders: list[Path], passed_over: list[Path]) -> Iterator[Path]:
        for folder in dict.fromkeys(folders):
            if _is_home(folder):
                log.warning(HOME_NOT_SENT.format(folder=folder))
                continue
            for path in _files_under(folder, passed_over):
                if path not in chosen and _is_key(path):
                    keys[path] = None
                elif path not in chosen:
                    yield path

    chosen.update(list(other_files(named_folders, lacking := list[Path]())))
    for count, path in enumerate(other_files(nearby_folders, nearby_lacking := list[Path]())):
        if (size := path.stat().st_size) <= LARGEST_FILE:
            if (room := room - size) < 0 or count > MOST_FILES:
                log.warning(f"The working folder is too large to send whole: other nodes lack {path} and later files.")
                break
            chosen.add(path)
        else:
            too_large.append(path)
    links = [path for path in nearby_lacking if path.is_symlink() and _is_sendable(path.name) and path not in named]
    left_behind = {
        "from the folders that you named": lacking,
        "since they are links": links,
        f"since they are over {LARGEST_FILE >> 20} MB": too_large,
        "since they look like keys": list(keys),
    }
    for why, paths in left_behind.items():
        if paths:
            log.warning(f"Not sent to the other nodes, {why}: {_some(paths)}. Name each in an argument to send it.")
    files = sorted(chosen)
    megabytes = sum(path.stat().st_size for path in files) / 1e6
    log.info(
        f"Sent to the other nodes: {len(files):,} file(s), {megabytes:.1f} MB{f': {_some(files)}' if files else ''}."
    )
    return files


def _some(paths: Collection[Path]) -> str:
    names = [str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path) for path in paths]
    return first_few(names, MOST_LISTED)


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
