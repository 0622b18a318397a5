import numpy as np
import pytest

from rollcast.standalone.generators import set_state, take_state


@pytest.mark.parametrize("normals", [0, 1, 2, 701])
def test_the_quick_copy_of_numpys_state_is_exact(normals):
    reference = np.random.RandomState(3)
    np.random.seed(3)
    assert (np.random.normal(size=normals) == reference.normal(size=normals)).all()
    state = take_state(np.random)
    np.random.seed(4)
    np.random.normal()
    take_state(np.random)  # as when one stream gives way to another
    set_state(np.random, state)
    assert (np.random.normal(size=999) == reference.normal(size=999)).all()
