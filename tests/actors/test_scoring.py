import pytest
from helpers import rows, run
from toys import Counter, Succeeding


@pytest.mark.parametrize(("when", "rule"), [("end", lambda seed: seed % 2 == 0), ("any", lambda seed: seed % 4 != 3)])
def test_success_at_the_end_or_at_any_step(when, rule):
    summary = run(Succeeding, episodes=40, success_when=when, failed="all")
    expected = [rule(row["seed"]) for row in rows(summary)]
    assert [row["success"] for row in rows(summary)] == expected
    assert (summary.success_rate, summary.success_when) == (sum(expected) / 40, when)
    assert {video["episode"] for video in summary.videos} == {n for n in range(40) if not expected[n]}


@pytest.mark.parametrize(
    ("success", "rule"), [(5, lambda row: row["return"] >= 5), (lambda e: e.length > 9, lambda row: row["length"] > 9)]
)
def test_success_by_return_or_function(success, rule):
    found = rows(run(Counter, episodes=30, success=success))
    assert [row["success"] for row in found] == [rule(row) for row in found]
    assert {row["success"] for row in found} == {True, False}


@pytest.mark.parametrize(
    ("env", "rank_by", "score"),
    [
        (Counter, "length", lambda row: row["length"]),
        (Succeeding, "height", lambda row: row["seed"] % 97),
        (Counter, lambda episode: -episode.observations[-1][0], lambda row: -(row["seed"] >> 16)),
    ],
)
def test_ranking_by_length_info_or_function(env, rank_by, score):
    summary = run(env, episodes=60, best=3, rank_by=rank_by)
    expected = sorted(rows(summary), key=lambda row: (-score(row), row["episode"]))[:3]
    assert [video["episode"] for video in summary.videos] == [row["episode"] for row in expected]


def test_rankings_with_no_signal_warn(caplog):
    summary = run(Counter, episodes=4, failed=2, best=1, rank_by="absent")
    assert (summary.videos, summary.success_rate) == ([], None)
    assert "no success signal" in caplog.text and "No episode was ranked" in caplog.text
