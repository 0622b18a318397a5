"""The run folder: its files, its description, and the lock that admits one writer."""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

import filelock

from rollcast.errors import InputError, bad_paths_as_input_errors
from rollcast.recording.formats import FORMAT, Description, Status
from rollcast.runtime.store import is_url

DESCRIPTION, LEDGER, MONITOR, SUMMARY, VIDEOS = "run.json", "episodes.sqlite", "monitor.csv", "summary.json", "videos"
PLOTS, PAGE, STATUS, TENSORBOARD = "plots", "index.html", "status.json", "tensorboard"
LOGS, OBSERVATIONS, LOCK, SINKS = "logs", "observations", ".lock", "sinks.json"
TABLES, EVALUATION, STAGES = "tables", "evaluation", "stages.json"  # the last lies in the second
VERIFICATION, BRANCHES, BRANCH = "verification.json", "branches", "branch.json"  # the last lies two folders down
FAILURE_RATES = f"{PLOTS}/failures.json"
EXPORT_SCRATCH = ".export-"  # begins the name of a folder where an export is written until it is whole
LONGEST_PATH = 470  # in bytes. SQLite opens no file whose path has over 512, and needs room for its own names
RUNS, TRACKERS = "runs", "trackers"  # where new run folders are made; what each tracker has been sent
PARTS, UPLOADED = "ledger", ".uploaded"  # a ledger as a store holds it; how far a local folder has been sent there
COMPARISON, BEST = "comparison.json", "best.json"  # in place of a description, in the folders of `compare` and `best`


def out_path(out: str | os.PathLike[str]) -> Path:
    """What the user gave as --out, for anything but a run."""
    if is_url(out):
        raise InputError(f"This --out takes a path on this machine, and {out} is a URL. Copy it there afterwards.")
    return Path(os.path.expanduser(out))


def is_uploaded(folder: Path) -> bool:
    """Whether this is the local folder of a run in a store, or of its evaluations."""
    return (folder / UPLOADED).exists() or (folder.name == EVALUATION and (folder.parent / UPLOADED).exists())


def partial_for(path: Path) -> Path:
    """The temporary path to which a file is written until it is whole. A new recorder removes such files."""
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


def write_json(path: Path, value: object, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(json_bytes(value))


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def read_status(folder: Path) -> Status:
    return cast(Status, read_json(folder / STATUS))


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is absent or cut off."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(value := json.loads(path.read_text("utf-8")), dict):
            return value
    return {}


def safe_name(text: str) -> str:
    """The text as one harmless part of a path."""
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[:60] or "unnamed"


def numbered(name: str, form: str = "{}-{}") -> Iterator[str]:
    """The name itself, and then with 2, 3 and so on: for finding one that is free."""
    yield name
    yield from (form.format(name, count) for count in itertools.count(2))


@bad_paths_as_input_errors()
def holds_run(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file()


def check_unused(folder: Path) -> None:
    if holds_run(folder):
        raise InputError(f"{folder} already holds a run. Choose another --out, or continue that run with --resume.")
    if any((folder / OBSERVATIONS).glob("episode*.npz")):
        raise InputError(f"{folder} holds the {OBSERVATIONS} of another run. Choose another --out.")
    if len(os.fsencode(folder.resolve())) > LONGEST_PATH:
        raise InputError(f"The run folder's path has more than {LONGEST_PATH} bytes. Choose a shorter --out.")
    if any(path.exists() and not path.is_dir() for path in (folder, *folder.parents)):
        raise InputError(f"{folder} cannot be a run folder, because a file is in the way. Choose another --out.")
    for name in (LEDGER, MONITOR, SUMMARY, VIDEOS, PAGE, STATUS):
        if (folder / name).exists():
            raise InputError(f"{folder} holds a {name} that the run would overwrite. Choose another --out.")


def check_writable(folder: Path) -> None:
    for path in (folder, *(folder / name for name in (LEDGER, MONITOR, VIDEOS, TENSORBOARD, LOCK))):
        if path.exists() and not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
            raise InputError(
                f"{path} is read-only, so the run cannot be resumed. Make the folder writable with `chmod -R u+w`, "
                "or resume a writable copy."
            )


@contextlib.contextmanager
def export_scratch(parent: Path) -> Iterator[Path]:
    """An empty folder, which is locked while it is in use. After a failure, the parents that were made go too."""
    new_parents = [path for path in (parent, *parent.parents) if not path.exists()]
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=EXPORT_SCRATCH, dir=parent)))
            stack.callback(lock(scratch).release)
            yield scratch
    except BaseException:
        with contextlib.suppress(OSError):
            for path in new_parents:
                path.rmdir()
        raise
    clear_killed_exports(parent.glob(f"{EXPORT_SCRATCH}*"))


def clear_killed_exports(scratch_folders: Iterable[Path]) -> None:
    for scratch in list(scratch_folders):
        with contextlib.suppress(InputError, OSError):  # its export is still running, or has just ended
            lock(scratch).release()
            shutil.rmtree(scratch)


def new_folder(env: str) -> Path:
    name = env.removesuffix(":parallel_env").removesuffix(":env").rpartition(":")[2]  # PettingZoo's usual factories
    is_file = name.endswith(".py") or os.path.isabs(name)
    stem = f"{safe_name(name.rpartition('/')[2] if is_file else name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    for each in numbered(stem):
        folder = Path(RUNS, each)
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
    return folder


def lock(folder: Path, name: str = LOCK, wait: float = 0) -> filelock.BaseFileLock:
    """Held until released, or until the process ends, however it ends."""
    held = filelock.FileLock(folder / name, thread_local=False)
    try:
        held.acquire(wait)
    except filelock.Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait for it to end, or choose another --out.") from None
    return held


def check_no_writer(folder: Path) -> None:
    if (folder / LOCK).exists():  # or taking the lock would make the file
        lock(folder).release()


def read_description(folder: Path) -> Description:
    if not holds_run(folder):
        raise InputError(f"{folder} is not a run folder: it has no {DESCRIPTION}. Give the folder that --out named.")
    try:
        description: Description = json.loads((folder / DESCRIPTION).read_text("utf-8"))
        newer = description["format"] > FORMAT
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder / DESCRIPTION} cannot be read ({error}). Restore it from a copy.") from None
    if newer:
        raise InputError(
            f"{folder} has format {description['format']}, and this Rollcast reads {FORMAT}. Upgrade Rollcast."
        )
    return description
