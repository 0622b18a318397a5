"""Keeps a store up to date with the local folder in which a run is recorded."""

import contextlib
import logging
import os
import re
import shutil
import sqlite3
import threading
import time
from pathlib import Path
from typing import NamedTuple

from rollcast.errors import InputError, RunError
from rollcast.recording import run_folder as files
from rollcast.recording.claim import RENEWAL_SECONDS, Claim
from rollcast.recording.downloads import OBSERVATIONS, PASSING, copy_objects, without_other_runs
from rollcast.recording.ledger import reading
from rollcast.recording.ledger_parts import latest_change, next_part, part_name
from rollcast.recording.videos import episode_videos, remove
from rollcast.runtime.store import ConflictError, Store, Stored, StoreError, each_at_once, files_in, local_path

log = logging.getLogger("rollcast")
INTERVAL = 5
PATIENCE_SECONDS, HURRIED_SECONDS = 600, 15  # for a store that is away: at a run's end, and after an interruption
SENDING = ".sending"  # a lock, held for as long as a request of this folder's run may be under way
RUNS = ("", f"{files.EVALUATION}/")
# The ledger goes in parts, and the monitor file follows from it.
NOT_UPLOADED = re.compile(rf"({RUNS[1]})?({files.LEDGER}.*|{files.MONITOR}|{files.PARTS}/.*)")
GROWING = re.compile(rf"({RUNS[1]})?({files.TENSORBOARD}|{files.LOGS})/.*")
GROWING_BYTES_PER_SECOND = 2000
TAKEN_NAMES = (
    *(run + files.DESCRIPTION for run in RUNS),
    files.SUMMARY,
    files.PAGE,
    files.STATUS,
    f"{files.VIDEOS}/",
    f"{files.PARTS}/",
)


class _Version(NamedTuple):
    """What tells one content of a file from another. A rename keeps it."""

    inode: int
    size: int
    time: int


UNKNOWN = _Version(0, 0, 0)


def _version(path: Path) -> _Version:
    status = os.stat(path)
    return _Version(status.st_ino, status.st_size, status.st_mtime_ns)


