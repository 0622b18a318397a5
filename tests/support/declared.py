"""Holds real results to the types that they declare."""

import functools
import types
import typing

from rollcast.analysis.results import Result

hints_of = functools.cache(typing.get_type_hints)


def misfits(value, kind, path="result"):
    """The paths at which a value is not of its declared type."""
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is typing.Any:
        return []
    if origin in (typing.Union, types.UnionType):
        return min((misfits(value, each, path) for each in parts), key=lambda found: (bool(found), -len(str(found))))
    if origin is typing.Literal:
        return [] if value in parts else [path]
    if typing.is_typeddict(kind) or issubclass(origin, Result):
        return _misfit_keys(value, kind, path) if isinstance(value, dict) else [path]
    if not isinstance(value, {float: (int, float), list: (list, tuple)}.get(origin, origin)):
        return [path]
    items = value.items() if origin is dict else enumerate(value) if parts else ()
    return [found for key, each in items for found in misfits(each, parts[-1], f"{path}/{key}")]


def _misfit_keys(value, kind, path):
    hints = hints_of(kind)
    if typing.is_typeddict(kind):
        absent, unknown = kind.__required_keys__ - value.keys(), value.keys() - hints.keys()
    else:  # an absent key reads as None, and `return` can be no attribute
        value, absent, unknown = dict.fromkeys(hints) | value, (), value.keys() - hints.keys() - {"return"}
    wrong = (found for key in hints.keys() & value.keys() for found in misfits(value[key], hints[key], f"{path}/{key}"))
    return [*(f"{path}/{key}" for key in (*absent, *unknown)), *wrong]
