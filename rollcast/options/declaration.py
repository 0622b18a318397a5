"""How an option is declared. Its flag, its help, its typed keyword and its row in the manual all follow from that."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from rollcast.errors import InputError, suggest
from rollcast.options.checks import flag, one_of, truth_value

Check = Callable[[str, Any], object]  # takes the keyword and the user's value, and gives the value to keep
Tag = Literal[
    "fixed",  # a resumed run must have the same value
    "inherited",  # a resumed run keeps the stored value, unless it is given another
    "incidental",  # it says where or how a run was carried out, and not what was played
    "needs policy",  # make_vec refuses it, since there the caller chooses the actions and the resets
    "run only",  # for the command and for `rollcast.run`, and not for a Rollout
    "rollout only",
    "python only",  # it has no flag
    "common",  # --help lists it first
]


@dataclass(frozen=True)
class Option:
    """All that is known of one option."""

    default: object
    metavar: str  # what follows the flag. A switch has none
    help: str
    check: Check | None
    tags: tuple[Tag, ...]
    own_flag: str
    shown_default: str
    needs: str
    takes: str
    plain: Callable[[Any], object] | None
    # From its field:
    name: str = ""
    kind: object = None

    @property
    def flag(self) -> str:
        return self.own_flag or flag(self.name)

    @property
    def description(self) -> str:
        """For the keyword, which is read apart from the flags."""
        return self.help + (f" Default: {self.default_text}." if self.default_text else "")

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def default_text(self) -> str:
        return self.shown_default or (str(self.default) if self.default else "")

    def checked(self, value: object) -> object:
        """Text is read as it would be after the flag."""
        if value is None and self.default is None:
            return None
        if self.choices:
            one_of(self.name, value, self.choices)
        check = self.check or (None if self.metavar else truth_value)
        return check(self.name, value) if check else value


def option(
    default: object,
    metavar: str,
    help_text: str,
    check: Check | None = None,
    *tags: Tag,
    flag: str = "",
    shown_default: str = "",
    needs: str = "",
    takes: str = "",
    plain: Callable[[Any], object] | None = None,
) -> Any:
    """Declares a field of a Config. The field's type says how its flag is read, and a Literal gives its choices.

    Args:
        default: If it is a tuple or a dict, the flag can be repeated.
        metavar: What follows the flag in the help. Empty for a switch.
        help_text: One or two sentences, for the help, the keyword and the manual.
        check: Refuses a bad value, and gives the value to keep.
        tags: What a resume does with it, and who takes it.
        flag: Where that is not the field's name with hyphens.
        shown_default: Where the default's value does not say enough.
        needs: Another option, without which this one does nothing.
        takes: The keyword's type, where the user may give more forms than the field holds.
        plain: Turns a value into a stand-in that is safe for JSON and for other processes.
    """
    metadata = {"option": Option(default, metavar, help_text, check, tags, flag, shown_default, needs, takes, plain)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Config:
    """Some options that belong together. It checks each of them when it is made."""

    heading: ClassVar[str]  # in the help and in the manual
    options: ClassVar[list[Option]]

    def __post_init__(self) -> None:
        for each in self.options:
            object.__setattr__(self, each.name, each.checked(getattr(self, each.name)))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object]) -> Self:
        check_keywords(keywords, [each.name for each in cls.options])
        return cls(**keywords)

    def plain(self) -> Self:
        """A copy with none of the user's objects, fit for any process and for JSON."""
        changes: dict[str, Any] = {
            each.name: each.plain(getattr(self, each.name)) for each in self.options if each.plain
        }
        return replace(self, **changes)


def declared_options(config: type[Config]) -> list[Option]:
    return [replace(each.metadata["option"], name=each.name, kind=each.type) for each in fields(config)]


def check_keywords(keywords: Iterable[str], known: Collection[str]) -> None:
    for name in keywords:
        if name not in known:
            raise InputError(f"There is no option {name!r}.{suggest(name, known)}")
