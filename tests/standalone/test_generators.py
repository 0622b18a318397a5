import random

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


@pytest.mark.parametrize("normals", [0, 1, 2, 701])
def test_a_taken_state_of_random_goes_on_as_the_generator_would_have(normals):
    reference = random.Random(3)
    random.seed(3)
    assert [random.gauss() for _ in range(normals)] == [reference.gauss() for _ in range(normals)]
    state = take_state(random)
    random.seed(4)
    random.gauss()
    set_state(random, state)
    assert random.getstate() == reference.getstate()
