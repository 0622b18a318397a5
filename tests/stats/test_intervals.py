import numpy as np
import pytest
import simulations as simulate
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rollcast.stats.intervals import describe, difference_interval, rate_interval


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
        assert rate_interval(successes, n) == pytest.approx(
            list(stats.binomtest(successes, n).proportion_ci(method="exact"))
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


@pytest.mark.parametrize("count", [1, 10, 20, 100])
def test_rate_intervals_cover_every_true_rate(count):
    assert simulate.lowest_rate_coverage(count) >= 0.95


def test_one_episode_has_estimates_and_no_intervals():
    found = describe(np.array([2.0]))
    assert (found["mean"], found["iqm"], set(found["intervals"].values())) == (2, 2, {None})


NUMBERS = st.floats(-1e50, 1e50)


@st.composite
def degenerate_samples(draw):
    """One value many times over, with perhaps a few that are a last bit away, or far away."""
    value = draw(NUMBERS)
    odd = draw(st.lists(st.just(np.nextafter(value, np.inf)) | NUMBERS, max_size=3))
    return np.array([value] * draw(st.integers(1, 60)) + odd)


@pytest.mark.parametrize("n", [1, 2, 6, 20, 1000])
def test_equal_values_give_that_value_and_no_interval(n):
    for value in np.linspace(-7, 3, 100).tolist():
        found = describe(np.full(n, value))
        assert [found[name] for name in ("mean", "median", "iqm", "min", "max", "std")] == [value] * 5 + [0]
        assert set(found["intervals"].values()) == {None}


@given(degenerate_samples())
def test_every_interval_is_finite_and_holds_its_estimate(values):
    found = describe(values)
    for name, interval in found["intervals"].items():
        assert interval is None or (np.isfinite(interval).all() and interval[0] <= found[name] <= interval[1]), name
        assert name == "std" or values.min() <= found[name] <= values.max()


@given(degenerate_samples(), degenerate_samples())
def test_the_interval_of_a_difference_is_finite_and_holds_it(first, second):
    if interval := difference_interval(first, second):
        assert np.isfinite(interval).all()
        assert interval[0] <= describe(second)["mean"] - describe(first)["mean"] <= interval[1]


@given(st.integers(1, 10**9), st.sampled_from([0, 1]), st.booleans())
def test_rate_intervals_hold_rates_at_the_edges(n, few, flipped):
    successes = n - few if flipped else few
    low, high = rate_interval(successes, n)
    assert 0 <= low <= successes / n <= high <= 1 and low < high
