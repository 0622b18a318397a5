import numpy as np
import pytest
import simulations as simulate
from scipy import stats

from rollcast.stats.intervals import SeedScores


def sample(table, strata=None):
    return SeedScores(list(table.T), strata or range(table.shape[1]), np.random.default_rng(0))


@pytest.mark.parametrize("shape", [(1, 3), (3, 1), (5, 3), (10, 7)])
def test_the_aggregates_are_rliables(shape):
    from rliable import metrics

    x, y = np.random.default_rng(0).uniform(-0.2, 1.4, (2, *shape)).round(1)  # with ties
    for name in ("iqm", "mean", "median", "optimality_gap"):
        assert getattr(sample(x), name)()["value"] == pytest.approx(getattr(metrics, f"aggregate_{name}")(x))
    found = sample(x).probability_of_improvement(sample(y[:4]))
    assert found["value"] == pytest.approx(metrics.probability_of_improvement(x, y[:4]))
    assert found["interval"] is None  # a share needs ten seeds on each side
    assert [each["value"] for each in sample(x).profile(np.array([0, 0.5]))] == pytest.approx(
        [(x > 0).mean(), (x > 0.5).mean()]
    )


def test_the_intervals_are_t_intervals_from_scipys_stratified_bootstrap():
    table = np.random.default_rng(1).normal([0.1, 0.5, 0.9], 0.2, (10, 3))
    expected = stats.bootstrap(
        tuple(table.T),
        lambda *tasks, axis: stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis),
        method="percentile",
        rng=0,
    )
    interval = stats.t.interval(
        0.95, 9, stats.trim_mean(table.ravel(), 0.25), expected.standard_error * (10 / 9) ** 0.5
    )
    assert sample(table).iqm()["interval"] == pytest.approx(list(interval), abs=0.004)


def test_three_seeds_are_covered_95_times_in_100():
    found = simulate.bootstrap_coverage(3, trials=150)
    assert found.keys() == {"iqm", "mean", "median", "optimality_gap"} and min(found.values()) >= 0.94


def test_seeds_that_played_all_tasks_are_resampled_together():
    alike = np.repeat(np.random.default_rng(0).random((10, 1)), 16, axis=1)
    assert sample(alike, [0] * 16).mean() == sample(alike[:, :1]).mean()
    assert np.ptp(sample(alike).mean()["interval"]) < np.ptp(sample(alike[:, :1]).mean()["interval"]) / 3


def test_a_task_with_more_seeds_does_not_count_more():
    found = SeedScores([np.zeros(2), np.ones(10)], [0, 1], np.random.default_rng(0))
    assert (found.mean()["value"], found.iqm()["value"], found.optimality_gap()["value"]) == (0.5, 0.5, 0.5)
