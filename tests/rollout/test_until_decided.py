import sqlite3
from pathlib import Path

import numpy as np
import pytest
from helpers import TOYS, cli, cli_json, ledger, rows, run
from toys import Counter

import rollcast
from rollcast.stats.intervals import rate_interval
from rollcast.stats.stopping import Betting

REACHING = f"{TOYS}:Reaching"
NEVER, RARELY, OFTEN = (f"{TOYS}:always_{action}" for action in range(3))  # 0%, 20% and 70%


def decided(policy, env=REACHING, **options):
    return run(env, policy, until_decided=True, **options)


def successes(summary, group):
    found = sorted((row for row in rows(summary) if row["group"] == group), key=lambda row: row["index"])
    return np.array([[row["success"]] for row in found], float)


@pytest.mark.slow
def test_the_decision_falls_on_the_same_episode_on_ray_and_after_a_resume():
    policies = [RARELY, NEVER, OFTEN]
    alone = decided(policies, out="a")
    decision, best = alone.decision, successes(alone, "toys.py:always_2")
    assert (decision["winner"], decision["by"], decision["method"]) == ("toys.py:always_2", "success", "betting")
    rare = successes(alone, "toys.py:always_1")
    assert decision["episodes"] == 1 + np.argmax(Betting(-1, 1).log_evidence(best - rare, 0) >= np.log(6 / 0.05))
    assert [group["episodes"] for group in alone.groups] == [len(best), 16, len(best)] and 16 < len(best) < 200
    on_ray = decided(policies, workers=2, envs_per_worker=3)
    assert on_ray.decision == decision and ledger(on_ray) == ledger(alone)
    with sqlite3.connect("a/episodes.sqlite") as db:  # as after a kill, with a gap
        db.execute("DELETE FROM episodes WHERE episode = 20 OR episode > 60")
    Path("a/summary.json").unlink()
    assert rollcast.open("a").summary.decision["episodes"] == 4
    resumed = decided(policies, out="a", resume=True)
    assert resumed.decision == decision and ledger(resumed) == ledger(on_ray)


def test_all_intervals_after_a_stop_are_anytime_valid_in_compare_too():
    summary = decided([RARELY, OFTEN], out="a")
    rare, best = (successes(summary, group["name"]) for group in summary.groups)
    group = summary.groups[1]
    assert group["success_interval"] == Betting().interval(best) and group["return"]["intervals"]["iqm"] is None
    assert np.ptp(group["success_interval"]) > np.ptp(rate_interval(best.sum(), len(best)))
    found = rollcast.compare("a", videos=0)
    assert [found.success["low"], found.success["high"]] == Betting(-1, 1).interval(best - rare)
    assert found.verdict["winner"] == "b" and "anytime-valid" in found.notes[0]
    run(REACHING, NEVER, seed=1, out="b")
    unpaired = rollcast.compare("b", "a", policy=OFTEN, videos=0, out="c")
    assert (unpaired.verdict["winner"], unpaired.success["p_value"]) == ("b", None)


def test_equal_policies_play_to_the_episode_limit_and_a_resume_goes_on():
    twins = [lambda observation: 2, OFTEN]
    assert decided(twins, episodes=20, out="a").decision["episodes"] == 20
    summary = decided(twins, episodes=50, out="a", resume=True)
    assert (summary.decision["winner"], summary.decision["episodes"], summary.episodes) == (None, 50, 100)
    plain = run(REACHING, [NEVER, OFTEN], episodes=60)
    assert (plain.decision, plain.episodes) == (None, 120)


def test_cases_are_played_in_whole_rounds():
    cases = [{"name": name, "env_args": {"reach": reach}} for name, reach in (("near", 9), ("mid", 6), ("far", 1))]
    summary = decided([RARELY, OFTEN], cases=cases)
    assert summary.decision["winner"] == "toys.py:always_2" and summary.decision["episodes"] % 3 == 0
    assert len({group["episodes"] for group in summary.groups}) == 1


@pytest.mark.slow
def test_one_policy_settles_a_threshold_or_a_width():
    command = ("run", REACHING, "--policy", OFTEN, "--until-decided", "--workers=0", "--best=0")
    assert "The success rate is above 40.0%, settled after" in cli(*command, "--min-success=0.4").stdout
    below = cli_json(*command, "--min-success=0.95", status=3)
    assert below["decision"]["outcome"] == "below" and below["success_interval"][1] < 0.95 and below["episodes"] < 50
    narrow = decided(OFTEN, interval_width=0.25)
    assert narrow.decision["episodes"] == narrow.episodes < 200 and np.ptp(narrow.success_interval) <= 0.25


def test_returns_need_their_bounds():
    with pytest.raises(rollcast.InputError, match=r"--measure success.*--return-range LOW HIGH"):
        decided([NEVER, OFTEN], Counter)
    with pytest.raises(rollcast.RunError, match="outside --return-range"):
        decided([NEVER, OFTEN], Counter, return_range=(0, 5), out="a")
    bounded = decided([NEVER, OFTEN], Counter, return_range=(0, 30), out="a", resume=True).decision
    assert (bounded["winner"], bounded["method"], bounded["notes"]) == ("toys.py:always_2", "betting", [])
    by_return = decided([NEVER, OFTEN], measure="return", return_range=(0, 10))
    assert by_return.decision["winner"] == "toys.py:always_0"  # failures run longer


def test_errors_never_help_a_policy():
    policies = [f"{TOYS}:raising_on_most_seeds", OFTEN]  # the first succeeds whenever it does not raise
    decision = decided(policies).decision
    assert (decision["winner"], decision["notes"]) == ("toys.py:always_2", ["Errors count as failures."])
    with pytest.raises(rollcast.InputError, match="--return-range LOW HIGH"):
        decided(policies, Counter, out="a")
    assert (
        decided(policies, Counter, out="a", resume=True, return_range=(0, 30)).decision["winner"] == "toys.py:always_2"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": OFTEN}, "needs something to decide"),
        ({"policy": OFTEN, "min_success": 0.5, "min_return": 1}, "only one"),
        ({"steps": 10}, "--steps"),
        ({"seeding": "worker"}, "a seed for each episode"),
        ({"cases": [{"episodes": 3}, {"episodes": 4}]}, "equally often"),
        ({"interval_width": 0.1}, "for one policy"),
        ({"return_range": (3, 1)}, "lowest possible return"),
    ],
)
def test_what_cannot_be_decided_is_refused(options, message):
    with pytest.raises(rollcast.InputError, match=message):
        decided(**{"policy": [NEVER, OFTEN]} | options)
    assert not Path("runs").exists()


def test_a_resume_neither_undoes_a_decision_nor_narrows_its_intervals():
    first = decided([RARELY, OFTEN], episodes=200, out="a")
    played = first.groups[0]["episodes"]
    assert decided([RARELY, OFTEN], episodes=3, out="a", resume=True).decision == first.decision
    assert decided([RARELY, OFTEN], episodes=200, out="a", resume=True).decision == first.decision
    assert run(REACHING, [RARELY, OFTEN], episodes=played, out="a", resume=True).groups == first.groups
    assert "anytime-valid" in rollcast.compare("a", videos=0).notes[0]
    whole = run(REACHING, [RARELY, OFTEN], episodes=200, out="a", resume=True).groups[1]
    assert whole["success_interval"] == rate_interval(round(200 * whole["success_rate"]), 200)
