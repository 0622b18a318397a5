import numpy as np
import pytest
from gymnasium import spaces

import rollcast
from rollcast.data.layout import Layout
from rollcast.data.normaliser import Moments, Normaliser, vector_paths

LAYOUT = Layout(spaces.Dict(arm=spaces.Dict(q=spaces.Box(-99, 99, (1,))), eye=spaces.Box(0, 255, (8, 8, 3), np.uint8)))


def test_merged_moments_against_literal_numbers():
    merged = Moments.of(np.array([1.0, 3.0])).merged(Moments.of(np.array([5.0, 7.0, 9.0])))
    assert (merged.count, merged.mean, merged.variance) == (5, 5, pytest.approx(8))


def test_only_the_chosen_vectors_are_normalised_and_clipped():
    assert vector_paths(LAYOUT, True) == vector_paths(LAYOUT, "arm") == ["/arm/q"]
    news = {"/arm/q": Moments.of(np.array([[1.0], [5.0]])), "returns": Moments.of(np.array([0.0, 4.0]))}
    normaliser = Normaliser.blank(LAYOUT, ["/arm/q"], True, 0.99, False).merged(news)
    found = normaliser.observations(LAYOUT, {"arm": {"q": np.array([[7.0], [99.0]])}, "eye": "as it was"})
    assert (found["arm"]["q"].tolist(), found["eye"]) == ([[2], [10]], "as it was")
    assert normaliser.rewards(np.array([1.0, -50.0])) == pytest.approx([0.5, -10])
    for choice, message in (("/eye", "is an image"), ("/leg", "no Box")):
        with pytest.raises(rollcast.InputError, match=message):
            vector_paths(LAYOUT, choice)
