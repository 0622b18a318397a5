"""A ledger as a series of parts, each with the rows that changed since the one before. A store holds it so."""

import contextlib
import sqlite3
from pathlib import Path

from rollcast.errors import InputError
from rollcast.recording import run_folder as files
from rollcast.recording.formats import TABLES
from rollcast.recording.ledger_writer import LedgerWriter
from rollcast.recording.monitor import MonitorFile

MOST_CHANGES, MOST_TRACES = 200_000, 200  # in one part, which is held in memory


def part_name(number: int) -> str:
    return f"{files.PARTS}/{number:08}.sqlite"


def _attached(ledger: Path) -> contextlib.closing[sqlite3.Connection]:
    db = sqlite3.connect("file::memory:", uri=True, timeout=30, isolation_level=None)
    db.execute("PRAGMA page_size = 1024")  # most parts are small
    db.execute("ATTACH ? AS ledger", (f"{ledger.resolve().as_uri()}?mode=ro",))
    return contextlib.closing(db)


def latest_change(ledger: Path) -> int:
    with _attached(ledger) as db:
        has_changes = db.execute("SELECT 1 FROM ledger.sqlite_master WHERE name = 'changes'").fetchone()
        return int(db.execute("SELECT ifnull(max(id), 0) FROM changes").fetchone()[0]) if has_changes else 0


def next_part(ledger: Path, after: int, latest: int) -> tuple[bytes, int]:
    """The part that follows the change `after`, and the last change that it holds."""
    with _attached(ledger) as db:
        db.execute("BEGIN")
        last = min(latest, after + MOST_CHANGES)
        query = "SELECT id FROM changes WHERE id > ? AND id <= ? AND name = 'traces' LIMIT 1 OFFSET ?"
        (last,) = db.execute(query, (after, last, MOST_TRACES)).fetchone() or (last,)
        changed = f"FROM ledger.changes WHERE id > {after:d} AND id <= {last:d}"
        db.execute(f"CREATE TABLE removed AS SELECT name, key {changed} AND is_removed")
        for table in TABLES:
            keys = f"SELECT key {changed} AND name = '{table}'"
            db.execute(f"CREATE TABLE main.{table} AS SELECT * FROM ledger.{table} WHERE rowid IN ({keys})")
        db.execute("COMMIT")
        return db.serialize(), last


class _Assembler(LedgerWriter):
    """Adds parts to a ledger, and notes which it has had."""

    def parts_added(self) -> list[tuple[int, float]]:
        """Each one's number, and the start of its run."""
        self._db.execute("PRAGMA trusted_schema = OFF")
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._db.execute("CREATE TABLE IF NOT EXISTS parts (number INTEGER PRIMARY KEY, started REAL)")
        return self._db.execute("SELECT number, started FROM parts").fetchall()

    def add_part(self, path: Path, number: int, started: float) -> None:
        db = self._db
        db.execute("ATTACH ? AS part", (str(path),))
        with db:
            for table in TABLES:
                removed = "SELECT key FROM part.removed WHERE name = ?"
                db.execute(f"DELETE FROM main.{table} WHERE rowid IN ({removed})", (table,))
                ours, theirs = (
                    {row[1] for row in db.execute(f"PRAGMA {each}.table_info({table})")} for each in ("main", "part")
                )
                names = ", ".join(f'"{name}"' for name in ours & theirs)
                db.execute(f"INSERT OR REPLACE INTO main.{table} ({names}) SELECT {names} FROM part.{table}")
            db.execute("INSERT INTO parts VALUES (?, ?)", (number, started))
        db.execute("DETACH part")


def assemble(folder: Path) -> None:
    """Brings the ledger of a folder that came from a store up to date with its parts."""
    description, path = files.read_description(folder), folder / files.LEDGER
    started = description["started"]
    count = len(list((folder / files.PARTS).glob("[0-9]*.sqlite")))
    try:
        with contextlib.closing(_Assembler(path)) as ledger:
            added = ledger.parts_added()
        if any(each != started for _, each in added):  # another run has taken that place in the store
            path.unlink()
            added = []
        with contextlib.closing(_Assembler(path)) as ledger:
            ledger.parts_added()
            for number in range(len(added), count):
                if not (folder / part_name(number)).is_file():
                    raise sqlite3.DatabaseError(f"{part_name(number)} is missing")
                ledger.add_part(folder / part_name(number), number, started)
            if len(added) < count:
                (folder / files.MONITOR).unlink(missing_ok=True)
            if (folder / files.SUMMARY).exists() and not (folder / files.MONITOR).exists():
                MonitorFile(folder / files.MONITOR, ledger, description["env"], started).close()
    except sqlite3.DatabaseError as error:
        raise InputError(f"The ledger of {folder} cannot be put together ({error}). Restore it from a copy.") from None
