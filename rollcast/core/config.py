"""The base of the small configs. Each field is a keyword of `rollcast.run`, and carries all that is known of it."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, Literal, Self

from rollcast.core.checks import one_of, real_number, whole_number
from rollcast.core.errors import InputError, suggest

Check = Callable[[str, Any], Any]  # takes the keyword and its value, and gives the value to keep
# fixed: a resumed run must have the same value. inherited: it keeps the stored one, unless given another.
# incidental: it says where or how a run was carried out, and not what was played.
Tag = Literal["fixed", "inherited", "incidental", "needs policy"]


def option(default: Any, check: Check | None = None, *tags: Tag, plain: Callable[[Any], Any] | None = None) -> Any:
    """A config's field. `plain` turns its value into a stand-in that is safe for JSON and for other processes."""
    metadata = {"check": check, "tags": tags, "plain": plain}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Config:
    """Checks each of its fields when it is made."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value, check = getattr(self, each.name), each.metadata["check"]
            if check and not (value is None and each.default is None):
                object.__setattr__(self, each.name, check(each.name, value))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        check_keywords(keywords, fields(cls))
        return cls(**keywords)

    def plain(self) -> Self:
        """A copy with none of the user's objects, fit for any process and for JSON."""
        changed = (each for each in fields(self) if each.metadata["plain"])
        return replace(self, **{each.name: each.metadata["plain"](getattr(self, each.name)) for each in changed})


def check_keywords(keywords: Iterable[str], options: Iterable[Field[Any]]) -> None:
    known = [each.name for each in options]
    for name in keywords:
        if name not in known:
            raise InputError(f"There is no option {name!r}.{suggest(name, known)}")


def whole(low: int, high: int) -> Check:
    return functools.partial(whole_number, low=low, high=high)


def at_least(low: float) -> Check:
    def check(name: str, value: Any) -> Any:
        real_number(name, value, low)
        return value

    return check


def choice(choices: Collection[str]) -> Check:
    def check(name: str, value: Any) -> Any:
        one_of(name, value, choices)
        return value

    return check


def mapping(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict, not {value!r}.")
    return value


def emptied(value: Any) -> Any:
    return {} if isinstance(value, Mapping) else ()
