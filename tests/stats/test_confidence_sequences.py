import math

import numpy as np
import pytest
import simulations as simulate

from rollcast.stats.stopping import STAKES, WEIGHTS, Betting, as_rounds, p_value


def test_the_evidence_is_the_capital_of_a_plain_loop_of_bets():
    values, capitals = np.random.default_rng(0).uniform(2, 10, (30, 2)), np.ones(len(STAKES))
    for value in values.ravel():
        capitals *= 1 + STAKES * (value - 5) / (5 - 2)
    assert Betting(2, 10).log_evidence(values, 5)[-1] == pytest.approx(math.log(capitals @ WEIGHTS))
    assert WEIGHTS.sum() == pytest.approx(1)


def test_an_interval_ends_where_the_evidence_is_just_enough():
    method, values = Betting(), np.random.default_rng(1).beta(2, 5, (80, 3))
    low, high = method.interval(values)
    assert low < values.mean() < high
    assert [p_value(method, values, limit) for limit in (low, high)] == pytest.approx([0.05, 0.05], rel=1e-4)


def test_intervals_at_the_extremes():
    assert Betting().interval(np.ones((1, 1)))[0] < 0.03
    (low, high), mirrored = Betting().interval(np.zeros((100, 1))), Betting().interval(np.ones((100, 1)))
    assert low == 0 and 0.036 < high < 0.07 and mirrored == pytest.approx([1 - high, 1])  # 0.036 is Clopper-Pearson's


def test_a_missing_episode_is_no_bet():
    table = as_rounds(np.array([1.0, 1, 0]), np.array([0, 5, 5]), np.array([3, 3, 7]))
    assert np.array_equal(table, [[1, np.nan], [1, 0]], equal_nan=True)
    assert Betting().log_evidence(table, 0.4)[-1] == pytest.approx(Betting().log_evidence(np.c_[[1, 1, 0]], 0.4)[-1])


def test_cases_with_unequal_rates_or_shared_seeds_keep_their_coverage():
    unequal = (rng.random((100, 4)) < [0, 0.1, 0.9, 1] for rng in simulate.generators(300))
    assert np.mean([simulate.always_covers(Betting(), each, 0.5) for each in unequal]) >= 0.94
    copies = [np.repeat(rng.random((100, 1)) < 0.5, 10, axis=1) for rng in simulate.generators(300)]
    apart, together = (
        np.mean([simulate.always_covers(Betting(shared_seeds=shared), each, 0.5) for each in copies])
        for shared in (False, True)
    )
    assert apart < 0.5 and together >= 0.94


@pytest.mark.slow
def test_coverage_at_every_round():
    assert min(map(simulate.anytime_coverage, (0.01, 0.5, 0.99))) >= 0.94
    assert simulate.anytime_paired_coverage((0.97, 0.99)) >= 0.94
    assert simulate.false_winners_by_return(200) <= 0.05
