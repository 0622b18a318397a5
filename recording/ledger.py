"""The SQLite ledger: one row per episode, and the actions that replay it. docs/run-folder.md has more."""

import contextlib
import functools
import io
import itertools
import json
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from rollcast.data.agents import returns_in
from rollcast.data.entries import Row
from rollcast.data.groups import Group
from rollcast.data.records import UNKNOWN, UNLIMITED, Array, Earlier, ErrorRow, ReplayJob, Span, StatesJob, Traces
from rollcast.errors import InputError
from rollcast.options.stored import as_json
from rollcast.recording.formats import (
    BITS,
    OBSERVATION_FILE,
    REQUEST_COLUMNS,
    SCHEMA,
    field_values,
    group_from_json,
    observation_file_of,
)
from rollcast.recording.run_folder import LEDGER, MONITOR, SUMMARY, read_json

PAGE = 10_000  # rows read at a time, so that no reader holds a lock, or the whole table, for long
COLUMN_PAGE = 2**15  # the same, where they are read as columns
MONITOR_HEADER_LINES = 2
OUTCOME = np.dtype(
    [
        ("episode", "i8"),
        ("group", "i4"),
        ("index", "i8"),
        ("return", "f8"),
        ("length", "i8"),
        ("success", "i1"),
        ("milestones", "i4"),
        ("score", "f8"),
    ]
)

# With errors too, which have the length 0, the return NaN and unknown versions.
PLAYED = np.dtype(
    [*OUTCOME.descr[:-1], ("success_flags", "i1"), ("seed", "i8"), ("first_version", "i8"), ("last_version", "i8")]
)


IS_IN_ORDER = "SELECT max(json_extract(description, '$.in_order')) FROM groups WHERE number = ?"


class Totals(NamedTuple):
    """Sums over the whole ledger."""

    episodes: int  # without the errors
    errors: int
    steps: int

    def plus(self, table: Array) -> "Totals":
        return Totals(self.episodes + len(table), self.errors, self.steps + int(table["length"].sum()))


def _array(blob: bytes | None) -> Any:
    return None if blob is None else np.load(io.BytesIO(blob), allow_pickle=False)


def values_of(group: Group, index: int) -> dict[str, Any]:
    """The part "values" of an episode's row, or nothing if it has none."""
    return {"values": as_json(values)} if (values := group.values_at(index)) else {}


def returns_of(group: Group, recorded: dict[str, Any]) -> dict[str, Any]:
    """The part "returns" of an episode's row, or nothing if it has one agent."""
    return {"returns": returns_in(recorded, group.traits.agents)} if group.traits.agents else {}


