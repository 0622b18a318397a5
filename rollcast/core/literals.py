"""Values that users type on the command line."""

import ast
import contextlib
import json
from typing import Any


def literal(text: str) -> Any:
    """A number, truth value, list or dict where the text reads as one; otherwise the text."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    return text
