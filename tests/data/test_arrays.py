import numpy as np

from rollcast.data.arrays import lookup, plain_values


def test_every_name_that_is_recorded_can_be_looked_up():
    info = {"log": {"Episode/reward": 3.0, "Episode": {"length": 4}}, "by_id": {0: 1.5}, "a/b": [np.arange(2), "x"]}
    recorded = dict(plain_values(info, ""))
    assert len(recorded) == 6
    assert {path: lookup(info, path) for path in recorded} == recorded
    assert [lookup(info, path) for path in ("log/Episode/other", "by_id/1", "a/b/2", "a")] == [None] * 4
