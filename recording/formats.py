"""Format 1 of the run folder, and all that reads the folders of earlier releases.

A record is stored under its fields' names, which are then in users' files: a field that is renamed goes into RENAMED. A
reader passes over keys and columns that it does not know, and takes a field's default where a key is absent.
"""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Required, TypedDict, TypeVar

from rollcast.data.entries import Audited, VideosToCome
from rollcast.data.groups import FIRST_RULES, Case, EnvTraits, Group
from rollcast.data.records import ROW, ErrorRow, Span, Traces
from rollcast.options.secrets import without_secrets
from rollcast.options.stored import as_typed_json, from_typed_json

FORMAT = 1
CALLER = "<the caller>"  # the policy's name where the caller's own code chooses the actions
POLICY_COLUMN = "those that the cases name"  # the same, where each case has its own
SCHEMA = """
BEGIN;
CREATE TABLE IF NOT EXISTS episodes (
    episode INTEGER PRIMARY KEY, "group" INTEGER NOT NULL, "index" INTEGER NOT NULL, seed INTEGER,
    return REAL, length INTEGER, terminated INTEGER, truncated INTEGER, success INTEGER, score REAL, error TEXT,
    worker INTEGER, slot INTEGER, batch_steps INTEGER, time REAL, first_version INTEGER, last_version INTEGER,
    trace INTEGER, info TEXT, requests INTEGER, latency REAL, success_flags INTEGER, observations TEXT,
    milestones INTEGER);
CREATE TABLE IF NOT EXISTS traces (
    id INTEGER PRIMARY KEY, episodes BLOB, lengths BLOB, actions BLOB, rewards BLOB, fingerprints BLOB,
    generators BLOB, narrow_steps BLOB, interim_counts BLOB, interim_steps BLOB, interim_fingerprints BLOB);
CREATE TABLE IF NOT EXISTS maps (episode INTEGER PRIMARY KEY, levels BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS states (episode INTEGER PRIMARY KEY, states BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS groups (number INTEGER PRIMARY KEY, description TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS spans (
    "group" INTEGER NOT NULL, episode INTEGER PRIMARY KEY, "index" INTEGER NOT NULL, count INTEGER NOT NULL);
COMMIT;
"""

TABLES = ("groups", "spans", "traces", "episodes", "maps", "states")
BITS = ("success_flags", "milestones")  # rollcast/data/success.py and milestones.py explain them. Users see neither
EPISODE_COLUMNS = [name for name in ROW.names or () if name not in BITS]
RENAMED = {"subfolders": "shelves", "is_vector_env": "native"}  # the fields that are stored under another name
# Columns that the first release did not have, with their types. A writer adds them to an older ledger.
REQUEST_COLUMNS = {"requests": "INTEGER", "latency": "REAL"}
OPTIONAL_TRACES = ("generators", "narrow_steps", "interim_counts", "interim_steps", "interim_fingerprints")
OBSERVATION_FILE = "observations"
OPTIONAL_COLUMNS = {
    "episodes": REQUEST_COLUMNS | dict.fromkeys(BITS, "INTEGER") | {OBSERVATION_FILE: "TEXT"},
    "traces": dict.fromkeys(OPTIONAL_TRACES, "BLOB"),
}
OF_ENVIRONMENTS = ("the environment's ", "the file ")  # how the names of such checksums in run.json begin
USERS_VALUES = ("env_args", "wrappers", "options", "varied", "fields", "observe")
Record = TypeVar("Record", Span, ErrorRow, Traces, Group, EnvTraits)


class Goal(TypedDict, total=False):
    """How much a run is to play. `rounds` are the most that --until-decided looks at."""

    episodes: int | None
    steps: int | None
    rounds: int


class StoredProtocol(TypedDict):
    """A suite's, with how the run's options and its simulator depart from it."""

    name: str
    source: str
    episodes: dict[str, int]  # by case
    deviations: list[str]
    simulator: list[str]


class WorkerStatus(TypedDict):
    """One worker's part of status.json."""

    worker: int
    state: str
    node: str
    episodes: int
    steps: int
    deaths: int


