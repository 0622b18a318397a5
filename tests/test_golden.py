"""Every way of sampling gives what releases gave. 483ca9d and e544a6b wrote the golden files: never remake one."""

import json

import numpy as np
import pytest
from helpers import ROOT
from scenarios import ONE_WORKER_SCENARIOS, SCENARIOS

GOLDEN = {
    name: result
    for path in ROOT.glob("tests/stored/golden*.json")
    for name, result in json.loads(path.read_text()).items()
}


def assert_same(found, expected, where):
    """Normalised values may differ in their last bits from one processor to another."""
    if isinstance(expected, dict | list):
        assert len(found) == len(expected), where
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(found[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, float) and "weights" in where:
        assert np.isclose(found, expected, rtol=1e-5, atol=1e-6), where
    else:
        assert found == expected, where


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SCENARIOS)
def test_results_are_the_released_ones(name, workers):
    assert_same(SCENARIOS[name](workers), GOLDEN[name], name)


@pytest.mark.parametrize("name", ONE_WORKER_SCENARIOS)
def test_results_of_one_worker_are_the_released_ones(name):
    assert_same(ONE_WORKER_SCENARIOS[name](0), GOLDEN[name], name)
