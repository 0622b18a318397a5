"""What a reader of a run's results must know about its episodes, and whether they can have intervals."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rollcast.core.jobs import Group
from rollcast.core.records import Array

COPIES = (
    "{env} ignores reset(seed=), and Rollcast found no way to seed it, so its copies play the same episodes. They are "
    "not independent, so there are no intervals. Make reset(seed=) or a seed() method seed all its randomness, or "
    "play a single copy with --workers 1 --envs-per-worker 1."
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
UNREPEATABLE = "This run does not repeat: in {env}, the same seed and actions can give another episode."


class Caveats(NamedTuple):
    warnings: list[str]
    dependent: set[int]  # the groups whose episodes are no independent samples


def find_caveats(groups: Iterable[Group], outcomes: Array) -> Caveats:
    warnings, dependent = dict[str, None](), set[int]()
    for group in groups:
        warnings |= dict.fromkeys(group.policy_warnings)
        if not group.caveat:
            continue
        own = outcomes[outcomes["group"] == group.number]
        distinct = len(np.unique(own[["return", "length", "success"]]))
        all_equal = distinct == 1 < len(own)
        applies, text, spoils_intervals = {
            "copies": (True, COPIES, True),
            "earlier copies": (distinct < len(own), EARLIER_COPIES, True),
            "one draw": (all_equal, ONE_DRAW, True),
            "alike": (all_equal and not group.case, ALIKE, False),
            "unrepeatable": (group.seeded, UNREPEATABLE, False),
        }.get(group.caveat, (False, "", False))
        if applies:
            warnings[text.format(env=group.env)] = None
        if applies and spoils_intervals:
            dependent.add(group.number)
    return Caveats(list(warnings), dependent)
