"""What counts as a success: which `info` keys and values say so, and at which step."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rollcast.data.arrays import lookup, plain_values
from rollcast.data.records import UNKNOWN, Array

SUCCESS_KEYS = ("is_success", "success")
ANY_STEP_KEY = "success"  # Meta-World, LIBERO and ManiSkill count it at any step
When = Literal["auto", "end", "any"]

# The bits of an episode's `success_flags`, which are stored. They say what its key showed, step by step.
WAS_TRUE, WAS_FALSE, BEGAN_TRUE, ENDED_TRUE = 1, 2, 4, 8
ANY_STEP_BY_DEFAULT = 16  # no --success-when was given, and it counts at any step because of its key
LOST_ITS_START = ANY_STEP_BY_DEFAULT | BEGAN_TRUE | WAS_FALSE

NEARLY_ALL = 0.9
STILL_ALIVE = (
    'In {where}, info["success"] is true from the first step in {began:,} of {episodes:,} episodes, and later turns '
    'false in {lost:,}. It seems to mean "still alive", so counting it at any step would count those as successes. '
    "Run with --success-when end to count it at the last step, or with --success-when any."
)
_PLAIN_NUMBERS = {bool, int, float, np.bool_, np.int64, np.float32, np.float64}


@dataclass(frozen=True)
class SuccessRule:
    """Reads success from `info`. A run with another kind of rule has no keys."""

    keys: tuple[str, ...] = SUCCESS_KEYS
    when: When = "auto"
    counts_any_nonzero: bool = False  # as in runs of the first rules

    @functools.cached_property
    def top_keys(self) -> frozenset[str]:
        """An `info` with none of these says nothing of success."""
        return frozenset(part for key in self.keys for part in (key, key.strip("/").split("/")[0]))

    def is_true(self, value: object) -> bool:
        return bool(value if self.counts_any_nonzero else value == 1)

    def read(self, info: Mapping[str, Any], team: Sequence[str] = ()) -> tuple[int, str]:
        """Gives 1, 0 or UNKNOWN, and the key. A team succeeds if each of its agents that has played says so."""
        own = [self.read(info[agent]) for agent in team if agent in info]
        if own and max(own)[0] != UNKNOWN:
            return int(min(own)[0] == 1), max(own)[1]
        for key in self.keys:
            found = info.get(key)
            if type(found) in _PLAIN_NUMBERS and found == found:
                return int(self.is_true(found)), key
            if (found := lookup(info, key)) is not None:
                values = [value for _, value in plain_values(found, "") if not isinstance(value, str)]
                return int(all(map(self.is_true, values))) if values else UNKNOWN, key
        return UNKNOWN, ""

    def after_step(self, flags: int, said: int, key: str) -> int:
        """An episode's flags, after a step for which `read` gave this."""
        if said == UNKNOWN:
            return flags
        if not flags:
            flags = ANY_STEP_BY_DEFAULT * (self.when == "auto" and self.keys == SUCCESS_KEYS) | BEGAN_TRUE * said
        if key != ANY_STEP_KEY:
            flags &= ~ANY_STEP_BY_DEFAULT
        return flags | (WAS_TRUE if said else WAS_FALSE)

    def note_step(
        self, flags: dict[int, int], infos: Sequence[Mapping[str, Any]], slots: Iterable[int], team: Sequence[str]
    ) -> None:
        """Brings the flags of these slots' episodes up to their latest infos."""
        lacks_signal, known = self.top_keys.isdisjoint, self._known_flags
        first_key, last_key = (self.keys[0], self.keys[-1]) if self.keys else ("", "")
        for slot in slots:
            if not (info := infos[slot]):
                continue
            before = flags.get(slot, 0)
            value = info.get(key := first_key if first_key in info else last_key)
            is_plain = type(value) in _PLAIN_NUMBERS and not team
            if is_plain and (after := known.get((before, key, value))):
                flags[slot] = after
            elif not lacks_signal(info):
                flags[slot] = self.after_step(before, *self.read(info, team))
                if is_plain and value in (0, 1):
                    known[before, key, value] = flags[slot]

    @functools.cached_property
    def _known_flags(self) -> dict[tuple[int, str, object], int]:
        """A cache of what `after_step` gave for an episode's flags, a key and its value."""
        return {}

    def at_end(self, flags: int, said: int, key: str) -> tuple[int, int]:
        """An episode's success and its flags, from what `read` gave for its last step."""
        flags = self.after_step(flags, said, key) | ENDED_TRUE * (said == 1)
        counts_any_step = flags & ANY_STEP_BY_DEFAULT or (flags and self.when == "any")
        return int(bool(flags & WAS_TRUE)) if counts_any_step else said, flags


def means_still_alive(episodes: int, began: int, lost: int) -> bool:
    """Of a group's episodes, so many began with the key true, and so many of those lost it again."""
    return bool(lost) and began >= NEARLY_ALL * episodes


def has_lost_its_start(table: Array) -> bool:
    """Whether any of these episodes could show that."""
    return bool((table["success_flags"] & LOST_ITS_START == LOST_ITS_START).any())
