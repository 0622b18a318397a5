"""Which parts of its task an episode passed, as the bits that are stored with it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollcast.data.records import UNKNOWN, Array
from rollcast.data.success import SuccessRule
from rollcast.options.readers import MOST_MILESTONES

# Bit n says that milestone n was ever true, and bit SEEN + n that `info` ever had its key.
SEEN = MOST_MILESTONES
PASSED = (1 << SEEN) - 1
RECORDED = "milestone/"


class _MilestoneRule(SuccessRule):
    """A key is read as a success signal is, but may also count something, such as the objects that are in place."""

    def is_true(self, value: Any) -> bool:
        return bool(value >= 1 and value % 1 == 0)


class Milestones:
    """Follows the episodes in play."""

    def __init__(self, names: Sequence[str], team: Sequence[str], width: int) -> None:
        self._names, self._team, self.bits = names, team, [0] * width
        self._rules = [_MilestoneRule((name,)) for name in names]
        self.top_keys = {key for rule in self._rules for key in rule.top_keys}

    def begin(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.bits[slot] = 0

    def add(self, infos: Sequence[Mapping[str, Any]], slots: Iterable[int]) -> None:
        for slot in slots:
            info = infos[slot]
            for place, rule in enumerate(self._rules if info else ()):
                if not self.bits[slot] >> place & 1 and (said := rule.read(info, self._team)[0]) != UNKNOWN:
                    self.bits[slot] |= said << place | 1 << SEEN + place

    def values(self, slot: int) -> dict[str, bool]:
        """As they are recorded."""
        return {RECORDED + name: bool(self.bits[slot] >> place & 1) for place, name in enumerate(self._names)}


def passed(bits: Array, place: int) -> Array:
    return (bits >> place & 1).astype(bool)


def was_seen(bits: Array, place: int) -> bool:
    return bool(passed(bits, SEEN + place).any())


def kind_of_failure(row: Mapping[str, Any]) -> dict[str, str]:
    """For a video's entry: `passed` is the last milestone that a failure passed, or "no milestone"."""
    own = {key.removeprefix(RECORDED): each for key, each in (row["info"] or {}).items() if key.startswith(RECORDED)}
    last = next((name for name in reversed(own) if own[name]), "no milestone")
    return {"passed": last} if own and not row["success"] else {}


def furthest(bits: Array) -> Array:
    """The last milestone that each episode passed, counted from 1; or 0."""
    places: Array = np.frexp(bits & PASSED)[1]
    return places
