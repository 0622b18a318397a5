"""A separate package, built and installed by pip, adds one plug-in of each kind."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cli, cli_json, frames, ledger, rows, run

import rollcast
from rollcast import plugins, testing
from rollcast.tools.doctor import examine


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "examples/plugin", folder / "source")
    options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site-packages"
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True, capture_output=True)
    return folder / "site-packages"


@pytest.fixture(autouse=True)
def installed(site, monkeypatch, in_scratch_folder):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])))
    Path("right.linear").write_text("[[0.0], [1.0]]")
    plugins._installed.cache_clear()
    yield
    plugins._installed.cache_clear()


@pytest.mark.slow
def test_all_four_work_together_on_ray():
    arguments = "run", "walk:Long", "--policy=right.linear", "--workers=2", "--best=1", "--out=a"
    cli(*arguments, "--episodes=20", "--track=tally")
    summary = cli_json(*arguments, "--episodes=40", "--resume")
    assert (summary["env"], summary["policy"], summary["warnings"]) == (
        "walk:Long",
        os.path.abspath("right.linear"),
        [],
    )
    assert [row["length"] for row in rows("a")] == [23 - row["seed"] % 23 for row in rows("a")]
    assert len(frames(Path("a", summary["videos"][0]["path"]))) == summary["videos"][0]["length"] + 1
    assert sorted(np.loadtxt("a-tally.txt").tolist()) == [[row["episode"], row["return"]] for row in rows("a")]
    lines = Path(cli("export", "a", "--to=jsonl", "--workers=1").stdout.strip()).read_text().splitlines()
    assert [json.loads(line)["actions"] for line in lines] == [[1] * row["length"] for row in rows("a")]


def test_the_example_keeps_the_contracts():
    testing.check_env_kind("walk:Short", workers=0)
    testing.check_env_batch("walk:Short")
    testing.check_policy_format("right.linear", "walk:Short", workers=0)
    testing.check_export("jsonl")
    assert testing.check_sink("tally")[1].episodes == 2 * testing.EPISODES


@pytest.mark.parametrize("name", plugins.built_in("exports"))
def test_the_built_in_exports_keep_the_contract(name):
    testing.check_export(name)


@pytest.mark.parametrize("env", ["gymnasium.vector:CartPole-v1", "envpool:CartPole-v1", "gymnax:CartPole-v1"])
@pytest.mark.slow
def test_the_built_in_kinds_keep_the_contract(env):
    testing.check_env_kind(env)


def test_the_contracts_catch_broken_plug_ins(monkeypatch):
    import rollcast_example as example

    step = example.Walk.step
    monkeypatch.setattr(example.Walk, "step", lambda self, active, actions: step(self, active | True, actions))
    with pytest.raises(AssertionError, match="not active"):
        testing.check_env_batch("walk:Long")
    monkeypatch.setattr(example, "load_linear", lambda path: lambda observation: 0)
    with pytest.raises(AssertionError, match="Half of the file"):
        testing.check_policy_format("right.linear", "CartPole-v1", workers=0)
    monkeypatch.setattr(example, "JSON_LINES", rollcast.ExportFormat(lambda export, path: path.write_text("x"), ".x"))
    with pytest.raises(AssertionError, match="must hold more"):
        testing.check_export("jsonl")
    monkeypatch.setattr(example.Tally, "add", lambda self, row: 1 / 0)
    with pytest.raises(AssertionError, match="A sink failed"):
        testing.check_sink("tally")


def test_a_format_is_found_in_folders_and_a_changed_file_is_another_policy():
    Path("models").mkdir()
    for name, weights in ("100", "[[1.0], [0.0]]"), ("200", "[[0.0], [1.0]]"):
        Path(f"models/{name}.linear").write_text(weights)
    summary = run("walk:Short", "models", episodes=5)
    assert [each["length"]["max"] < 100 for each in summary.policies] == [False, True]
    before = ledger(run("walk:Short", "right.linear", episodes=5, out="a"))
    Path("right.linear").write_text("[[1.0], [0.0]]")
    with pytest.raises(rollcast.InputError, match="--allow-changes"):
        run("walk:Short", "right.linear", episodes=9, out="a", resume=True)
    assert ledger("a") == before


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ("wlak:Short", {}, "Did you mean walk"),
        ("walk:Far", {}, "There is no walk 'Far'"),
        ("walk:Short", {"policy": "absent.linear"}, "cannot be read"),
        ("walk:Short", {"policy": "right.lineer"}, r"Plug-ins add \.linear"),
        ("walk:Short", {"track": "taly"}, "Did you mean tally"),
        ("walk:Short", {"wrappers": ["FlattenObservation"]}, "Drop --wrapper"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(env, options, words):
    with pytest.raises(rollcast.InputError, match=words):
        run(env, **options)
    assert not Path("runs").exists()


def add_package(text, monkeypatch):
    Path("mistaken-1.dist-info").mkdir()
    Path("mistaken-1.dist-info/METADATA").write_text("Name: mistaken\nVersion: 1\n")
    Path("mistaken-1.dist-info/entry_points.txt").write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    plugins._installed.cache_clear()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[rollcast.exports]\ncsv = rollcast_example:JSON_LINES", "Rollcast has one of that name"),
        ("[rollcast.exports]\nlines = json:dumps", "must name a rollcast.ExportFormat"),
        ("[rollcast.sink]\nlines = json:dumps", "no such group"),
        ("[rollcast.policies]\n.dot = json:dumps", "must not begin with a dot"),
        ("[rollcast.sinks]\nlines = json:dumbs", "lines = 'json:dumbs' of mistaken cannot be loaded"),
    ],
)
def test_a_mistaken_entry_point_is_named_by_the_checks_and_the_doctor(text, words, monkeypatch):
    add_package(text, monkeypatch)
    with pytest.raises(AssertionError, match=words):
        testing.check_export("csv")
    (failed,) = [check for check in examine("CartPole-v1", {}) if check[0] == "plug-in" and not check[2]]
    assert words in failed[1]


def test_mistakes_in_a_plug_in_name_their_fix(monkeypatch):
    import rollcast_example as example

    with pytest.raises(rollcast.InputError, match=r"write '\.jsonl'"):
        rollcast.ExportFormat(print, "jsonl")
    monkeypatch.setattr(example.Tally, "close", lambda self: None)
    summary = run("walk:Short", episodes=3, track="tally", out="a")
    assert [each for each in summary.warnings if "tally (TypeError" in each and "\n" not in each]
    assert rollcast.open("a").summary == summary
    monkeypatch.delattr(example.Tally, "add")
    assert "has no add(row)" in run("walk:Short", episodes=3, track="tally").warnings[0]
    monkeypatch.setattr(example.Walk, "set_spaces", lambda self, spaces: None)
    with pytest.raises(rollcast.InputError, match=r"must call self\.set_spaces"):
        run("walk:Long")
