import ast
import gc
from pathlib import Path

import toys

from rollcast import usercode
from rollcast.digests import path_checksum


class ParsesWhenCollected:
    """Like an object that logs a traceback in its finalizer. Each leaves another behind."""

    goes_on = True

    def __init__(self):
        self.cycle = self

    def __del__(self):
        ast.parse("1")
        if self.goes_on:
            ParsesWhenCollected()


def test_code_has_the_same_checksum_while_finalizers_parse(monkeypatch):
    def checksums():
        return usercode.checksum(toys.Counter), path_checksum(Path(toys.__file__))

    expected = checksums()
    ParsesWhenCollected()
    try:
        assert checksums() == expected
    finally:
        monkeypatch.setattr(ParsesWhenCollected, "goes_on", False)
        gc.collect()


def test_an_attribute_named_state_dict_need_not_be_a_method():
    env = toys.Counter()
    env.state_dict = {"steps": 0}
    assert usercode.checksum(env) == usercode.checksum(toys.Counter)
