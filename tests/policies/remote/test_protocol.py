import tracemalloc

import msgpack
import numpy as np
import pytest

import rollcast
from rollcast.policies.remote import protocol
from rollcast.policies.remote.server import _SpacesKey


@pytest.mark.parametrize("part", [{}, [], [[]], msgpack.ExtType(1, b"a")])
def test_a_small_message_that_would_fill_the_memory_is_refused_early(part):
    data = msgpack.packb({"observation": [[part] * 1000] * 1000})
    tracemalloc.start()
    with pytest.raises(rollcast.InputError):
        protocol.unpack(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * len(data)


def test_an_image_as_nested_lists_still_unpacks():
    image = np.zeros((224, 224, 3), np.uint8).tolist()
    assert protocol.unpack(protocol.pack({"image": image})) == {"image": image}


def test_a_huge_space_with_a_short_description_is_refused():
    with pytest.raises(rollcast.InputError, match="far larger"):
        _SpacesKey.of([["Discrete", {"n": 2}], ["MultiBinary", {"n": 10**10}]])
