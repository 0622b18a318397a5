"""Which of a run's episodes its estimates count, and which of those count as failures. Every reader asks here."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from rollcast.core.groups import Group
from rollcast.core.jobs import UNLIMITED
from rollcast.core.records import UNKNOWN, Array
from rollcast.core.storable import stored_settings
from rollcast.core.success import (
    ANY_STEP_BY_DEFAULT,
    BEGAN_TRUE,
    LOST_ITS_START,
    STILL_ALIVE,
    WAS_FALSE,
    When,
    has_lost_its_start,
    means_still_alive,
)
from rollcast.recording.ledger import Ledger


def is_error(played: Array) -> Array:
    errors: Array = played["length"] == 0
    return errors


def split_by_group(played: Array) -> dict[int, Array]:
    ordered = played[np.argsort(played["group"], kind="stable")]
    numbers, starts = np.unique(ordered["group"], return_index=True)
    return defaultdict(lambda: played[:0], zip(numbers.tolist(), np.split(ordered, starts[1:]), strict=False))


def groups_with_signal(played: Array, groups: Collection[Group], settings: Mapping[str, Any]) -> set[int]:
    """The groups that have a success rate. In those, an error or an episode with no signal is a failure.

    Some environments set the key only when they succeed. So a group that never had it still has a rate if its task had
    it with another policy, or if its environment had it and never set it to false.
    """
    if not isinstance(settings["success"], str | None):  # a return to reach
        return {group.number for group in groups}
    said_no = (played["success"] == 0) | (played["success_flags"] & WAS_FALSE != 0)
    signalling, denying, finished = (
        set(np.unique(played["group"][chosen]).tolist())
        for chosen in (played["success"] != UNKNOWN, said_no, ~is_error(played))
    )
    tasks = {(group.env, group.case) for group in groups if group.number in signalling}
    quiet_envs = {env for env, _ in tasks} - {group.env for group in groups if group.number in denying}
    finished_tasks = {(group.env, group.case) for group in groups if group.number in finished}
    return {
        group.number
        for group in groups
        if (group.env, group.case) in tasks
        or group.env in quiet_envs
        or (tasks and (group.env, group.case) not in finished_tasks)
    }


def unbroken_count(numbers: Array, start: int) -> int:
    """How many of these sorted numbers follow on from `start` with no gap. Behind a gap, short episodes abound."""
    return int((numbers == start + np.arange(len(numbers))).sum())


def refusal_of(ledger: Ledger, description: Mapping[str, Any], may_be_ambiguous: bool, least_episodes: int = 1) -> str:
    """Why the run has no results, if it was refused after it had begun to record, or must be."""
    if description.get("refusal") or not may_be_ambiguous:
        return str(description.get("refusal") or "")
    for number, counts in ledger.count_flags(ANY_STEP_BY_DEFAULT | BEGAN_TRUE, LOST_ITS_START).items():
        episodes, began, lost = counts
        if episodes >= least_episodes and means_still_alive(episodes, began, lost):
            group = ledger.groups()[number]
            where = f"the case {group.case!r}" if group.case else group.env
            return STILL_ALIVE.format(where=where, episodes=episodes, began=began, lost=lost)
    return ""


class Counting:
    """A run's episodes as PLAYED, with errors and missing signals as failures, and the part of them that is unbiased.

    Short episodes end first. So while a group is unfinished, only its first whole batches of episodes count.
    """

    def __init__(
        self, ledger: Ledger, description: Mapping[str, Any], start: int = 0, below_index: int = UNLIMITED
    ) -> None:
        """It reads only the episodes numbered from `start` on, and only the first `below_index` of each group."""
        self.groups, self.played = ledger.groups(), ledger.played(start, below_index)
        self.refusal = refusal_of(ledger, description, may_be_ambiguous=has_lost_its_start(self.played))
        self.with_signal = groups_with_signal(self.played, self.groups.values(), stored_settings(description))
        has_rate = np.isin(self.played["group"], list(self.with_signal))
        self.played["success"][has_rate & (self.played["success"] == UNKNOWN)] = 0
        self.by_group = split_by_group(self.played)
        planned = Counter[int]()
        for span in ledger.spans():
            planned[span.group] += span.count
        goal = description.get("goal", {})
        lacks_steps = (goal.get("steps") or 0) > self.played["length"].sum()
        if (goal.get("episodes") or lacks_steps) and not has_stopped_early(description):
            for group in (group for group in self.groups.values() if not group.name):
                planned[group.number] = min(goal["episodes"] or UNLIMITED, group.width)
        self._planned = {number: min(planned[number], below_index) for number in self.groups}
        self._absent = set(description.get("absent_groups", ()))  # their checkpoints were gone at a resume
        self.unfinishable: dict[str, None] = {}  # the labels of those that were only partly played
        self._unbiased = {number: self._unbiased_indices(group) for number, group in self.groups.items()}

    def _unbiased_indices(self, group: Group) -> range:
        """If the weights changed on the way, only the episodes that began with the last ones are of one policy."""
        own, start = self.by_group[group.number], 0
        if self.refusal or not len(own):
            return range(0)
        latest = own["last_version"].max()
        if (earlier := own[~is_error(own) & (own["first_version"] < latest)]).size:
            start = int(earlier["index"].max()) + 1
        indices = np.sort(own["index"][own["index"] >= start])
        count = unbroken_count(indices, start)
        is_whole = count == len(indices) and start + count >= self._planned[group.number]
        if group.name in self._absent and not is_whole:
            self.unfinishable[group.policy_label] = None
            return range(0)
        return range(start, start + (count if is_whole else count - count % group.width))

    def of(self, groups: Collection[Group]) -> Array:
        """All the episodes of some groups."""
        if len(groups) == len(self.groups):
            return self.played
        return np.concatenate([self.played[:0], *(self.by_group[group.number] for group in groups)])

    def counted(self, groups: Collection[Group]) -> Array:
        """The episodes that an estimate over some groups uses. Different policies have none together.

        Each case gets the same share of its episodes, so that one which finishes sooner weighs no more.
        """
        groups = [group for group in groups if self._planned[group.number] or len(self.by_group[group.number])]
        if len({policy_of(group) for group in groups}) != 1:
            return self.played[:0]
        unbiased = [self._unbiased[group.number] for group in groups]
        planned = [max(self._planned[group.number], own.stop, 1) for group, own in zip(groups, unbiased, strict=True)]
        share = min(Fraction(own.stop, count) for own, count in zip(unbiased, planned, strict=True))
        parts = []
        for group, indices, count in zip(groups, unbiased, planned, strict=True):
            own = self.by_group[group.number]
            parts.append(own[(own["index"] >= indices.start) & (own["index"] < math.floor(share * count))])
        return np.concatenate(parts)


def success_when(counting: Counting, groups: Collection[Group], settings: Mapping[str, Any]) -> When:
    """The step at which these groups' success counted. It stays "auto" only if their keys had different rules."""
    when: When = settings["success_when"]
    flags = counting.of(groups)["success_flags"]
    by_default = flags[flags != 0] & ANY_STEP_BY_DEFAULT != 0
    if when == "auto" and (by_default.all() or not by_default.any()):
        return "any" if by_default.any() else "end"
    return when


def policy_of(group: Group) -> str:
    """The name that sets a group's policy apart from the run's others."""
    return group.policy_label if group.individual is None else group.name


def split_by_policy(groups: Iterable[Group]) -> dict[str, list[Group]]:
    found = defaultdict(list)
    for group in groups:
        found[policy_of(group)].append(group)
    return dict(found)


def has_stopped_early(description: Mapping[str, Any]) -> bool:
    """Whether the run's length may depend on its results, so that only anytime-valid intervals hold."""
    return bool(stored_settings(description)["until_decided"] or description.get("most_until_decided"))


def over_how_many(results: Mapping[str, Any]) -> str:
    """What a mean return must say beside it, if it is over fewer episodes than were played.

    `results` are those of a run, a policy, a group or a stage, from any release.
    """
    played = (results.get("episodes") or 0) + (results.get("errors") or 0)
    used = results.get("mean_episodes", results.get("episodes"))
    return f"over {used:,} of {played:,} episodes" if used and used < played else ""
