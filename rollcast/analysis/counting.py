"""Which of a run's episodes its estimates count, which are failures, and what a reader must know about them."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from rollcast.data.groups import Group
from rollcast.data.records import UNKNOWN, UNLIMITED, Array
from rollcast.data.success import (
    ANY_STEP_BY_DEFAULT,
    BEGAN_TRUE,
    LOST_ITS_START,
    STILL_ALIVE,
    WAS_FALSE,
    When,
    has_lost_its_start,
    means_still_alive,
)
from rollcast.options.stored import stored_settings
from rollcast.recording.formats import Description
from rollcast.recording.ledger import Ledger

COPIES = (
    "{env} does not follow reset(seed=), and Rollcast found no way to seed it, so its copies play the same episodes, "
    "or the same series of tasks. They are not independent, so there are no intervals. Make reset(seed=) or a seed() "
    "method decide the whole episode, or play a single copy with --in-order."
)
FIRST_EPISODES = (
    "In {env}, an episode depends on how many came before it, and Rollcast played each as the first of a new copy. If "
    "that is how tasks or noise are meant to vary, all episodes got the same, so there are no intervals. Make "
    "reset(seed=) decide the whole episode, or start a new run with --in-order."
)
ONE_BUILD = (
    "The constructor of {env} draws on a global generator, and all copies got the one draw that --seed gives. The "
    "results hold for that draw alone, so there are no intervals. For a new draw in each episode, run with --capture "
    "fresh."
)
OWN_BUILDS = (
    "The constructor of {env} draws something that no seed decides, so each copy plays a task of its own, and there "
    "are no intervals. For a new draw in each episode, run with --capture fresh."
)
ONE_START = (
    "{env} starts every episode alike, from one fixed seed of its own. The results hold for that start alone. If the "
    "constructor takes a seed, --env-arg seed={{index}} varies it."
)
EARLIER_COPIES = (
    "This run was begun by a release that could not seed {env}, and some of its episodes seem to be copies of each "
    "other, so there are no intervals. Start a new run."
)
ONE_DRAW = (
    "{env} played the same episode every time, from one fixed seed of its own, so there are no intervals. Make "
    "reset(seed=) choose the episode. If the constructor takes a seed, --env-arg seed={{index}} varies it."
)
ALIKE = "{env} played the same episode every time: neither it nor the policy seems to have any randomness."
IGNORED_KEY = (
    "--vary {key} changed nothing in a short episode of {env} with random actions. It may matter only later, or with "
    "other values. If not, check that the environment reads that key, and whether another argument switches it on."
)
UNREPEATABLE = "This run does not repeat: in {env}, the same seed and actions can give another episode."
ORDER_REASONS = {
    "series": "an episode depends on how many came before it",
    "statistics": "a wrapper normalises observations by statistics that still change",
    "leak": "state survives reset()",
    "policy": "the policy carries state from one episode to the next",
    "asked": "--in-order says that episodes may depend on earlier ones",
}
IN_ORDER = (
    "In {env}, {reason}. The results are those of a plain loop, but its episodes are no independent samples, so there "
    "are no intervals."
)
SIDE_BY_SIDE = (
    "In {env}, {reason}, and training plays several copies side by side, each with a history of its own. So there are "
    "no intervals. rollcast.run and evaluate() play one copy in order."
)
COMPARED_EPISODES = 8


def is_error(played: Array) -> Array:
    errors: Array = played["length"] == 0
    return errors


def where(table: Array, is_chosen: Array) -> Array:
    """Those rows. It copies nothing if they are all."""
    return table if is_chosen.all() else table[is_chosen]


def split_by(table: Array, column: str) -> dict[int, Array]:
    is_ordered = (np.diff(table[column]) >= 0).all()
    ordered = table if is_ordered else table[np.argsort(table[column], kind="stable")]
    parts = np.split(ordered, np.flatnonzero(np.diff(ordered[column])) + 1)
    return {int(part[column][0]): part for part in parts if len(part)}


def split_by_group(played: Array) -> dict[int, Array]:
    return defaultdict(lambda: played[:0], split_by(played, "group"))


def groups_with_signal(played: Array, groups: Collection[Group], settings: Mapping[str, object]) -> set[int]:
    """The groups that have a success rate. In those, an error or an episode with no signal is a failure.

    Some environments set the key only when they succeed, or end. So a group that never had it still has a rate if its
    task had it with another policy, or if its environment had it, but not at every step.
    """
    if not isinstance(settings["success"], str | None):  # a return to reach
        return {group.number for group in groups}
    said_no = (played["success"] == 0) | (played["success_flags"] & WAS_FALSE != 0)
    signalling, denying, finished, silent = (
        set(np.unique(played["group"][chosen]).tolist())
        for chosen in (played["success"] != UNKNOWN, said_no, ~is_error(played), ~said_no & (played["length"] > 1))
    )
    tasks = {(group.env, group.case) for group in groups if group.number in signalling}
    quiet_envs = {env for env, _ in tasks} - {group.env for group in groups if group.number in denying}
    quiet_envs |= {group.env for group in groups if group.number in signalling and group.number in silent}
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


def refusal_of(ledger: Ledger, description: Description, may_be_ambiguous: bool, least_episodes: int = 1) -> str:
    """Why the run has no results, if it was refused after it had begun to record, or must be."""
    if description.get("refusal") or not may_be_ambiguous:
        return str(description.get("refusal") or "")
    for number, counts in ledger.count_flags(ANY_STEP_BY_DEFAULT | BEGAN_TRUE, LOST_ITS_START).items():
        episodes, began, lost = counts
        if episodes >= least_episodes and means_still_alive(episodes, began, lost):
            group = ledger.groups()[number]
            place = f"the case {group.case!r}" if group.case else group.env
            return STILL_ALIVE.format(where=place, episodes=episodes, began=began, lost=lost)
    return ""


class Counting:
    """A run's episodes as PLAYED, with errors and missing signals as failures, and the part of them that is unbiased.

    Short episodes end first. So while a group is unfinished, only its first whole batches of episodes count.
    """

    def __init__(self, ledger: Ledger, description: Description, start: int = 0, below_index: int = UNLIMITED) -> None:
        """It reads only the episodes numbered from `start` on, and only the first `below_index` of each group."""
        self.groups = ledger.groups()
        self.played = ledger.played(start, below_index)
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
            for group in self.groups.values():
                if not group.name:
                    planned[group.number] = min(goal["episodes"] or UNLIMITED, group.width)
        self._planned = {number: min(planned[number], below_index) for number in self.groups}
        self._absent = set(description.get("absent_groups", ()))  # their checkpoints were gone at a resume
        self.unfinishable: dict[str, None] = {}  # the labels of those that were only partly played
        # The cases of a stream share one series of indices, so they are judged together.
        mixed = [group for group in self.groups.values() if group.is_mixed]
        self._planned |= {group.number: 0 for group in mixed}
        of_stream = self._unbiased_indices(mixed[0], self.of(mixed)) if mixed else range(0)
        self._unbiased = {
            number: of_stream if group.is_mixed else self._unbiased_indices(group, self.by_group[number])
            for number, group in self.groups.items()
        }

    def _unbiased_indices(self, group: Group, own: Array) -> range:
        """If the weights changed on the way, only the episodes that began with the last ones are of one policy."""
        start = 0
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
            parts.append(where(own, (own["index"] >= indices.start) & (own["index"] < math.floor(share * count))))
        return np.concatenate(parts) if len(parts) > 1 else parts[0]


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
    if group.kind == "stage" and group.case:
        return group.name.removesuffix(f"/{group.case}")
    return group.policy_label if group.individual is None else group.name


def split_by_policy(groups: Iterable[Group]) -> dict[str, list[Group]]:
    found = defaultdict(list)
    for group in groups:
        found[policy_of(group)].append(group)
    return dict(found)


def has_stopped_early(description: Description) -> bool:
    """Whether the run's length may depend on its results, so that only anytime-valid intervals hold."""
    return bool(stored_settings(description)["until_decided"] or description.get("most_until_decided"))


