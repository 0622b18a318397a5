import socket

import numpy as np
import pytest

from rollcast.standalone import wire
from rollcast.standalone.errors import InputError


def sent(value, lenient=False):
    near, far = socket.socketpair()
    with near, far:
        encoder = wire.Encoder()
        encoder.send(near, encoder.encode(value, lenient))
        return wire.receive(far)


def test_values_keep_their_types():
    value = {
        "arrays": [
            np.arange(6, dtype=np.int16).reshape(2, 3).T,
            np.zeros((0, 3)),
            np.array(["a", "bc"]),
            np.array(2.0),
        ],
        "numbers": (np.float32(0.1), np.bool_(True), np.uint64(2**63), 2**70, float("inf"), float("nan"), 0.1),
        "keys": {1: b"\xff", (2, 3): None, wire.TAG: "text"},
    }
    assert repr(sent(value)) == repr(value)


def test_an_array_is_copied_before_the_simulator_can_reuse_it():
    near, far = socket.socketpair()
    with near, far:
        encoder, array = wire.Encoder(), np.zeros(3)
        encoded = encoder.encode(array)
        array += 1
        encoder.send(near, encoded)
        assert wire.receive(far).tolist() == [0, 0, 0]


def test_objects_are_refused_except_in_an_info():
    info = {"handle": object(), "kept": 1}
    info["itself"] = info
    assert sent(info, lenient=True) == {"handle": None, "kept": 1, "itself": None}
    with pytest.raises(InputError, match="cannot pass"):
        sent(info)
    with pytest.raises(ValueError, match="not accepted"):
        near, far = socket.socketpair()
        with near, far:
            wire.Encoder().send(near, {wire.TAG: ["array", 0, "O", [0]]})
            wire.receive(far)