class Upload:
    """`prepare` fills the local folder, `start` claims the store, and `finish` sends the rest.

    The work is done on threads of its own, from the files alone, so the recorder never waits for the store.
    """

    def __init__(self, url: str) -> None:
        self._store = Store(url)
        self.url, self.folder = self._store.url, local_path(url, "writing")
        self._sent: dict[str, _Version] = {}  # by key
        self._sent_at: dict[str, float] = {}
        self._next_parts = dict.fromkeys(RUNS, 0)
        self._changes_sent = dict.fromkeys(RUNS, 0)
        self._unconfirmed: dict[str, tuple[bytes, int]] = {}  # a part is tried again with the very same bytes
        self._ending, self._has_ended = threading.Event(), threading.Event()
        self._sending = threading.Thread(target=self._keep_sending, daemon=True)
        self._claiming = threading.Thread(target=self._keep_claim, daemon=True)
        self._last_progress, self._problem = 0.0, ""
        self.failure: RunError | None = None

    def prepare(self, resume: bool) -> None:
        """Raises InputError if the store cannot be used, or the place is taken. Nothing in the store changes."""
        with contextlib.ExitStack() as stack:
            with self._store.copying_to("writing") as folder:
                folder.mkdir(parents=True, exist_ok=True)
                stack.callback(files.lock(folder).release)  # a run on this machine holds it for as long as it lives
            self._wait_for_last_request()
            listing, self._claim = self._store.listing(), Claim(self._store)
            if files.DESCRIPTION in listing and not resume:
                raise InputError(
                    f"{self.url} already holds a run. Choose another --out, or continue that run with --resume."
                )
            note = files.read_json(folder / files.UPLOADED)
            # This machine's last run ended before it had sent all, and no other has written since.
            if resume and self._claim.is_held and note.get("writer") == self._claim.last_writer:
                self._changes_sent |= note["changes"]
                self._take_stock(list(self._own_objects(listing, resume)), is_ahead=True)
                return
            if self._claim.is_held:
                self._claim.wait_until_free()
                listing = self._store.listing()
            listing = self._own_objects(listing, resume)
            with self._store.copying_to("writing"):
                if note or not listing:
                    _clear(folder)
                copy_objects(self._store, listing, folder)
            self._take_stock(list(listing), is_ahead=False)

    def _wait_for_last_request(self) -> None:
        """A run that gave up on the store may still change it."""
        try:
            files.lock(self.folder, SENDING).release()
        except InputError:
            log.warning(f"Waiting for the last request of an earlier run to {self.url}, which is still under way.")
            files.lock(self.folder, SENDING, PATIENCE_SECONDS).release()

    def _own_objects(self, listing: dict[str, Stored], resume: bool) -> dict[str, Stored]:
        if resume and files.DESCRIPTION in listing:
            return without_other_runs(listing, RUNS)
        for key in listing:
            if key.startswith(TAKEN_NAMES):
                raise InputError(f"{self.url} holds a {key} that the run would overwrite. Choose another --out.")
        return {}

    def _take_stock(self, keys: list[str], is_ahead: bool) -> None:
        present = dict(files_in(self.folder))
        for key in keys:
            is_current = key in present and (not is_ahead or OBSERVATIONS.search(key))
            if not NOT_UPLOADED.fullmatch(key):
                self._sent[key] = _version(present[key]) if is_current else UNKNOWN
        for run in RUNS:
            self._next_parts[run] = sum(key.startswith(f"{run}{files.PARTS}/") for key in keys)
            if files.holds_run(folder := self.folder / run):
                # Such an episode is played again, and may then go differently.
                with reading(folder) as ledger:
                    for place in episode_videos(folder):
                        if not ledger.row(place.episode):
                            remove(folder / place.path)

    def start(self) -> None:
        """The local folder has its description by now."""
        with contextlib.ExitStack() as stack:
            stack.callback(files.lock(self.folder, SENDING).release)
            try:
                self._claim.renew()
            except ConflictError:
                raise self._claim.refusal() from None
            self._write_note()
            self._sending_lock = stack.pop_all()
        self._claiming.start()
        try:
            self._send(is_last=False)
        finally:
            self._sending.start()

    def _write_note(self) -> None:
        note = {"writer": self._claim.writer, "changes": self._changes_sent}
        files.write_json(self.folder / files.UPLOADED, note, durable=False)

    def _keep_claim(self) -> None:
        while not self._has_ended.wait(RENEWAL_SECONDS):
            with contextlib.suppress(StoreError, ConflictError):  # the next round of sending meets them too
                self._claim.renew()

    def _keep_sending(self) -> None:
        with self._sending_lock:
            while not self._has_ended.is_set():
                self._take_turn(is_last=self._ending.wait(INTERVAL))
            self._claiming.join()

    def _take_turn(self, is_last: bool) -> None:
        try:
            self._claim.renew()
            self._send(is_last)
            if is_last:
                self._has_ended.set()
                self._claiming.join()
                with contextlib.suppress(StoreError):  # it then expires
                    self._claim.renew(held=False)
            self._problem = ""
        except ConflictError as error:
            self.failure = RunError(f"{error} So this one has stopped. See what is there with `rollcast view`.")
            self._has_ended.set()
        except (StoreError, OSError, sqlite3.Error) as error:
            if not (self._problem or self._has_ended.is_set()):
                log.warning(f"{error} The run goes on, and sends all that it has when the store is back.")
            self._problem = str(error)
            self._has_ended.wait(1)

    def _send(self, is_last: bool) -> None:
        """Files go before the rows that need them, and are removed after the rows that replace them."""
        ledgers = {run: path for run in RUNS if (path := self.folder / run / files.LEDGER).exists()}
        latest = {run: latest_change(path) for run, path in ledgers.items()}
        own = without_other_runs(dict(files_in(self.folder)), RUNS)
        present = {key: path for key, path in own.items() if not NOT_UPLOADED.fullmatch(key)}
        # A summary in the store says that all else is there.
        summaries = {key: present.pop(key) for run in RUNS if (key := run + files.SUMMARY) in present}
        self._send_files(present, is_last)
        for run, path in ledgers.items():
            while self._changes_sent[run] < latest[run]:
                self._send_part(run, path, latest[run])
        gone = [key for key in self._sent if key not in present and PASSING.search(key)]
        each_at_once(self._delete, gone)
        if is_last:
            self._send_files(summaries, is_last)

    def _send_files(self, paths: dict[str, Path], is_last: bool) -> None:
        by_version = {version: key for key, version in self._sent.items() if key not in paths and PASSING.search(key)}

        def send(key: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # it has just been renamed
                version, waited = _version(paths[key]), time.monotonic() - self._sent_at.get(key, -1e9)
                # Sending a growing file whole at every turn would take ever more.
                must_wait = not is_last and GROWING.fullmatch(key) and waited < version.size / GROWING_BYTES_PER_SECOND
                if version == self._sent.get(key) or must_wait:
                    return
                if version in by_version:  # a video whose rank has changed
                    self._store.copy(by_version[version], key)
                else:
                    self._store.upload(key, paths[key])
                self._sent[key] = version
                self._sent_at[key] = self._last_progress = time.monotonic()

        each_at_once(send, [key for key in paths if key not in self._sent or not OBSERVATIONS.search(key)])

    def _send_part(self, run: str, ledger: Path, latest: int) -> None:
        if run not in self._unconfirmed:
            self._unconfirmed[run] = next_part(ledger, self._changes_sent[run], latest)
        data, last = self._unconfirmed[run]
        key = run + part_name(self._next_parts[run])
        try:
            self._store.write(key, data, None)  # so that a writer whose claim has lapsed cannot replace another's
        except ConflictError:
            if (found := self._store.read(key)) is None or found[0] != data:
                raise
        del self._unconfirmed[run]
        self._next_parts[run] = self._next_parts[run] + 1
        self._changes_sent[run] = last
        self._last_progress = time.monotonic()
        self._write_note()

    def _delete(self, key: str) -> None:
        self._store.delete(key)
        del self._sent[key]

    def finish(self, is_hurried: bool) -> None:
        """Raises RunError unless all is stored."""
        patience = HURRIED_SECONDS if is_hurried else PATIENCE_SECONDS
        self._last_progress = time.monotonic()
        self._ending.set()
        try:
            while self._sending.is_alive() and time.monotonic() - self._last_progress < patience:
                self._sending.join(0.2)
            is_stored = self._has_ended.is_set() and not self.failure
        finally:
            self._has_ended.set()
            self._store.close()
        if self._claiming.ident and not is_stored:  # one that never had the claim has played nothing
            raise self.failure or RunError(
                f"Not all of the run has reached {self.url}. {self._problem or 'The store does not answer.'} "
                "The rest is kept on this machine, where --resume sends it."
            )


def _clear(folder: Path) -> None:
    """Other runs may lie below it."""
    for path in folder.iterdir():
        is_other = path.is_dir() and path.name != files.EVALUATION and any(path.rglob(files.UPLOADED))
        if path.is_dir() and not is_other:
            shutil.rmtree(path)
        elif path.is_file() and path.name != files.LOCK:
            path.unlink()