def over_how_many(results: Mapping[str, Any]) -> str:
    """What a mean return must say beside it, if it is over fewer episodes than were played.

    `results` are those of a run, a policy, a group or a stage, from any release.
    """
    played = (results.get("episodes") or 0) + (results.get("errors") or 0)
    used = results.get("mean_episodes", results.get("episodes"))
    return f"over {used:,} of {played:,} episodes" if used and used < played else ""


class Caveats(NamedTuple):
    """The warnings for a summary, and the groups that get no intervals."""

    warnings: list[str]
    dependent: set[int]  # the groups whose episodes are no independent samples


def vector_reward_warning(env: str, size: int) -> str:
    return (
        f"The rewards of {env} have {size} parts, and the return is their plain sum. Each part's own sum is recorded, "
        f"as reward/0 to reward/{size - 1}. To weigh them, wrap the environment."
    )


def _repeats_one_episode(ledger: Ledger, group: Group, own: Array) -> bool:
    """Whether all episodes seem to be the same one. With --vary, whether those of each combination do."""
    cells = own["index"] % group.variation.cells
    outcomes = np.unique(np.column_stack([cells, own["return"], own["length"], own["success"]]), axis=0)
    if group.variation.ranges or not len(outcomes) == len(np.unique(cells)) < len(own):
        return False
    if group.traits.caveat == "one draw":
        return True
    # Different episodes often have equal outcomes, such as short ones that earn nothing.
    jobs = map(ledger.replay_job, own["episode"][cells == cells[0]][:COMPARED_EPISODES].tolist())
    return len({job.trace.actions.tobytes() + job.trace.fingerprints.tobytes() for job in jobs if job}) <= 1