class Status(TypedDict, total=False):
    """status.json, which a run rewrites each second. It is empty where there is no such file."""

    time: float
    episodes: int
    errors: int
    steps: int
    wanted_episodes: int | None
    wanted_steps: int | None
    steps_per_second: float
    seconds: float
    dropped: int
    time_shares: dict[str, float]
    hint: str | None
    mean_return: float | None
    mean_episodes: int | None
    success_rate: float | None
    history: list[tuple[float, int]]  # seconds and steps
    actors: list[WorkerStatus]
    videos_to_come: VideosToCome


class Description(TypedDict, total=False):
    """run.json. A key may be absent in a folder of an earlier release, or where the run had no use for it."""

    format: Required[int]
    rules: int
    env: Required[str]
    policy: Required[str]
    policy_checksum: Required[str]
    policy_details: Required[dict[str, Any]]
    agent_policies: list[list[str]]
    cases_checksum: Required[str]
    success_checksum: str
    checksums: dict[str, str | None]
    seed: Required[int]
    settings: Required[dict[str, Any]]
    typed_arguments: dict[str, Any]
    goal: Goal
    most_until_decided: int
    started: Required[float]
    changed: float
    command: Required[list[str]]
    resumed_by: list[str]
    job: str
    working_folder: Required[str]
    versions: Required[dict[str, str]]
    server_metadata: dict[str, Any]
    absent_groups: list[str]
    protocol: StoredProtocol
    trains: bool
    warnings: list[str]
    audit: Audited
    refusal: str


def stored_values(record: Record) -> dict[str, Any]:
    return {RENAMED.get(each.name, each.name): getattr(record, each.name) for each in fields(record)}


def field_values(kind: type[Record], stored: Mapping[str, object]) -> dict[str, Any]:
    names = {each.name: RENAMED.get(each.name, each.name) for each in fields(kind)}
    return {name: stored[key] for name, key in names.items() if key in stored}


def group_to_json(group: Group) -> dict[str, Any]:
    stored = stored_values(group)
    stored |= stored_values(stored.pop("traits"))
    stored["wrappers"] = [list(wrapper) for wrapper in group.wrappers]
    return stored | {name: as_typed_json(without_secrets(stored[name])) for name in USERS_VALUES}


def group_from_json(stored: Mapping[str, Any]) -> Group:
    typed = {name: from_typed_json(stored[name]) for name in USERS_VALUES if name in stored}
    stored = {
        "fresh": stored["capture"] == "fresh",
        "rules": FIRST_RULES,
        **stored,
        **typed,
        "shelves": tuple(stored["shelves"]),
    }
    return Group(**field_values(Group, stored), traits=EnvTraits(**field_values(EnvTraits, stored)))


def observation_file_of(episode: int, stored_name: str | None) -> str:
    """The first releases wrote a file for each episode, and the ledger named none."""
    return Path(stored_name).name if stored_name else f"episode-{episode}.npz"


def rules_of(description: Description) -> int:
    return int(description.get("rules", FIRST_RULES))


def is_of_first_release(description: Description) -> bool:
    return "typed_arguments" not in description


def policy_of(group: Group, description: Description) -> str:
    """The first release stored only a group's label: of one of a list of policies, or of a checkpoint in a folder."""
    name, label = description["policy"], group.policy_label
    if group.policy or not label:
        return str(group.policy or name)
    listed = [each for each in name.split(", ") if f"/{each}".endswith((f"/{label}", f"/{label.partition('-')[2]}"))]
    return str(listed[0] if listed else Path(name, label))


def stored_cases(groups: Iterable[Group], spans: Iterable[Span], description: Description) -> list[Case]:
    """The cases as a run played them. One whose count of episodes was not the run's keeps its own."""
    counts, cases = {span.group: span.index + span.count for span in spans}, {}
    for group in groups:
        count = counts.get(group.number)
        own_count = None if count == description.get("goal", {}).get("episodes") else count
        env = None if group.env == description["env"] else group.env
        values = group.env_args, group.options, group.first_seed, group.max_steps, own_count, group.fields
        cases[group.case] = Case(group.case, env, *values)
    return list(cases.values())