class Ledger:
    """Reads a ledger, which its recorder may be writing at the same time."""

    def __init__(self, path: Path, untouched: bool = False) -> None:
        """`untouched` leaves even SQLite's index of a killed run's log as it is. No writer may open meanwhile."""
        self._untouched = untouched
        self._db = self._connect(path)
        self._groups: dict[int, Group] = {}  # those whose rows have been read
        self._groups_by_name: dict[str, Group] = {}
        self._earlier: dict[int, list[ReplayJob | ErrorRow]] = defaultdict(list)  # by group, as far as they were read
        self._unpacked = functools.lru_cache(8)(self._unpack)  # neighbouring episodes share a few rows of `traces`

    def _connect(self, path: Path) -> sqlite3.Connection:
        if path.exists():
            mode = "ro&readonly_shm=1" if self._untouched and Path(f"{path}-shm").exists() else "ro"
            db = sqlite3.connect(
                f"{path.resolve().as_uri()}?mode={mode}", uri=True, timeout=30, check_same_thread=False
            )
            db.execute("PRAGMA trusted_schema = OFF")
            if db.execute("SELECT 1 FROM sqlite_master").fetchone():
                return db
            db.close()
        db = sqlite3.connect(":memory:", check_same_thread=False)  # a run that has only just begun
        db.executescript(SCHEMA)
        return db

    def close(self) -> None:
        self._db.close()

    def _records(self, query: str, *values: object) -> list[dict[str, Any]]:
        """The rows of a query, each by its columns' names."""
        cursor = self._db.execute(query, values)
        return [dict(zip((column[0] for column in cursor.description), row, strict=True)) for row in cursor]

    def groups(self) -> dict[int, Group]:
        stored = self._db.execute("SELECT number, description FROM groups")
        return {number: group_from_json(json.loads(text)) for number, text in stored}

    def envs_of_cases(self) -> list[str]:
        """Each once. The run's description names only the first."""
        query = """SELECT json_extract(description, '$.env') AS env FROM groups
            WHERE json_extract(description, '$.case') != '' GROUP BY env ORDER BY min(number)"""
        return [env for (env,) in self._db.execute(query)]

    def spans(self) -> list[Span]:
        return [Span(**field_values(Span, row)) for row in self._records("SELECT * FROM spans ORDER BY episode")]

    def pages(self, columns: str, where: str = "1", start: int = 0) -> Iterator[list[Any]]:
        """Pages of (episode, *columns), in episode order."""
        where = f"episode > ? AND episode < {self.next_number()} AND {where}"  # or it could chase the writer for ever
        query = f"SELECT episode, {columns} FROM episodes WHERE {where} ORDER BY episode LIMIT {PAGE}"
        page: list[Any] = [(start - 1,)]
        while page := self._db.execute(query, (page[-1][0],)).fetchall():
            yield page

    def rows(self, where: str = "1") -> Iterator[Row]:
        """Rows as users see them."""
        for page in self.pages("*", where):
            yield from self._shown(values[1:] for values in page)

    def _shown(self, found: Iterable[Sequence[Any]]) -> Iterator[Row]:
        names = [column[1] for column in self._db.execute("PRAGMA table_info(episodes)")]
        for values in found:
            row = dict(zip(names, values, strict=True))
            for name in ("terminated", "truncated", "success"):
                row[name] = None if row[name] is None else bool(row[name])
            if row["group"] not in self._groups:
                (stored,) = self._records("SELECT description FROM groups WHERE number = ?", row["group"])
                group = group_from_json(json.loads(stored["description"]))
                self._groups[row["group"]] = self._groups_by_name[group.name] = group
            group = self._groups[row["group"]]
            row |= {"group": group.name} | values_of(group, row["index"])
            row["info"] = json.loads(row["info"]) if row["info"] else {}
            row |= returns_of(group, row["info"])
            del row["trace"]
            for name in (*BITS, OBSERVATION_FILE):
                row.pop(name, None)
            for name in REQUEST_COLUMNS:
                if row.get(name, 0) is None:
                    del row[name]
            yield cast(Row, row)

    def group_of(self, row: Row) -> Group:
        """The group of a row that this reader gave."""
        return self._groups_by_name[row["group"]]

    def search(self, where: str, values: Sequence[object], order: str, limit: int, offset: int = 0) -> list[Row]:
        """`where` and `order` are Rollcast's own SQL. Whatever comes from a user goes in `values`."""
        query = f"SELECT episode FROM episodes WHERE {where} ORDER BY {order} LIMIT ? OFFSET ?"
        return list(self.chosen([number for (number,) in self._db.execute(query, (*values, limit, offset))]))

    def define(self, name: str, function: Callable[..., str | float | None]) -> None:
        """Lets the `where` of a search call a Python function."""
        self._db.create_function(name, -1, function)

    def count(self, where: str = "1", values: Sequence[object] = ()) -> int:
        return int(self._db.execute(f"SELECT count(*) FROM episodes WHERE {where}", values).fetchone()[0])

    def chosen(self, episodes: Sequence[int]) -> Iterator[Row]:
        """The rows of those that exist, in the order given."""
        query = "SELECT episodes.* FROM json_each(?) CROSS JOIN episodes ON episode = value ORDER BY key"
        for start in range(0, len(episodes), PAGE):
            yield from self._shown(self._db.execute(query, (json.dumps(episodes[start : start + PAGE]),)).fetchall())

    def row(self, episode: int) -> Row | None:
        return next(self.chosen([int(episode)]), None)

    def sample(self, most: int) -> Array:
        """OUTCOME of all episodes, or of about `most` at random, by their weights' version and then their number."""
        where, values, stop = "error IS NULL", [], self.next_number()
        if (count := self.count()) > most and (draws := most * stop // count) < count:
            where += " AND episode IN (SELECT value FROM json_each(?))"
            values = [json.dumps(np.random.default_rng(0).choice(stop, draws, replace=False).tolist())]
        query = f"SELECT episode, {self._outcome_columns()} FROM episodes WHERE {where} ORDER BY first_version, episode"
        return np.array(self._db.execute(query, values).fetchall(), OUTCOME)

    def observation_files(self, episodes: Sequence[int]) -> dict[int, str]:
        """The name of the file that holds each, if the run kept its observations."""
        column = OBSERVATION_FILE if self._has_column(OBSERVATION_FILE) else "NULL"
        query = f"SELECT episode, {column} FROM episodes WHERE episode IN (SELECT value FROM json_each(?))"
        found = self._db.execute(query, (json.dumps(list(map(int, episodes))),))
        return {episode: observation_file_of(episode, name) for episode, name in found}

    def groups_of(self, episodes: list[int]) -> list[int]:
        query = 'SELECT DISTINCT "group" FROM episodes WHERE episode IN (SELECT value FROM json_each(?))'
        return [group for (group,) in self._db.execute(query, (json.dumps(episodes),))]

    def group_and_length(self, episode: int) -> tuple[int, int]:
        group, length = self._db.execute(
            'SELECT "group", length FROM episodes WHERE episode = ?', (int(episode),)
        ).fetchone()
        return group, length

    def _outcome_columns(self) -> str:
        milestones = "ifnull(milestones, 0)" if self._has_column("milestones") else "0"
        return f'"group", "index", return, length, ifnull(success, {UNKNOWN}), {milestones}, score'

    def outcomes(self) -> Iterator[Array]:
        """Pages of OUTCOME, for every episode that is not an error."""
        for page in self.pages(self._outcome_columns(), "error IS NULL"):
            yield np.array(page, OUTCOME)

    def outcome_table(self) -> Array:
        """All the pages of `outcomes`, as one array."""
        return np.concatenate([np.empty(0, OUTCOME), *self.outcomes()])

    def played(self, start: int = 0, below_index: int = UNLIMITED) -> Array:
        """PLAYED for the episodes from `start` on."""
        numbers = {name: f'"{name}"' for name in ("episode", "group", "index")} | {"length": "ifnull(length, 0)"}
        numbers |= {name: f"ifnull({name}, {UNKNOWN})" for name in ("success", "seed", "first_version", "last_version")}
        numbers |= {name: f"ifnull({name}, 0)" for name in BITS if self._has_column(name)}
        stop, filled = self.next_number(), 0
        played = np.zeros(0, PLAYED)
        while (start := self._next_after(start - 1)) < stop:
            page = self._columns(
                numbers, f'episode BETWEEN {start:d} AND {start + COLUMN_PAGE - 1:d} AND "index" < {below_index:d}'
            )
            played.resize(filled + len(page["return"]), refcheck=False)  # joining would take twice the memory
            for name, column in page.items():
                played[name][filled:] = column
            filled, start = len(played), start + COLUMN_PAGE
        return played

    def _next_after(self, episode: int) -> int:
        query = "SELECT ifnull(min(episode), ?) FROM episodes WHERE episode > ?"
        return int(self._db.execute(query, (UNLIMITED, episode)).fetchone()[0])

    def _columns(self, numbers: Mapping[str, str], where: str) -> dict[str, Array]:
        """The returns, and columns of whole numbers. Those come as one text each, which spares a tuple for each row."""
        texts = ", ".join(f"ifnull(group_concat({expression}), '')" for expression in numbers.values())
        while True:
            found = self._db.execute(f"SELECT {texts} FROM episodes WHERE {where}").fetchone()
            columns = {name: np.fromstring(text, np.int64, sep=",") for name, text in zip(numbers, found, strict=True)}
            returns = [each for (each,) in self._db.execute(f"SELECT return FROM episodes WHERE {where}")]
            if len(returns) == len(columns["episode"]):  # or the recorder has added rows between the two queries
                return columns | {"return": np.array(returns, float)}

    def count_flags(self, *masks: int) -> dict[int, list[int]]:
        """By group: its episodes, and for each mask those whose success flags have all of its bits."""
        counts = "".join(f", count(nullif(success_flags & {mask:d} = {mask:d}, 0))" for mask in masks)
        query = f'SELECT "group", count(return){counts} FROM episodes GROUP BY "group"'
        return {group: own for group, *own in self._db.execute(query)} if self._has_column("success_flags") else {}

    def _has_column(self, name: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM pragma_table_info('episodes') WHERE name = ?", (name,)).fetchone())

    def totals(self) -> Totals:
        count, errors, steps = self._db.execute("SELECT count(*), count(error), total(length) FROM episodes").fetchone()
        return Totals(count - errors, errors, int(steps))

    def request_totals(self) -> tuple[int, int, float]:
        """The episodes whose requests were counted, those requests, and the seconds that they took."""
        if not self._has_column("requests"):
            return 0, 0, 0.0
        query = "SELECT count(requests), total(requests), total(requests * latency) FROM episodes"
        episodes, requests, seconds = self._db.execute(query).fetchone()
        return episodes, int(requests), seconds

    def next_number(self) -> int:
        return int(self._db.execute("SELECT ifnull(max(episode), -1) + 1 FROM episodes").fetchone()[0])

    def next_index(self) -> int:
        """The one after the highest in any group."""
        return int(self._db.execute('SELECT ifnull(max("index"), -1) + 1 FROM episodes').fetchone()[0])

    def latest_version(self) -> int:
        return int(self._db.execute("SELECT ifnull(max(last_version), 0) FROM episodes").fetchone()[0])

    def missing(self, spans: list[Span]) -> list[Span]:
        """The parts of these spans that have no row."""
        gaps = []
        for span in spans:
            bounds = {"start": span.episode, "stop": span.stop}
            # A gap opens after each row whose successor is absent, and runs to the next row.
            query = """
                SELECT start, ifnull((SELECT min(episode) FROM episodes WHERE episode >= start), :stop) FROM (
                    SELECT :start AS start UNION ALL
                    SELECT episode + 1 FROM episodes WHERE episode >= :start AND episode < :stop - 1
                ) WHERE NOT EXISTS (SELECT 1 FROM episodes WHERE episode = start) ORDER BY start"""
            gaps += [span.part(start, min(stop, span.stop)) for start, stop in self._db.execute(query, bounds)]
        return [gap for gap in gaps if gap.count > 0]

    def replay_job(self, episode: int) -> ReplayJob | None:
        """None if its actions were not kept, or in a run in order those of an episode before it."""
        job = self._lone_job(episode)
        if job and self._db.execute(IS_IN_ORDER, (job.group,)).fetchone()[0]:
            earlier = self.earlier_episodes(job.group, job.index)
            return replace(job, earlier=earlier) if len(earlier) == job.index else None
        return job

    def video_job(self, episode: int) -> ReplayJob | StatesJob | None:
        """Only the recorder's ledger has the table of states for sure."""
        query = """SELECT "group", "index", seed, slot, states, success FROM states JOIN episodes USING (episode)
            WHERE episode = ?"""
        if not (found := self._db.execute(query, (episode,)).fetchone()):
            return self.replay_job(episode)
        group, index, seed, slot, states, success = found
        succeeded = None if success is None else bool(success)
        return StatesJob(episode, group, index, seed, slot, states, self._maps(episode), succeeded)

    def has_states(self, episode: int) -> bool:
        return bool(self._db.execute("SELECT 1 FROM states WHERE episode = ?", (episode,)).fetchone())

    def earlier_episodes(self, group: int, index: int) -> Earlier:
        """The group's episodes before an index, up to the first that is missing or has no actions."""
        known = self._earlier[group]
        query = 'SELECT * FROM episodes WHERE "group" = ? AND "index" >= ? AND "index" < ? ORDER BY "index"'
        if len(known) < index:
            for row in self._records(query, group, len(known), index):
                found = ErrorRow(**field_values(ErrorRow, row)) if row["error"] else self._lone_job(row["episode"])
                if row["index"] != len(known) or found is None:
                    break
                known.append(found)
        return known[:index]

    def last_with_actions(self, groups: Collection[int]) -> tuple[int, int] | None:
        """An episode's number, and its group."""
        query = """SELECT episode, "group" FROM episodes WHERE trace IS NOT NULL
            AND "group" IN (SELECT value FROM json_each(?)) ORDER BY episode DESC LIMIT 1"""
        found: tuple[int, int] | None = self._db.execute(query, (json.dumps(list(groups)),)).fetchone()
        return found

    def _lone_job(self, episode: int) -> ReplayJob | None:
        query = 'SELECT "group", "index", seed, trace, success, terminated FROM episodes WHERE episode = ?'
        found = self._db.execute(query, (int(episode),)).fetchone()
        if found is None or found[3] is None:
            return None
        group, index, seed, trace_id, *outcome = found
        if episode not in self._unpacked(trace_id):  # the row's id was given up, and used again
            self._unpacked.cache_clear()
        if (trace := self._unpacked(trace_id).get(episode)) is None:
            return None
        success, terminated = (None if each is None else bool(each) for each in outcome)
        return ReplayJob(episode, group, index, seed, trace, self._maps(episode), success, terminated)

    def first_by_index(self, groups: Collection[int], most: int | None) -> list[int]:
        """Those groups' episodes that have actions, in order. With `most`, the lowest indices of every group."""
        chosen = """SELECT episode FROM episodes WHERE trace IS NOT NULL AND "group" IN (SELECT value FROM json_each(?))
            ORDER BY "index", episode LIMIT ?"""
        return sorted(number for (number,) in self._db.execute(chosen, (json.dumps(list(groups)), most or -1)))

    def _unpack(self, trace: int) -> dict[int, Traces]:
        for row in self._records("SELECT * FROM traces WHERE id = ?", trace):
            traces = Traces(**{field: _array(blob) for field, blob in field_values(Traces, row).items()})
            return {int(each.episodes[0]): each for each in traces.each()}
        return {}

    def _maps(self, episode: int) -> Array | None:
        has_table = self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'maps'").fetchone()
        found = has_table and self._db.execute("SELECT levels FROM maps WHERE episode = ?", (int(episode),)).fetchone()
        return _array(zlib.decompress(found[0])) if found else None


def _has_played(folder: Path) -> bool:
    """Whether the monitor file or the summary shows that episodes were played."""
    with contextlib.suppress(OSError), (folder / MONITOR).open("rb") as file:
        if any(itertools.islice(file, MONITOR_HEADER_LINES, None)):
            return True
    summary = read_json(folder / SUMMARY)
    return bool(summary.get("episodes") or summary.get("errors"))


@contextlib.contextmanager
def reading(folder: Path, untouched: bool = False) -> Iterator[Ledger]:
    """A run folder's ledger, with a message for the user if it is damaged."""
    path = folder / LEDGER
    try:
        if (folder / MONITOR).exists() and not path.exists():
            raise sqlite3.DatabaseError("it is missing")
        had_episodes = _has_played(folder)  # asked first, since the ledger is written first
        with contextlib.closing(Ledger(path, untouched)) as ledger:
            if had_episodes and not ledger.next_number():
                raise sqlite3.DatabaseError("it is empty, though the run has played episodes")
            yield ledger
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it from a copy.") from None
