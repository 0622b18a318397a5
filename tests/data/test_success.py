from pathlib import Path

import gymnasium as gym
import habits
import numpy as np
import pytest
from helpers import rows, run
from toys import Counter

import rollcast


class Flagged(Counter):
    """Says `values` in turn under `key`."""

    def __init__(self, render_mode=None, key="success", values=(False, True, False)):
        super().__init__(render_mode, length=len(values))
        self.name, self.values = key, values

    def info(self):
        return {self.name: self.values[self.t - 1]}


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize(
    ("key", "options", "when"),
    [
        ("success", {}, "any"),
        ("is_success", {}, "end"),
        ("solved", {"success": "solved"}, "end"),
        ("success", {"success_when": "end"}, "end"),
        ("is_success", {"success_when": "any"}, "any"),
    ],
)
def test_each_key_counts_at_its_own_step_and_both_rates_are_shown(key, options, when, width):
    summary = run(Flagged, episodes=8, env_args={"key": key}, envs_per_worker=width, out="a", **options)
    assert (summary.success_when, summary.success_rate) == (when, when == "any")
    assert summary.success_rates == {"end": 0, "any": 1}
    assert {"any": "0.0% at the end", "end": "100.0% at any step"}[when] in Path("a/index.html").read_text()


def test_a_vector_environments_flag_counts_at_any_step_too():
    summary = run(lambda num_envs: gym.vector.SyncVectorEnv([Flagged] * num_envs), episodes=8, envs_per_worker=4)
    assert summary.success_rates == {"end": 0, "any": 1} and summary.success_rate == 1


@pytest.mark.parametrize("episodes", [5, 500])
def test_a_flag_that_means_still_alive_is_refused_until_the_step_is_given(episodes):
    options = {"episodes": episodes, "env_args": {"values": (True, True, False)}}
    with pytest.raises(rollcast.InputError, match=r"still alive.*--success-when end"):
        run(Flagged, out="a", **options)
    assert rollcast.open("a").summary.success_rate is None
    assert [run(Flagged, success_when=when, **options).success_rate for when in ("end", "any")] == [0, 1]


@pytest.mark.parametrize(
    ("value", "is_success"), [(True, 1), (1, 1), (np.float32(1), 1), (np.array([1]), 1), (0.5, 0), (-1, 0), (2, 0)]
)
def test_only_true_or_1_is_a_success(value, is_success):
    assert run(Flagged, episodes=2, env_args={"values": [0, value]}).success_rate == is_success


def test_the_flag_is_found_where_an_auto_reset_wrapper_left_it():
    env = lambda: habits.ResetsItself(Flagged(key="is_success", values=(False, True)))  # noqa: E731
    assert run(env, episodes=4).success_rate == 1


def test_a_number_as_text_is_a_return_to_reach():
    found = rows(run(Counter, episodes=30, success="10"))
    assert [row["success"] for row in found] == [row["return"] >= 10 for row in found]
    assert len({row["success"] for row in found}) == 2
