import numpy as np
import pytest
from scipy import stats

from rollcast.core.statistics import describe, difference_interval, wilson_interval


@pytest.mark.parametrize("n", [10, 37, 1000])
def test_the_numbers_agree_with_scipy_and_rliable(n):
    from rliable import metrics

    values, other = np.random.default_rng(n).gamma(2, 30, (2, n))
    found = describe(values)
    assert found["iqm"] == pytest.approx(metrics.aggregate_iqm(values[:, None]))
    assert found["mean"] == pytest.approx(metrics.aggregate_mean(values[:, None]))
    assert found["median"] == pytest.approx(metrics.aggregate_median(values[None]))
    assert found["intervals"]["mean"] == pytest.approx(list(stats.ttest_1samp(values, 0).confidence_interval()))
    assert found["intervals"]["median"] == list(stats.quantile_test(values).confidence_interval())
    welch = stats.ttest_ind(other[3:], values, equal_var=False).confidence_interval()
    assert difference_interval(values, other[3:]) == pytest.approx(list(welch))
    for successes in (0, 3, n):
        assert wilson_interval(successes, n) == pytest.approx(
            list(stats.binomtest(successes, n).proportion_ci(method="wilson"))
        )


@pytest.mark.parametrize(
    "law", [stats.norm(5, 2), stats.gamma(2), stats.beta(0.4, 0.3)], ids=["normal", "skewed", "two peaks"]
)
def test_intervals_cover_the_truth_about_95_times_in_100(law):
    truth = {"mean": law.mean(), "std": law.std(), "median": law.median()}
    truth["iqm"] = law.expect(lb=law.ppf(0.25), ub=law.ppf(0.75), conditional=True)
    found = [describe(sample)["intervals"] for sample in law.rvs((1500, 100), random_state=0)]
    for name, value in truth.items():
        assert 0.92 <= np.mean([each[name][0] <= value <= each[name][1] for each in found]) <= 0.99, name


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.9])
def test_wilson_intervals_cover(rate):
    intervals = [wilson_interval(k, 60) for k in np.random.default_rng(0).binomial(60, rate, 3000)]
    assert 0.92 <= np.mean([low <= rate <= high for low, high in intervals]) <= 0.98


def test_one_episode_has_estimates_and_no_intervals():
    found = describe(np.array([2.0]))
    assert (found["mean"], found["iqm"], set(found["intervals"].values())) == (2, 2, {None})
