"""`{index}` in a case's values: the episode's index in its case. Also `{index+1}` and `{index:03}`."""

import re
from collections.abc import Mapping
from typing import Any

INDEX = re.compile(r"\{index\s*([+-]\s*\d{1,10})?(?::(0?\d{1,2})d?)?\}")


def uses_index(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(uses_index, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and INDEX.search(value) is not None


def fill(value: Any, index: int) -> Any:
    """The value for one episode. A text that is nothing but the placeholder becomes a number."""

    def number(match: re.Match[str]) -> int:
        return index + int((match[1] or "0").replace(" ", ""))

    if not uses_index(value):
        return value
    if isinstance(value, Mapping):
        return {key: fill(part, index) for key, part in value.items()}
    if isinstance(value, list):
        return [fill(part, index) for part in value]
    if (whole := INDEX.fullmatch(value)) and not whole[2]:
        return number(whole)
    return INDEX.sub(lambda match: format(number(match), match[2] or ""), value)
