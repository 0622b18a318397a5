import numpy as np
import pytest

from rollcast.data.arrays import lookup, plain_values, widened


def test_every_name_that_is_recorded_can_be_looked_up():
    info = {"log": {"Episode/reward": 3.0, "Episode": {"length": 4}}, "by_id": {0: 1.5}, "a/b": [np.arange(2), "x"]}
    recorded = dict(plain_values(info, ""))
    assert len(recorded) == 6
    assert {path: lookup(info, path) for path in recorded} == recorded
    assert [lookup(info, path) for path in ("log/Episode/other", "by_id/1", "a/b/2", "a")] == [None] * 4


@pytest.mark.parametrize("order", [1, -1])
def test_records_with_a_narrow_and_a_wide_field_are_widened_whole(order):
    narrow, wide = (np.ones(2, [("choice", "i8"), ("torque", kind, 3)]) for kind in ("f4", "f8"))
    found = widened(*(narrow, wide)[::order])
    assert found.tobytes() == wide.tobytes()