def find_caveats(ledger: Ledger, groups: Iterable[Group], counting: Counting) -> Caveats:
    warnings, dependent = dict[str, None](), set[int]()
    for group in groups:
        warnings |= dict.fromkeys([*group.traits.env_warnings, *group.traits.policy_warnings])
        warnings |= {IGNORED_KEY.format(key=key, env=group.env): None for key in group.traits.ignored_keys}
        if group.traits.reward_size > 1:
            warnings[vector_reward_warning(group.env, group.traits.reward_size)] = None
        # A series that no action changes leaves each episode's outcome independent of the others'.
        if (order := group.traits.order) and not (group.in_order and order == "series"):
            text = IN_ORDER if group.in_order else SIDE_BY_SIDE
            warnings[text.format(env=group.env, reason=ORDER_REASONS[order])] = None
            dependent.add(group.number)
        if group.traits.copies_differ and group.traits.caveat == "unrepeatable" and not group.traits.fresh:
            warnings[OWN_BUILDS.format(env=group.env)] = None
            dependent.add(group.number)
        if group.cycle and len(counting.by_group[group.number]) > 1:  # its episodes may come again
            dependent.add(group.number)
        if not group.traits.caveat:
            continue
        own = counting.of([group])
        own = where(own, ~is_error(own))
        may_be_copies = group.traits.caveat == "earlier copies"
        has_copies = may_be_copies and len(np.unique(own[["return", "length", "success"]])) < len(own)
        all_equal = group.traits.caveat in ("one draw", "alike") and _repeats_one_episode(ledger, group, own)
        applies, text, spoils_intervals = {
            "copies": (True, COPIES, True),
            "earlier copies": (has_copies, EARLIER_COPIES, True),
            "first episodes": (True, FIRST_EPISODES, True),
            "one build": (True, ONE_BUILD, True),
            "one draw": (True, ONE_DRAW, True) if all_equal else (not group.case, ONE_START, False),
            "alike": (all_equal and not group.case, ALIKE, False),
            "unrepeatable": (group.seeded, UNREPEATABLE, False),
        }.get(group.traits.caveat, (False, "", False))
        if applies:
            warnings[text.format(env=group.env)] = None
        if applies and spoils_intervals:
            dependent.add(group.number)
    return Caveats(list(warnings), dependent)
