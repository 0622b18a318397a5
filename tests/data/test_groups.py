import numpy as np

from rollcast.data.groups import episode_seeds, policy_generator


def test_no_seed_repeats_and_all_fit_32_bits():
    seeds = episode_seeds(0, "", np.arange(1_000_000))
    assert len(np.unique(seeds)) == 1_000_000
    assert seeds.min() >= 0 and seeds.max() < 2**32


def test_neighbouring_runs_and_cases_are_unrelated():
    first, *others = (episode_seeds(*key, np.arange(5000)) for key in [(0, ""), (1, ""), (0, "a")])
    for other in others:
        assert len(np.intersect1d(first, other)) < 3
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.05


def test_the_values_that_stored_runs_rely_on_stay():
    assert episode_seeds(0, "", np.arange(3)).tolist() == [1350307857, 1071538674, 2787512582]


def test_the_policy_does_not_share_the_environments_stream():
    assert policy_generator(5).random() != np.random.default_rng(5).random()
