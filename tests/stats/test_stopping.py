import numpy as np
import pytest
import simulations as simulate

from rollcast.stats.stopping import Betting, block_ends, choose_best, settle


def test_the_blocks_of_stored_runs_never_change():
    assert list(block_ends(1, 200)) == [16, 32, 48, 64, 80, 100, 125, 156, 195, 200]
    assert list(block_ends(50, 13)) == [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 13]


def test_episodes_past_a_defeat_or_past_the_decision_change_nothing():
    values = simulate.successes(np.random.default_rng(3), [0.3, 0.9, 0.1, 0.6], 500)
    whole = choose_best(values, Betting(), 500)
    assert (whole.outcome, sorted(whole.defeats)) == ("winner", [0, 2, 3])
    used = [own[: whole.defeats.get(place, whole).rounds] for place, own in enumerate(values)]
    assert choose_best(used, Betting(), 500) == whole
    assert choose_best([each[: whole.rounds - 1] for each in used], Betting(), 500).outcome is None
    assert choose_best(values, Betting(), whole.rounds - 1).outcome is None


def test_a_threshold_is_settled_at_the_first_round_whose_interval_leaves_it_out():
    values = simulate.successes(np.random.default_rng(0), [0.7], 900)[0]
    for threshold, outcome in ((0.5, "above"), (0.9, "below"), (1, "below"), (0, "above")):
        found = settle(values, Betting(), 900, threshold, None)
        low, high = Betting().interval(values[: found.rounds])
        assert found.outcome == outcome and not low < threshold < high
        if found.rounds > 1:
            low, high = Betting().interval(values[: found.rounds - 1])
            assert low <= threshold <= high
    narrow = settle(values, Betting(), 900, None, 0.2)
    assert narrow.outcome == "narrow" and np.ptp(Betting().interval(values[: narrow.rounds])) <= 0.2
    assert settle(values, Betting(), 900, None, 0.01).outcome is None


@pytest.mark.slow
def test_error_rate_and_cost():
    assert simulate.false_winners(2, 0.5, trials=500) <= 0.06 < simulate.false_winners_by_peeking()
    pair, many = simulate.sixty_against_eighty(), simulate.twenty_checkpoints(trials=50)
    assert pair["used"] <= 80 and pair["right"] > 0.99
    assert pair["played"] - pair["used"] < 16  # the block in which the decision falls is played to its end
    assert many["share"] <= 1 / 3 and many["right"] > 0.95
