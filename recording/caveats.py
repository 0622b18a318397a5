"""What a reader of a run's results must know about its episodes, and whether they can have intervals."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rollcast.core.groups import Group
from rollcast.core.records import Array
from rollcast.recording.counting import Counting, is_error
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
        if not group.traits.caveat:
            continue
        own = counting.of([group])
        own = own[~is_error(own)]
        distinct = len(np.unique(own[["return", "length", "success"]]))
        all_equal = group.traits.caveat in ("one draw", "alike") and _repeats_one_episode(ledger, group, own)
        applies, text, spoils_intervals = {
            "copies": (True, COPIES, True),
            "earlier copies": (distinct < len(own), EARLIER_COPIES, True),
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
