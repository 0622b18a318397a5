"""Takes the user's files to nodes that do not share the caller's disk."""

import fnmatch
import hashlib
import io
import logging
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from rollcast.core.errors import MIRROR_PREFIX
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
    ),
    "ray_bootstrap_config.yaml",
)
PRIVATE_KEY, KEY_BYTES = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY|(?i:aws_secret_access_key) *= *[\w/+]{40}"), 2**14
MOST_LISTED = 8
HOME_NOT_SENT = (
    "{folder} is a home folder, or holds one, so the other nodes get only the files in it that are named or imported. "
    "If the environment reads others, work in a folder of the project's own."
)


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


def _is_home(folder: Path) -> bool:
    """Whether it is someone's home folder, or holds this user's."""
    folder = folder.resolve()
    return Path.home().resolve().is_relative_to(folder) or HOMES.fullmatch(folder.as_posix()) is not None


def _is_key(path: Path) -> bool:
    if any(fnmatch.fnmatch(path.name.lower(), pattern) for pattern in KEY_NAMES):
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

    def other_files(folders: list[Path]) -> Iterator[Path]:
        for folder in dict.fromkeys(folders):
            if _is_home(folder):
                log.warning(HOME_NOT_SENT.format(folder=folder))
                continue
            for path in _files_under(folder):
                if path not in chosen and _is_key(path):
                    keys[path] = None
                elif path not in chosen:
                    yield path

    chosen.update(list(other_files(named_folders)))
    for count, path in enumerate(other_files(nearby_folders)):
        if (size := path.stat().st_size) <= LARGEST_FILE:
            if (room := room - size) < 0 or count > MOST_FILES:
                log.warning(f"The working folder is too large to send whole: other nodes lack {path} and later files.")
                break
            chosen.add(path)
        else:
            too_large.append(path)
    if too_large:
        log.warning(
            f"Not sent to the other nodes, since they are over {LARGEST_FILE >> 20} MB: {_some(too_large)}. "
            "A file or folder that you name in --env-arg or --policy-arg is sent."
        )
    if keys:
        log.warning(
            f"Not sent to the other nodes, since they look like keys: {_some(keys)}. A file that you name is sent."
        )
    files = sorted(chosen)
    megabytes = sum(path.stat().st_size for path in files) / 1e6
    log.info(
        f"Sent to the other nodes: {len(files):,} file(s), {megabytes:.1f} MB{f': {_some(files)}' if files else ''}."
    )
    return files


def _some(paths: Collection[Path]) -> str:
    names = [
        os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path) for path in list(paths)[:MOST_LISTED]
    ]
    return ", ".join(names) + (f" and {len(paths) - MOST_LISTED:,} more" if len(paths) > MOST_LISTED else "")


def pack(files: list[Path]) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", strict_timestamps=False) as archive:
        for path in files:
            archive.write(path, path.relative_to(path.anchor))
    return data.getvalue()


def unpack(data: bytes) -> Path:
    """The folder that mirrors the caller's file system. A node's actors share it."""
    digest = hashlib.sha256(bytes(Path.home()) + data).hexdigest()  # each user has a mirror of their own
    mirror = Path(tempfile.gettempdir(), MIRROR_PREFIX + digest[:24])
    if not mirror.exists():
        partial = tempfile.mkdtemp(prefix=MIRROR_PREFIX)
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for member in archive.infolist():
                os.chmod(archive.extract(member, partial), member.external_attr >> 16 & 0o700)
        try:
            os.rename(partial, mirror)
        except OSError:  # a neighbour was first
            shutil.rmtree(partial)
    return mirror
