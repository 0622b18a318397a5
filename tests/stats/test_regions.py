import numpy as np
import pytest

from rollcast.data.variation import Variation
from rollcast.stats.regions import find_regions

UNIT = {"low": 0, "high": 1}


def clear_regions(rate, count, seed, keys="xy"):
    positions = Variation(dict.fromkeys(keys, UNIT)).positions(np.arange(count))
    succeeded = np.random.default_rng(seed).random(count) < rate(**positions)
    found = find_regions(positions, (), succeeded, np.arange(count), 0.5)
    return [{key: tuple(bound) for key, bound in each.bounds.items()} for each in found if each.is_clear]


def near(low=-np.inf, high=np.inf):
    return pytest.approx((low, high), abs=0.05)


PLANTED = {
    "an edge": (lambda x, y: np.where(x > 0.63, 0.1, 0.9), [{"x": near(low=0.63)}]),
    "a smooth edge": (lambda x, y: 1 / (1 + np.exp(25 * (0.4 - y))), [{"y": near(high=0.4)}]),
    "a corner": (lambda x, y: np.where((x > 0.6) & (y < 0.3), 0, 0.9), [{"x": near(low=0.6), "y": near(high=0.3)}]),
    "an island": (
        lambda x, y: np.where((abs(x - 0.5) < 0.15) & (abs(y - 0.4) < 0.2), 0, 0.95),
        [{"x": near(0.35, 0.65), "y": near(0.2, 0.6)}],
    ),
    "both ends": (
        lambda x, y: np.where(abs(x - 0.45) > 0.3, 0.05, 0.95),
        [{"x": near(low=0.75)}, {"x": near(high=0.15)}],
    ),
    "everywhere": (lambda x, y: 0.1, [{}]),
    "nowhere": (lambda x, y: 0.65, []),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_region_is_found_within_5_percent_of_its_edges(name):
    rate, expected = PLANTED[name]
    assert sum(clear_regions(rate, 512, seed) == expected for seed in range(20)) >= 18


def test_keys_that_do_not_matter_are_left_out():
    found = clear_regions(lambda c, e, **others: np.where((c > 0.5) & (e > 0.7), 0, 0.9), 1024, 0, "abcdefgh")
    assert found == [{"c": near(low=0.5), "e": near(low=0.7)}]


def test_a_rate_that_is_at_the_threshold_everywhere_seldom_gives_a_clear_region():
    assert sum(bool(clear_regions(lambda x, y: 0.5, 200, seed)) for seed in range(100)) <= 5


@pytest.mark.parametrize("count", [384, 1500])
def test_a_listed_value_at_the_threshold_is_not_counted_with_one_that_fails(count):
    positions = Variation({"mode": ["edge", "coin"], "x": UNIT}).positions(np.arange(count))
    rates, hits = np.where(positions["mode"] > 0.5, 0.5, positions["x"] < 0.7), 0
    for seed in range(20):
        succeeded = np.random.default_rng(seed).random(count) < rates
        found = [each.bounds for each in find_regions(positions, ["mode"], succeeded, np.arange(count) // 2, 0.5)]
        hits += {"mode": {0.25}, "x": near(low=0.7)} in found
    assert hits >= 18


def test_rounds_that_are_exactly_at_the_threshold_make_no_region():
    positions = Variation({"k": list(range(5)), "x": UNIT}).positions(np.arange(160))
    succeeded = ~((np.arange(160) % 5 == 3) & (positions["x"] > 0.9))
    regions = list(find_regions(positions, ["k"], succeeded, np.arange(160) // 5, 0.8))
    assert not any(each.is_clear and "k" not in each.bounds for each in regions)
