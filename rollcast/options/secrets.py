"""Arguments that are secrets. A run folder holds a placeholder for each, and a later command must be given it again."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollcast.errors import InputError

PLACEHOLDER = "<hidden>"
_LAST_WORDS = r"(?:api|secret|access|private)[_-]?key|token|password|secret"
NAME = rf"(?:\w*(?:[_.-]|(?-i:(?<=[a-z])(?=[A-Z]))))?(?:{_LAST_WORDS})"
SHORTEST_SCRUBBED = 6  # a shorter one would be found in any text
# In an address, and where one is typed after its name.
_IN_TEXT = re.compile(rf"(?i)(://[^/:@\s]*:)[^/@\s]+(?=@)|([?&]{NAME}=)[^&,\s]+")
_TYPED = re.compile(rf"(?is)(?<![^\W_])({NAME}[\"']?\s*[=:]).+")


def is_secret_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(NAME, name, re.IGNORECASE) is not None


def secrets_in(value: object) -> Iterator[tuple[str, Any]]:
    """Each one's name and value, at any depth of dicts and lists."""
    if isinstance(value, Mapping):
        yield from ((name, part) for name, part in value.items() if is_secret(name, part))
    for part in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        yield from secrets_in(part)


def is_secret(name: Any, value: Any) -> bool:
    """Also an address that holds a password. A number is one only under another name than a token's."""
    if isinstance(value, str):
        return bool(value and (value == PLACEHOLDER or is_secret_name(name) or _IN_TEXT.search(value)))
    if type(value) is int:
        return (
            len(f"{value % 10**20}") >= SHORTEST_SCRUBBED
            and is_secret_name(name)
            and not name.lower().endswith("token")
        )
    return isinstance(value, list | tuple) and is_secret_name(name) and any(isinstance(each, str) for each in value)


def _replaced(value: Any, new: Callable[[str, Any], Any]) -> Any:
    if not any(secrets_in(value)):
        return value
    if isinstance(value, Mapping):
        return {
            name: new(name, part) if is_secret(name, part) else _replaced(part, new) for name, part in value.items()
        }
    parts = [_replaced(part, new) for part in value]
    return tuple(parts) if isinstance(value, tuple) else parts


def without_secrets(value: object) -> Any:
    return _replaced(value, lambda name, text: PLACEHOLDER)


def with_secrets(stored: object, given: Mapping[str, object], flag: str) -> Any:
    """Fills each placeholder with the secret of that name. `flag` is the one that gives them."""
    filled = _replaced(stored, {**dict(secrets_in(given)), **given}.get)
    check_secrets_are_given(filled, flag)
    return filled


def check_secrets_are_given(value: object, flag: str) -> None:
    for name in (name for name, text in secrets_in(value) if text == PLACEHOLDER):
        raise InputError(f"The run's argument {name} is a secret, so it was not stored. Give it: {flag} {name}=...")


def address_without_secrets(address: str) -> str:
    return _IN_TEXT.sub(lambda found: (found[1] or found[2]) + PLACEHOLDER, address)


class Scrubber:
    """Takes a run's secrets out of text that may quote them, such as a traceback or a log."""

    def __init__(self, arguments: object = ()) -> None:
        found = (value if isinstance(value, list | tuple) else [value] for _, value in secrets_in(arguments))
        given = {text for values in found for text in map(str, values) if len(text) >= SHORTEST_SCRUBBED}
        texts = {form for text in given for form in (text, repr(text)[1:-1], json.dumps(text)[1:-1])}
        self._texts = sorted(texts, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, PLACEHOLDER)
        return address_without_secrets(text)

    def command(self, words: list[str]) -> list[str]:
        """The word after a flag such as --token goes too."""
        follows_flag = [False, *(word.startswith("-") and is_secret_name(word.lstrip("-")) for word in words)]
        return [
            PLACEHOLDER if is_value else _TYPED.sub(rf"\1{PLACEHOLDER}", self(word))
            for word, is_value in zip(words, follows_flag, strict=False)
        ]
