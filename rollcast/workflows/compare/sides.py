"""The two sides of a comparison: which run and policy each is, and its episodes."""

import functools
import json
import math
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollcast.core.agents import agents_matching, returns_in
from rollcast.core.errors import InputError, first_few
from rollcast.core.groups import Group
from rollcast.core.storable import stored_settings
from rollcast.core.success import ENDED_TRUE, WAS_TRUE, When
from rollcast.recording.caveats import find_caveats
from rollcast.recording.counting import Counting, is_error, success_when
from rollcast.recording.ledger import reading
from rollcast.workflows.stored import Run

# The case, the seed, and the varied values as JSON. An episode with no seed has a negative stand-in, and no partner.
Key = tuple[str, int, str]
POLICIES_NAMED = 20


class Outcome(NamedTuple):
    """The result of an episode. An error is a failure, and its return is NaN."""

    episode: int
    return_: float
    success: bool


@dataclass(frozen=True)
class Side:
    """One policy's episodes in one run."""

    run: Run
    label: str  # where the run has several policies
    groups: dict[str, Group]  # by case
    outcomes: dict[Key, Outcome]  # of the episodes that count
    errors: dict[Key, int]  # the episode of each
    indices: dict[Key, int]  # in their cases
    cases_with_signal: set[str]  # of success
    success_steps: set[When]  # the values of --success-when that would give these very successes
    has_copies: bool
    has_learned: bool  # its weights changed from one episode to another
    teams: dict[str, list[str]]  # by case: the agents whose returns are added up, where there are several

    @property
    def has_success(self) -> bool:
        return bool(self.cases_with_signal)

    @property
    def policy(self) -> str:
        return self.label or str(self.run.description["policy"])

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return stored_settings(self.run.description)


def read_sides(runs: Sequence[Run], names: Sequence[str], team: Sequence[str] = ()) -> tuple[Side, Side]:
    """There are one or two runs, and up to two names of policies. A single run or name holds for both sides."""
    policies = list(map(_groups_by_policy, runs))
    if len(names) > 2:
        raise InputError(f"A comparison has two sides, and --policy names {len(names)}. Give A's and then B's.")
    if len(runs) == 1 and len(policies[0]) < 2:
        raise InputError(f"{runs[0].folder} holds one policy. Give a second run to compare it with.")
    if len(runs) == 1 and len(names) < 2:
        if names or len(policies[0]) > 2:
            raise InputError(f"Say which two to compare, with --policy twice. {_choices(runs[0], policies[0])}")
        names = list(policies[0])
    sides = []
    for place in (0, -1):
        run, own = runs[place], policies[place]
        # One name may be meant for only one of the runs: the other then has no choice to make.
        has_no_choice = len(own) == 1 and len(names) == 1 and len(policies[-1 - place]) > 1
        label = _label(run, own, names[place] if names and not has_no_choice else None)
        sides.append(_read_side(run, label, own[label], team))
    return sides[0], sides[1]


def _groups_by_policy(run: Run) -> dict[str, list[Group]]:
    found = defaultdict(list)
    with reading(run.folder) as ledger:
        for group in ledger.groups().values():
            found[group.policy_label if group.individual is None else group.name].append(group)
        if len(found) > 1 and "" in found and not ledger.count('"group" = ?', [found[""][0].number]):
            del found[""]  # the run played only stages or generations
    return found or {"": []}


def _choices(run: Run, policies: dict[str, list[Group]]) -> str:
    names = [label or run.description["policy"] for label in policies]
    return f"{run.folder} holds {first_few(names, POLICIES_NAMED)}."


def _label(run: Run, policies: dict[str, list[Group]], name: str | None) -> str:
    """A name may be a label, or a longer or shorter end of the same path."""
    if name is None:
        if len(policies) > 1:
            raise InputError(f"A run has several policies. Choose one with --policy. {_choices(run, policies)}")
        return next(iter(policies))
    if name in policies:
        return name
    paths = {label: "/" + (label or run.description["policy"]) for label in policies}
    fitting = [
        label for label, path in paths.items() if path.endswith((f"/{name}", f":{name}")) or f"/{name}".endswith(path)
    ]
    if len(fitting) != 1:
        raise InputError(f"--policy {name} names {'several' if fitting else 'no'} policies. {_choices(run, policies)}")
    return fitting[0]


def _values(group: Group, index: int) -> str:
    """The same for 1 and 1.0."""
    if not group.varied:
        return ""
    values = group.variation.values_at(index)
    return json.dumps({key: float(each) if type(each) is int else each for key, each in values.items()}, sort_keys=True)


def _team_of(group: Group, patterns: Sequence[str]) -> list[str]:
    if patterns and not group.traits.agents:
        raise InputError(f"--team is for PettingZoo environments, and {group.env} has one agent. Leave it out.")
    return agents_matching(patterns, group.traits.agents, "--team") if patterns else list(group.traits.agents)


def _read_side(run: Run, label: str, groups: list[Group], team: Sequence[str]) -> Side:
    """For another team than the run's own there is no success, since that was decided for the run's."""
    teams = {group.number: _team_of(group, team or group.team) for group in groups}
    rescored = {group.number for group in groups if teams[group.number] != _team_of(group, group.team)}
    by_number, outcomes, errors, indices = {group.number: group for group in groups}, {}, {}, {}
    with reading(run.folder) as ledger:
        counting = Counting(ledger, run.description)
        if counting.refusal:
            raise InputError(f"{run.folder} has no results to compare. {counting.refusal}")
        played = counting.of(groups)
        has_learned = len(np.unique(played["last_version"][~is_error(played)])) > 1
        counted = (
            played if has_learned else np.concatenate([played[:0], *(counting.counted([each]) for each in groups)])
        )
        results = {episode: rest for episode, *rest in counted[["episode", "return", "success"]].tolist()}
        for page in ledger.pages('"group", "index", seed, info'):
            for episode, group, index, seed, info in (row for row in page if row[0] in results):
                total, success = results[episode]
                key = _case(by_number[group]), -1 - episode if seed is None else seed, _values(by_number[group], index)
                if math.isnan(total):
                    errors[key] = episode
                elif group in rescored:
                    total = sum(returns_in(json.loads(info), teams[group]).values())
                outcomes[key], indices[key] = Outcome(episode, total, success == 1 and group not in rescored), index
        if len(outcomes) == len(errors):
            whose = f" of {label}" if label else ""
            advice = " Finish it with --resume." if len(counted) < len(played) else ""
            raise InputError(f"{run.folder} has no finished episode{whose} to compare.{advice}")
        has_copies = bool(find_caveats(ledger, groups, counting).dependent)
    with_signal = {_case(group) for group in groups if group.number in counting.with_signal - rescored}
    by_case = {_case(group): group for group in groups}
    steps = _success_steps(counting, groups, stored_settings(run.description))
    teams_by_case = {_case(group): teams[group.number] for group in groups if group.traits.agents}
    return Side(
        run, label, by_case, outcomes, errors, indices, with_signal, steps, has_copies, has_learned, teams_by_case
    )


def _case(group: Group) -> str:
    return unicodedata.normalize("NFC", group.case)


def _success_steps(counting: Counting, groups: list[Group], settings: Mapping[str, Any]) -> set[When]:
    """A run that was given no --success-when fits both, if no episode lost its success again."""
    flags = counting.of(groups)["success_flags"]
    if settings["success_when"] == "auto" and ((flags & WAS_TRUE != 0) == (flags & ENDED_TRUE != 0)).all():
        return {"auto", "end", "any"}
    return {settings["success_when"], success_when(counting, groups, settings)}
