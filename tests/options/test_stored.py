import json

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import run
from toys import Counter

import rollcast
from rollcast.options.stored import as_json, as_typed_json, from_typed_json, is_nameless


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros, jnp.zeros])
def test_only_a_small_array_is_stored(zeros):
    assert as_json(zeros(2)) == [0, 0]
    assert is_nameless(as_json(zeros((300, 300))))


@pytest.mark.parametrize("value", [float("inf"), (0, float("-inf")), np.float32([1, "inf"])], ids=repr)
def test_an_infinite_value_comes_back(value):
    assert repr(from_typed_json(json.loads(json.dumps(as_typed_json(value), allow_nan=False)))) == repr(value)


class Limited(Counter):
    def __init__(self, limit=0, dtype=None, render_mode=None):
        super().__init__(length=2, render_mode=render_mode)


def test_a_run_with_an_infinite_argument_verifies_and_a_type_is_an_argument_too():
    summary = run(f"{__file__}:Limited", episodes=2, env_args={"limit": float("inf")})
    assert rollcast.verify(summary.folder, workers=0, trust_code=True).differing == []
    assert run(Limited, episodes=2, env_args={"dtype": np.float32}).episodes == 2
