"""Arrays that are nested in dicts and tuples."""

from collections.abc import Mapping
from typing import Any


def each_array(function: Any, tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: each_array(function, part) for key, part in tree.items()}
    return tuple(each_array(function, part) for part in tree) if isinstance(tree, tuple) else function(tree)
