from pathlib import Path

import numpy as np
import pytest
from helpers import TOYS, cli, cli_json, frames, rows, run
from scipy import stats
from toys import Counter, colour_for, length_for


def test_paired_runs_give_the_difference_and_the_worst_changes_side_by_side():
    run(Counter, lambda observation: 1, episodes=40, out="a")
    run(Counter, "random", episodes=45, out="b")
    a, b = (np.array([row["return"] for row in rows(folder)[:40]]) for folder in "ab")
    found = cli_json("compare", "a", "b", "--out", "c", "--videos", 1, "--env", f"{TOYS}:Counter")
    assert list(found["difference"].values()) == pytest.approx(
        [(b - a).mean(), *stats.ttest_rel(b, a).confidence_interval()]
    )
    assert [found[name] for name in ("pairs", "unpaired", "wins", "losses")] == [40, 5, (b > a).sum(), (b < a).sum()]
    worst = found["worst"][0]
    pictures = frames(Path("c", worst["video"]))
    assert worst["episode_b"] == (b - a).argmin() and pictures.shape == (length_for(worst["seed"]) + 1, 32, 96, 3)
    assert pictures[-1, 4, [10, 80]].astype(int) == pytest.approx(
        np.array([colour_for(worst["seed"], len(pictures) - 1)] * 2), abs=12
    )
    cli("compare", "a", "b", "--videos", 0, "--min-difference", (b - a).mean() - 0.01)
    cli("compare", "a", "b", "--videos", 0, "--min-difference", (b - a).mean() + 0.01, status=3)


def test_runs_that_cannot_be_paired_say_so():
    for out, (env, seed) in {"a": (Counter, 0), "b": (Counter, 1), "c": ("CartPole-v1", 0)}.items():
        run(env, episodes=9, seed=seed, out=out)
    assert "share no seed" in cli("compare", "a", "b").stderr
    assert "cannot be paired" in cli("compare", "a", "c", status=2).stderr


@pytest.mark.parametrize(
    ("threshold", "status"), [("--min-return=0", 0), ("--min-return=99", 3), ("--min-success=0.9", 3)]
)
@pytest.mark.slow
def test_a_threshold_sets_the_exit_status_of_a_run(threshold, status):
    assert "Success" in cli("run", f"{TOYS}:Succeeding", "--workers=0", "--best=0", threshold, status=status).stdout
