"""What is written has the names of format 1, and names that this release does not know do no harm."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest
import safetensors
import safetensors.numpy
from helpers import ROOT, cli, ledger, run

import rollcast

STORED = ROOT / "tests/stored/format-1"


def names_in(folder):
    description = json.loads((folder / "run.json").read_text())
    names = {*description, *(f"settings/{name}" for name in description["settings"])}
    names |= {f"summary/{name}" for name in json.loads((folder / "summary.json").read_text())}
    with contextlib.closing(sqlite3.connect(f"file:{folder}/episodes.sqlite?immutable=1", uri=True)) as db:
        names |= {
            f"group/{key}" for (text,) in db.execute("SELECT description FROM groups") for key in json.loads(text)
        }
        for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            names |= {f"{table}/{column[1]}" for column in db.execute(f"PRAGMA table_info({table})")}
    return names


def test_a_new_run_has_every_name_that_a_released_one_has():
    run("CartPole-v1", episodes=2, out="new")
    assert names_in(STORED / "cases") <= names_in(Path("new"))
    assert names_in(STORED.with_name("format-1-e544a6b") / "cases") <= names_in(Path("new"))


def test_unknown_keys_and_columns_are_passed_over():
    shutil.copytree(STORED / "resumed", "run")
    description = json.loads(Path("run/run.json").read_text())
    description["later"] = description["settings"]["later"] = 1
    Path("run/run.json").write_text(json.dumps(description))
    with contextlib.closing(sqlite3.connect("run/episodes.sqlite")) as db, db:
        db.execute("UPDATE groups SET description = json_set(description, '$.later', 1)")
        for table in ("episodes", "traces", "spans", "groups", "maps"):
            db.execute(f"ALTER TABLE {table} ADD COLUMN later TEXT DEFAULT 'x'")
    assert rollcast.open("run").episode(1).length == rollcast.open("run").row(1)["length"]
    assert ledger(run("CartPole-v1", out="run", resume=True, episodes=20)) == ledger(run("CartPole-v1", episodes=20))
    assert "--later" not in Path("run/index.html").read_text()
    assert len(rollcast.open("run").export("csv").read_text().splitlines()) == 21


@pytest.mark.slow
def test_a_checkpoint_with_unknown_keys_plays_and_trains_on():
    path = shutil.copytree(STORED / "trained", Path("trained")) / "checkpoint.safetensors"
    with safetensors.safe_open(path, "numpy") as file:
        notes = json.loads(file.metadata()["rollcast"])
    notes["later"] = notes["settings"]["later"] = 1
    arrays = safetensors.numpy.load(path.read_bytes())
    arrays["later/array"] = next(iter(arrays.values())).copy()
    path.write_bytes(safetensors.numpy.save(arrays, {"rollcast": json.dumps(notes)}))
    assert run("CartPole-v1", "trained", episodes=4)["return"]["mean"] > 100
    cli("train", "CartPole-v1", "--steps=11000", "--out=trained", "--resume", "--workers=0")
    assert json.loads(Path("trained/run.json").read_text())["policy"] == "rollcast.policies.ppo:PpoPolicy"
