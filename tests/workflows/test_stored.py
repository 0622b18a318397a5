"""What users have stored opens whole. The first release wrote the folders in tests/stored: never remake them."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, cli, frames, ledger, run

import rollcast
from rollcast.recording.report.pages import page_of


@pytest.fixture(autouse=True)
def copies(in_scratch_folder):
    shutil.copytree(ROOT / "tests/stored/format-1", ".", dirs_exist_ok=True)


def test_a_run_of_format_1_reads_replays_shows_and_exports():
    stored = rollcast.open("run")
    assert (stored.summary.episodes, len(stored.videos), stored.description["format"]) == (12, 1, 1)
    assert stored.table()["return"].mean() == stored.summary["return"]["mean"]
    for row in stored.rows():
        assert stored.episode(row["episode"]).observations[-1, 0] == pytest.approx(row["info"]["obs:0"])
    assert len(frames(stored.replay(3, "a.gif"))) == stored.row(3)["length"] + 1
    assert stored.summary.videos[0]["path"].encode() in page_of(Path("run"))
    assert len(list(stored.export("npz", workers=0).iterdir())) == 12


def test_a_run_of_format_1_resumes_to_what_one_run_would_give():
    options = {"episodes": 20, "seed": 5, "record": "obs:/0", "success": 20, "best": 1}
    resumed = run("CartPole-v1", out="run", resume=True, **options)
    whole = run("CartPole-v1", **options)
    assert ledger(resumed) == ledger(whole) and resumed.videos == whole.videos


def test_a_checkpoint_of_format_1_plays_and_trains_on():
    assert run("CartPole-v1", "trained", episodes=10)["return"]["mean"] > 100
    assert (
        "Trained for 12,288 steps"
        in cli("train", "CartPole-v1", "--steps=12000", "--out=trained", "--resume", "--workers=0").stdout
    )


def test_a_run_displays_in_a_notebook_with_its_video():
    card = rollcast.open("run")._repr_html_()
    assert "CartPole-v1" in card and "data:video/mp4;base64," in card and "<script" not in card
