import gymnasium as gym
import numpy as np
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


class Costly(Counter):
    """Has a reward of two parts, and values that come at some steps only."""

    def reward(self, action):
        return np.array([1.0, -self.t / 4], np.float32)

    def info(self):
        odd = {"bump": np.bool_(True)} if self.t % 2 else {}
        return {"cost": {"fuel": self.t / 2, "word": "a"}, "noisy": np.nan if self.t == 3 else 1.0} | odd


def costly_vector_env():
    class TwoParts(gym.vector.VectorWrapper):
        def step(self, actions):
            observations, rewards, *rest = self.env.step(actions)
            return observations, np.stack([rewards, -observations[:, 2] / 4], axis=1), *rest

    return TwoParts(
        gym.vector.SyncVectorEnv([lambda: gym.wrappers.TransformReward(Costly(), lambda each: each[0])] * 3)
    )


@pytest.mark.parametrize("env", [Costly, costly_vector_env])
def test_values_and_the_parts_of_a_reward_are_summed_over_each_episode(env):
    record = ["sum:cost", "sum:bump", "sum:noisy", "sum:obs:2", "cost/fuel"]
    summary = run(env, episodes=40, record=record, rank_by="sum:cost/fuel")
    for row in rows(summary):
        n = row["length"]
        steps = n * (n + 1) / 2
        expected = {"sum:cost/fuel": steps / 2, "sum:bump": (n + 1) // 2, "sum:obs:2": steps, "cost/fuel": n / 2}
        expected |= {"reward/0": n, "reward/1": -steps / 4} | ({"sum:noisy": n} if n < 3 else {})
        assert (row["info"], row["return"], row["score"]) == (expected, n - steps / 4, steps / 2)
    assert summary.episodes == 40 and "have 2 parts, and the return is their plain sum" in summary.warnings[0]


def test_an_episode_with_vector_rewards_ranks_by_one_part_and_replays():
    summary = run(Costly, episodes=9, rank_by="reward/1", best=1)
    assert summary.videos[0]["length"] == summary.length["min"] and not summary.missing_videos
