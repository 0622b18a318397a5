"""Local copies of the run folders that lie in a store."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

from rollcast.errors import InputError
from rollcast.recording import run_folder as files
from rollcast.recording.ledger_parts import assemble
from rollcast.runtime.store import Store, Stored, files_in, is_url

T = TypeVar("T")
# What a run takes back again. Only these are ever removed, from a copy or from a store.
PASSING = re.compile(rf"(^|/)({files.VIDEOS}/[^/]+/.+|{files.TENSORBOARD}/.+|{files.PARTS}/.+|{files.SUMMARY})$")
OBSERVATIONS = re.compile(rf"(^|/){files.OBSERVATIONS}/[^/]+$")


def local_folder(folder: str | os.PathLike[str], with_observations: bool = False) -> Path:
    """For what the user gave as a run folder, or as a folder of runs. A URL's copy is brought up to date."""
    if not is_url(folder):
        path = Path(os.path.expanduser(folder))
        if os.path.isdir(path / files.PARTS) and files.holds_run(path) and os.access(path, os.W_OK):
            _assemble_with_evaluations(path)  # it was downloaded by another tool
        return path
    store = Store(str(folder))
    listing = store.listing()
    if not (runs := runs_in(listing)):
        raise InputError(f"{store.url} holds no run. Give the URL that --out named, or one above it.")
    with store.copying_to("reading") as copy:
        for run in (path.parent for path in copy.rglob(files.DESCRIPTION)):
            if (run / files.DESCRIPTION).relative_to(copy).as_posix() not in listing:
                (run / files.DESCRIPTION).unlink()
                (run / files.LEDGER).unlink(missing_ok=True)
        own = {key: each for key, each in listing.items() if key.startswith(runs)}
        copy_objects(store, own, copy, with_observations)
    return copy


def without_other_runs(by_key: Mapping[str, T], own: Collection[str]) -> dict[str, T]:
    """A URL may lie below another run's, and its local folder then does too. `own` are the prefixes to keep."""
    others = tuple(run for run in runs_in(by_key) if run and run not in own)
    return {key: each for key, each in by_key.items() if not key.startswith(others)}


def runs_in(listing: Mapping[str, object]) -> tuple[str, ...]:
    """The prefix of each."""
    names = (key for key in listing if key.rpartition("/")[2] == files.DESCRIPTION)
    return tuple(key.removesuffix(files.DESCRIPTION) for key in names)


def copy_objects(store: Store, objects: Mapping[str, Stored], copy: Path, with_observations: bool = False) -> None:
    for key, path in without_other_runs(dict(files_in(copy)), runs_in(objects)).items():
        if key not in objects and PASSING.search(key):
            path.unlink()
    wanted = {key: each for key, each in objects.items() if with_observations or not OBSERVATIONS.search(key)}
    store.download(wanted, copy)
    for run in runs_in(objects):
        try:
            assemble(copy / run)
        except InputError:
            if not run:  # of several, one that is damaged shows when it is opened
                raise
            (copy / run / files.LEDGER).write_bytes(b"damaged")


def _assemble_with_evaluations(folder: Path) -> None:
    for run in filter(files.holds_run, (folder, folder / files.EVALUATION)):
        assemble(run)
