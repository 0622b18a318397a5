"""Which parts of a policy its copies share."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from rollcast.policies import copying


@pytest.mark.parametrize(("readings", "is_shared"), [([0, 1], False), ([0, 1, 1, 2], True)])
def test_a_librarys_object_is_shared_only_if_copying_it_is_slow_again(monkeypatch, readings, is_shared):
    clock = itertools.chain(readings, itertools.repeat(readings[-1]))
    monkeypatch.setattr(copying, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    policy = SimpleNamespace(rng=np.random.default_rng(0))
    assert (copying.Copier(policy).copy().rng is policy.rng) == is_shared
