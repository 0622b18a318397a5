"""Format 1 of the run folder, spelled out. docs/reference/run-folder.md describes it.

The names on the left of each table are in users' files, and never change. Rename a field only on the right. A reader
passes over keys and columns that it does not know, and takes a field's default where a key is absent.
"""

from collections.abc import Mapping
from typing import Any

from rollcast.core.groups import FIRST_RULES, EnvTraits, Group
from rollcast.core.jobs import Span
from rollcast.core.records import ErrorRow, Traces
from rollcast.core.secrets import without_secrets
from rollcast.core.storable import as_typed_json, from_typed_json

FORMAT = 1
CALLER = "<the caller>"  # the policy's name where the caller's own code chooses the actions
POLICY_COLUMN = "those that the cases name"  # the same, where each case has its own
SCHEMA = """
BEGIN;
CREATE TABLE IF NOT EXISTS episodes (
    episode INTEGER PRIMARY KEY, "group" INTEGER NOT NULL, "index" INTEGER NOT NULL, seed INTEGER,
    return REAL, length INTEGER, terminated INTEGER, truncated INTEGER, success INTEGER, score REAL, error TEXT,
    worker INTEGER, slot INTEGER, batch_steps INTEGER, time REAL, first_version INTEGER, last_version INTEGER,
    trace INTEGER, info TEXT, requests INTEGER, latency REAL, success_flags INTEGER);
CREATE TABLE IF NOT EXISTS traces (
    id INTEGER PRIMARY KEY, episodes BLOB, lengths BLOB, actions BLOB, rewards BLOB, fingerprints BLOB,
    generators BLOB, narrow_steps BLOB, interim_counts BLOB, interim_steps BLOB, interim_fingerprints BLOB);
CREATE TABLE IF NOT EXISTS maps (episode INTEGER PRIMARY KEY, levels BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS groups (number INTEGER PRIMARY KEY, description TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS spans (
    "group" INTEGER NOT NULL, episode INTEGER PRIMARY KEY, "index" INTEGER NOT NULL, count INTEGER NOT NULL);
COMMIT;
"""

# Each maps a stored name to the field that holds its value.
EPISODE_COLUMNS = {
    "episode": "episode",
    "index": "index",
    "seed": "seed",
    "slot": "slot",
    "first_version": "first_version",
    "last_version": "last_version",
    "length": "length",
    "terminated": "terminated",
    "truncated": "truncated",
    "batch_steps": "batch_steps",
    "time": "time",
    "return": "return",
    "success": "success",
    "score": "score",
}
# Columns that the first release did not have, with their types. A writer adds them to an older ledger.
REQUEST_COLUMNS = {"requests": "INTEGER", "latency": "REAL"}
OPTIONAL_TRACES = ("generators", "narrow_steps", "interim_counts", "interim_steps", "interim_fingerprints")
SUCCESS_FLAGS = "success_flags"  # rollcast/core/success.py has its bits
OPTIONAL_COLUMNS = {
    "episodes": REQUEST_COLUMNS | {SUCCESS_FLAGS: "INTEGER"},
    "traces": dict.fromkeys(OPTIONAL_TRACES, "BLOB"),
}
ERROR_COLUMNS = {
    "episode": "episode",
    "group": "group",
    "index": "index",
    "seed": "seed",
    "worker": "worker",
    "error": "error",
}
SPAN_COLUMNS = {"group": "group", "episode": "episode", "index": "index", "count": "count"}
TRACE_COLUMNS = {
    "episodes": "episodes",
    "lengths": "lengths",
    "actions": "actions",
    "rewards": "rewards",
    "fingerprints": "fingerprints",
    "generators": "generators",
    "narrow_steps": "narrow_steps",
    "interim_counts": "interim_counts",
    "interim_steps": "interim_steps",
    "interim_fingerprints": "interim_fingerprints",
}
GROUP_KEYS = {
    "number": "number",
    "name": "name",
    "case": "case",
    "env": "env",
    "env_args": "env_args",
    "wrappers": "wrappers",
    "options": "options",
    "varied": "varied",
    "max_steps": "max_steps",
    "observe": "observe",
    "team": "team",
    "first_seed": "first_seed",
    "fields": "fields",
    "individual": "individual",
    "policy_label": "policy_label",
    "policy": "policy",
    "policy_checksum": "policy_checksum",
    "training": "training",
    "shelves": "subfolders",
    "seeded": "seeded",
    "build_seed": "build_seed",
    "capture": "capture",
    "in_order": "in_order",
    "rules": "rules",
}
USERS_VALUES = ("env_args", "wrappers", "options", "varied", "fields", "observe")
# A group's description holds these beside the keys above.
TRAIT_KEYS = {
    "width": "width",
    "native": "is_vector_env",
    "tensor_device": "tensor_device",
    "is_jax_env": "is_jax_env",
    "agents": "agents",
    "step_limit": "step_limit",
    "reward_size": "reward_size",
    "frame_seconds": "frame_seconds",
    "render_problem": "render_problem",
    "replay_problem": "replay_problem",
    "old_api": "old_api",
    "seed_bits": "seed_bits",
    "calls_seed": "calls_seed",
    "reseeded_generators": "reseeded_generators",
    "global_generators": "global_generators",
    "seeds_global_generators": "seeds_global_generators",
    "steps_draw_globally": "steps_draw_globally",
    "policy_generators": "policy_generators",
    "policy_shares_stream": "policy_shares_stream",
    "fresh": "fresh",
    "seed_argument": "seed_argument",
    "one_slot": "one_slot",
    "caveat": "caveat",
    "order": "order",
    "has_own_numbers": "has_own_numbers",
    "copies_differ": "copies_differ",
    "frame_skip": "frame_skip",
    "policy_repeats": "policy_repeats",
    "policy_is_pure": "policy_is_pure",
    "policy_carries_state": "policy_carries_state",
    "env_warnings": "env_warnings",
    "ignored_keys": "ignored_keys",
    "policy_warnings": "policy_warnings",
    "built_weights": "built_weights",
    "server_metadata": "server_metadata",
    "observed_shapes": "observed_shapes",
    "observes_every_step": "observes_every_step",
}


def stored_values(record: Span | ErrorRow | Traces | Group | EnvTraits, table: Mapping[str, str]) -> dict[str, Any]:
    return {stored: getattr(record, field) for stored, field in table.items()}


def field_values(stored: Mapping[str, Any], table: Mapping[str, str]) -> dict[str, Any]:
    return {field: stored[name] for name, field in table.items() if name in stored}


def group_to_json(group: Group) -> dict[str, Any]:
    stored = stored_values(group, GROUP_KEYS) | stored_values(group.traits, TRAIT_KEYS)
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
    return Group(**field_values(stored, GROUP_KEYS), traits=EnvTraits(**field_values(stored, TRAIT_KEYS)))
