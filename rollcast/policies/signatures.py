"""What a policy's functions accept."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any


def problem_calling(function: Any, /, *positional: Any, **keywords: Any) -> str:
    """Why these arguments do not fit, or nothing if they do."""
    try:
        inspect.signature(function).bind(*positional, **keywords)
    except TypeError as error:
        return str(error)
    except ValueError:  # a built-in that shows no signature
        pass
    return ""


def wants_info(function: Any) -> bool:
    """Whether it has a parameter named `info`, other than the observation's, that nothing has filled yet."""
    if "info" in getattr(function, "keywords", {}):
        return False
    try:
        return "info" in list(inspect.signature(function).parameters)[1:]
    except (TypeError, ValueError):
        return False


def wants_case(function: Any) -> bool:
    """Whether it needs a parameter named `case`, other than the observation's. One with a default is the user's own."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except (TypeError, ValueError):
        return False
    return any(each.name == "case" and each.default is each.empty for each in parameters)


def words_in(code: CodeType) -> Iterator[str]:
    """The attributes, globals and texts that some code names, and `case` if it has such a parameter."""
    yield from (*code.co_names, *{"case"}.intersection(code.co_varnames))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from words_in(constant)
        else:
            parts = constant if isinstance(constant, tuple | frozenset) else [constant]
            yield from (part for part in parts if isinstance(part, str))
