"""Pickles the user's code so that its tracebacks still show files, lines and source text."""

import io
import linecache
import marshal
import pickle
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Cloudpickle's own gives all code the file name "<dynamic-code>"."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # The lines go along, since a notebook's cell has no file, and another node lacks a script's.
            return _load_code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        return super().reducer_override(value)


def _load_code(data: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(data)
    if lines:
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)  # with no time, it is never dropped
    return code


def dumps_with_sources(value: Any) -> bytes:
    _Pickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return data.getvalue()
