from pathlib import Path

import numpy as np
import pytest
from helpers import TOYS, cli, rows, run
from scipy import stats
from toys import Counter, Reaching, always_0, always_2, raising_on_most_seeds

import rollcast


class QuickToFail(Counter):
    """Half of all episodes fail at once, and the others succeed after a long time."""

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        self.length = 300 if self.key % 2 else 1
        return observation, info

    def info(self):
        return {"is_success": self.t == 300}


def test_an_error_is_a_failure_and_the_mean_says_what_it_is_over():
    summary = run(Reaching, raising_on_most_seeds, episodes=100, out="a")
    solved = sum(row["seed"] % 10 < 2 for row in rows(summary))
    assert (summary.success_rate, summary.errors) == (solved / 100, 100 - solved)
    assert summary.success_interval == pytest.approx(list(stats.binomtest(solved, 100).proportion_ci()))
    assert summary.mean_episodes == solved and set(summary["return"]["intervals"].values()) == {None}
    assert f"over {solved} of 100 episodes" in Path("a/index.html").read_text()


@pytest.mark.parametrize(("errors", "has_interval"), [(1, True), (2, False)])
def test_a_mean_keeps_its_interval_up_to_1_percent_of_errors(errors, has_interval):
    def policy(observation):
        assert observation[1] >= errors
        return 0

    summary = run(Counter, policy, cases=[{"seed": 0}], episodes=100)
    assert (summary.errors, bool(summary["return"]["intervals"]["mean"])) == (errors, has_interval)


def test_errors_pass_no_gate():
    common = (f"{TOYS}:Reaching", f"--policy={TOYS}:raising_on_most_seeds", "--episodes=50", "--workers=0", "--best=0")
    for gate in ("--min-success=0.9", "--min-return=0"):
        assert " of 50 episodes" in cli("run", *common, gate, status=1).stdout


def test_a_task_with_no_signal_is_left_out_of_the_pooled_rate():
    cases = [{"name": "reach", "env_args": {"reach": 10}}, {"name": "silent", "env": f"{TOYS}:Counter"}]
    summary = run(f"{TOYS}:Reaching", always_2, cases=cases, episodes=10)
    assert (summary.success_rate, summary.success_episodes, summary.groups[1]["success_rate"]) == (1, 10, None)


@pytest.mark.parametrize(("says_each_step", "rate"), [(False, 0.5), (True, 1)])
def test_a_case_that_only_times_out_has_failed_if_the_flag_is_set_only_at_an_end(says_each_step, rate):
    class Ending(Counter):
        def __init__(self, is_hard):
            super().__init__(length=3)
            self.is_hard = is_hard

        def info(self):
            is_silent = self.is_hard or not (says_each_step or self.t == 3)
            return {} if is_silent else {"is_success": self.t == 3 and self.key % 4 > 0}

    cases = [{"name": name, "env_args": {"is_hard": name == "hard"}} for name in ("easy", "hard")]
    summary = run(Ending, cases=cases, episodes=20)
    assert 0 < summary.groups[0]["success_rate"] < 1
    assert summary.success_rate == pytest.approx(rate * summary.groups[0]["success_rate"])


def test_different_policies_are_never_averaged():
    summary = run(Reaching, [always_0, always_2], episodes=10)
    assert (summary["return"]["mean"], summary.success_rate, summary.success_interval) == (None, None, None)
    assert all(group["return"]["mean"] for group in summary.groups)


def assert_counts_a_whole_prefix(summary):
    found = rows(summary)
    assert np.mean([row["success"] for row in found]) < 0.47  # what has ended is biased
    first = [row["success"] for row in found if row["episode"] < summary.success_episodes]
    assert len(first) == summary.success_episodes and summary.success_rate == (np.mean(first) if first else None)


@pytest.mark.parametrize("steps", [100, 400])
def test_fragments_and_make_vec_count_only_an_unbiased_part(steps):
    with rollcast.Rollout(QuickToFail, "random", workers=0, best=0) as rollout:
        list(rollout.fragments(steps, 32, count=1))
    envs = rollcast.make_vec(QuickToFail, 32, workers=0, best=0, out="a")
    envs.reset(seed=0)
    for _ in range(steps):
        envs.step(np.zeros(32, int))
    envs.close()
    for summary in (rollout.summary, rollcast.open("a").summary):
        assert_counts_a_whole_prefix(summary)
        assert (summary.success_rate is None) == (steps == 100)


def test_an_interrupted_run_has_no_estimate_from_its_short_episodes():
    with rollcast.Rollout(QuickToFail, "random", workers=0, best=0, envs_per_worker=64) as rollout:
        next(iter(rollout.episodes(10_000)))
    assert rollout.summary.episodes
    first = [row["success"] for row in rows(rollout.summary) if row["episode"] < rollout.summary.success_episodes]
    assert rollout.summary.success_episodes % 64 == 0 and len(first) == rollout.summary.success_episodes
