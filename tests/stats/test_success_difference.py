import itertools

import numpy as np
import pytest
from scipy import stats

from rollcast.stats.intervals import paired, unpaired


@pytest.mark.parametrize("pairs", [1, 6, 20])
def test_the_paired_interval_agrees_with_mcnemars_exact_test(pairs):
    for gained, lost in itertools.product(range(pairs + 1), repeat=2):
        if 0 < gained + lost <= pairs:
            found = paired(gained, lost, pairs)
            assert found.p_value == pytest.approx(stats.binomtest(gained, gained + lost).pvalue)
            assert (found.low > 0 or found.high < 0) == (found.p_value < 0.05)
            assert -1 <= found.low <= found.difference <= found.high <= 1


def test_with_no_changed_pair_the_interval_is_that_of_the_share_of_changes():
    most = stats.binomtest(0, 50).proportion_ci().high
    assert paired(0, 0, 50) == pytest.approx((0, -most, most, 1))


@pytest.mark.parametrize(("gained", "lost", "pairs"), [(9, 2, 30), (3, 7, 200), (40, 0, 40), (900, 0, 5000)])
def test_the_paired_limits_are_those_of_a_simulation_of_their_definition(gained, lost, pairs):
    draw, changed = np.random.default_rng(0).beta, gained + lost
    gains = 2 * draw(gained, lost + 1, 10**6) - 1
    shape = (changed, pairs - changed + 1) if np.quantile(gains, 0.025) > 0 else (changed + 1, pairs - changed)
    expected = np.quantile(draw(*shape, 10**6) * gains, 0.025)
    assert paired(gained, lost, pairs).low == pytest.approx(expected, abs=1e-3)
    assert paired(lost, gained, pairs).high == -paired(gained, lost, pairs).low


@pytest.mark.parametrize("pairs", [5, 20])
def test_the_paired_interval_covers_at_any_rates(pairs):
    """Summed over every outcome, so with no simulation error."""
    outcomes = np.array([each for each in itertools.product(range(pairs + 1), repeat=2) if sum(each) <= pairs])
    _, low, high, _ = np.transpose([paired(*map(int, each), pairs) for each in outcomes])
    counts = np.column_stack([outcomes, pairs - outcomes.sum(1)])
    for gain, loss in itertools.product([0, 0.001, 0.02, 0.1, 0.3, 0.5, 0.9, 0.98, 1], repeat=2):
        if gain + loss <= 1:
            chances = stats.multinomial.pmf(counts, pairs, [gain, loss, max(0, 1 - gain - loss)])
            assert chances[(low <= gain - loss) & (gain - loss <= high)].sum() >= 0.95


def test_the_unpaired_interval_agrees_with_fishers_test_and_covers():
    counts = 7, 15
    outcomes = np.array(list(itertools.product(range(8), range(16))))
    found = [unpaired((int(a), 7), (int(b), 15)) for a, b in outcomes]
    for (a, b), each in zip(outcomes, found, strict=True):
        tails = [stats.fisher_exact([[a, 7 - a], [b, 15 - b]], side).pvalue for side in ("less", "greater")]
        assert each.p_value == pytest.approx(min(1, 2 * min(tails)))
        assert (each.low > 0 or each.high < 0) == (each.p_value < 0.05)
    _, low, high, _ = np.transpose(found)
    for rates in itertools.product([0, 0.01, 0.2, 0.5, 0.9, 1], repeat=2):
        chances, truth = stats.binom.pmf(outcomes, counts, rates).prod(1), rates[1] - rates[0]
        assert chances[(low <= truth) & (truth <= high)].sum() >= 0.95
