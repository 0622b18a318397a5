"""The two sides of a comparison: which run and policy each is, and what else differs between them."""

import functools
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast.analysis.counting import Counting, find_caveats, is_error, split_by_policy, success_when
from rollcast.data.agents import agents_matching, returns_in
from rollcast.data.groups import Group
from rollcast.data.milestones import PASSED, was_seen
from rollcast.data.records import UNKNOWN, Array
from rollcast.data.success import ENDED_TRUE, WAS_TRUE, When
from rollcast.data.variation import vary_texts
from rollcast.errors import InputError, first_few
from rollcast.options.checks import flag
from rollcast.options.settings import EnvConfig, PolicyConfig, ScoringOptions, options_tagged
from rollcast.options.stored import as_json, stored_settings
from rollcast.recording.formats import OF_ENVIRONMENTS
from rollcast.recording.ledger import Ledger, reading
from rollcast.report.episode_table import shortened
from rollcast.tools.stored import Run

# Episodes with the same case, seed and varied values are partners. One with no seed has a negative stand-in, and no
# partner. An error is a failure, and its return is NaN.
OUTCOME = np.dtype(
    [
        ("episode", "i8"),
        ("seed", "i8"),
        ("return", "f8"),
        ("index", "u4"),
        ("case", "i4"),
        ("values", "i4"),
        ("success", "?"),
        ("milestones", "i2"),
    ]
)
POLICIES_NAMED = 20
# A difference in one of these is told in words of its own, is refused, or changes no outcome.
TOLD_ELSEWHERE = {"env_args", "vary", "wrappers", "max_steps", "policy_args", "observe", "policy_for"}
TOLD_ELSEWHERE |= {"success_when", "team", "seed", "rank_by", "record", "milestones", "case"}
OPTIONS = [
    each.name
    for kind in (ScoringOptions, EnvConfig, PolicyConfig)
    for each in kind.options
    if each.name in options_tagged("fixed") and each.name not in TOLD_ELSEWHERE
]
CASES_NAMED, LONGEST_VALUE = 3, 80


class Texts:
    """Numbers for the names of cases and for varied values as JSON, which both sides share."""

    def __init__(self) -> None:
        self._numbers, self._texts = {"": 0}, [""]

    def number(self, text: str) -> int:
        if text not in self._numbers:
            self._numbers[text] = len(self._texts)
            self._texts.append(text)
        return self._numbers[text]

    def __getitem__(self, number: int) -> str:
        return self._texts[number]


def keys_of(outcomes: Array) -> Array:
    """One number for each episode, which only its partner has too. The factors are odd, so they lose no bits."""
    keys: Array = outcomes["seed"] * np.int64(0x1E3779B97F4A7C15)
    keys += outcomes["case"] * np.int64(0x42B2AE3D27D4EB4F)
    keys += outcomes["values"] * np.int64(0x165667B19E3779F9)
    return keys


@dataclass(frozen=True)
class Side:
    """One policy's episodes in one run."""

    run: Run
    label: str  # where the run has several policies
    groups: dict[str, Group]  # by case
    outcomes: Array  # OUTCOME, for the episodes that count
    texts: Texts
    cases_with_signal: set[str]  # of success
    success_steps: set[When]  # the values of --success-when that would give these very successes
    has_copies: bool
    has_learned: bool  # its weights changed from one episode to another
    teams: dict[str, list[str]]  # by case: the agents whose returns are added up, where there are several
    milestones: dict[str, int]  # the place of each that `info` ever had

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
    sides, texts = [], Texts()
    for place in (0, -1):
        run, own = runs[place], policies[place]
        # One name may be meant for only one of the runs: the other then has no choice to make.
        has_no_choice = len(own) == 1 and len(names) == 1 and len(policies[-1 - place]) > 1
        label = _label(run, own, names[place] if names and not has_no_choice else None)
        sides.append(_read_side(run, label, own[label], team, texts))
    return sides[0], sides[1]


def _groups_by_policy(run: Run) -> dict[str, list[Group]]:
    with reading(run.folder) as ledger:
        found = split_by_policy(ledger.groups().values())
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
    values = group.variation.values_at(index)
    return json.dumps({key: float(each) if type(each) is int else each for key, each in values.items()}, sort_keys=True)


def _team_of(group: Group, patterns: Sequence[str]) -> list[str]:
    if patterns and not group.traits.agents:
        raise InputError(f"--team is for PettingZoo environments, and {group.env} has one agent. Leave it out.")
    return agents_matching(patterns, group.traits.agents, "--team") if patterns else list(group.traits.agents)


def _read_side(run: Run, label: str, groups: list[Group], team: Sequence[str], texts: Texts) -> Side:
    """For another team than the run's own there is no success, since that was decided for the run's."""
    teams = {group.number: _team_of(group, team or group.team) for group in groups}
    rescored = {group.number for group in groups if teams[group.number] != _team_of(group, group.team)}
    with reading(run.folder) as ledger:
        counting = Counting(ledger, run.description)
        if counting.refusal:
            raise InputError(f"{run.folder} has no results to compare. {counting.refusal}")
        played = counting.of(groups)
        versions, is_known = played["last_version"], ~is_error(played)
        has_learned = bool((is_known & (versions != versions.max(initial=UNKNOWN))).any())
        parts = [counting.of([group]) if has_learned else counting.counted([group]) for group in groups]
        outcomes, start = np.zeros(sum(map(len, parts)), OUTCOME), 0
        for group, part in zip(groups, parts, strict=True):
            _fill(own := outcomes[start : (start := start + len(part))], part, group, texts)
            if group.number in rescored:
                _rescore(own, ledger, group, teams[group.number])
        if np.isnan(outcomes["return"]).all():
            whose = f" of {label}" if label else ""
            advice = " Finish it with --resume." if len(outcomes) < len(played) else ""
            raise InputError(f"{run.folder} has no finished episode{whose} to compare.{advice}")
        has_copies = bool(find_caveats(ledger, groups, counting).dependent)
    with_signal = {_case(group) for group in groups if group.number in counting.with_signal - rescored}
    by_case = {_case(group): group for group in groups}
    steps = _success_steps(counting, groups, stored_settings(run.description))
    teams_by_case = {_case(group): teams[group.number] for group in groups if group.traits.agents}
    names = enumerate(stored_settings(run.description)["milestones"])
    milestones = {name: place for place, name in names if not rescored and was_seen(played["milestones"], place)}
    del counting, played, parts, part, versions  # which take more memory than all that follows
    outcomes = _last_of_each_key(outcomes)
    return Side(
        run, label, by_case, outcomes, texts, with_signal, steps, has_copies, has_learned, teams_by_case, milestones
    )


def _fill(outcomes: Array, played: Array, group: Group, texts: Texts) -> None:
    for name in ("episode", "seed", "return", "index"):
        outcomes[name] = played[name]
    outcomes["success"], outcomes["case"] = played["success"] == 1, texts.number(_case(group))
    outcomes["milestones"] = played["milestones"] & PASSED
    is_unseeded = played["seed"] == UNKNOWN
    outcomes["seed"][is_unseeded] = -1 - played["episode"][is_unseeded]
    if group.varied:
        outcomes["values"] = [texts.number(_values(group, index)) for index in played["index"].tolist()]


def _rescore(outcomes: Array, ledger: Ledger, group: Group, team: list[str]) -> None:
    pages = ledger.pages("info", f'"group" = {group.number:d} AND error IS NULL')
    totals = {episode: sum(returns_in(json.loads(info), team).values()) for page in pages for episode, info in page}
    outcomes["return"] = [totals.get(episode, math.nan) for episode in outcomes["episode"].tolist()]
    outcomes["success"] = False


def _last_of_each_key(outcomes: Array) -> Array:
    """In the order of their episodes. The caller of `make_vec` may have given one seed several times."""
    if (np.diff(outcomes["episode"]) < 0).any():
        outcomes = outcomes[np.argsort(outcomes["episode"])]
    if np.diff(np.sort(keys := keys_of(outcomes))).all():
        return outcomes
    return outcomes[::-1][np.sort(np.unique(keys[::-1], return_index=True)[1])][::-1]


def _case(group: Group) -> str:
    return unicodedata.normalize("NFC", group.case)


def _success_steps(counting: Counting, groups: list[Group], settings: Mapping[str, Any]) -> set[When]:
    """A run that was given no --success-when fits both, if no episode lost its success again."""
    flags = counting.of(groups)["success_flags"]
    if settings["success_when"] == "auto" and ((flags & WAS_TRUE != 0) == (flags & ENDED_TRUE != 0)).all():
        return {"auto", "end", "any"}
    return {settings["success_when"], success_when(counting, groups, settings)}


def _task_name(env: str) -> str:
    """Without its file, which may have moved. PettingZoo's factories all have one name, so their module counts."""
    where, _, name = env.rpartition(":")
    is_pettingzoos = name in ("parallel_env", "env") and re.search(r"_v\d+$", where)
    return where.rpartition(".")[2] if is_pettingzoos else name


def check_same_envs(a: Side, b: Side) -> None:
    envs = [(a.groups[case].env, b.groups[case].env) for case in a.groups.keys() & b.groups.keys()]
    for first, second in envs or [(a.run.description["env"], b.run.description["env"])]:
        if _task_name(first) != _task_name(second):
            raise InputError(
                f"These runs cannot be paired or compared: one plays {first}, and the other {second}. Give two runs of "
                "the same environment."
            )


def check_same_teams(a: Side, b: Side) -> None:
    for case in a.teams.keys() & b.teams.keys():
        if (a.settings["team"] or b.settings["team"]) and a.teams[case] != b.teams[case]:
            first, second = (first_few(side.teams[case], CASES_NAMED) for side in (a, b))
            raise InputError(
                f"A's return is that of {first}, and B's that of {second}. Say whose to compare with --team."
            )


def different_success_rules(a: Side, b: Side) -> str:
    """Empty if both runs count the same things as a success. Otherwise, how to make them."""
    checksums = [side.run.description.get("success_checksum") for side in (a, b)]
    is_same = checksums[0] == checksums[1] if all(checksums) else a.settings["success"] == b.settings["success"]
    goes_by_step = (a.has_success or b.has_success) and not isinstance(a.settings["success"], float)
    if is_same and not (goes_by_step and a.success_steps.isdisjoint(b.success_steps)):
        return ""
    first, second = _success_flags(a), _success_flags(b)
    edited = ", whose code differs" if first == second else ""
    return (
        f"The runs count success by different rules, so there is no verdict: A has {first}, and B has "
        f"{second}{edited}. Play B again as a new run with {first}, and compare that."
    )


def _success_flags(side: Side) -> str:
    success, when = side.settings["success"], side.settings["success_when"]
    flags = {"--success": None if success is None else f"{success:g}" if isinstance(success, float) else success}
    flags["--success-when"] = None if when == "auto" else when
    return " ".join(f"{name} {value}" for name, value in flags.items() if value) or "no --success or --success-when"


def describe_differences(a: Side, b: Side) -> list[str]:
    shared = [case for case in a.groups if case in b.groups]
    cases_by_change = defaultdict(list)
    for case in shared:
        for change in _changes(_group_values(a.groups[case]), _group_values(b.groups[case])):
            cases_by_change[change].append(case)
    found = [
        change if len(cases) == len(shared) else f"{change}, in {_listed(cases)}"
        for change, cases in cases_by_change.items()
    ]
    for name, side, other in (("A", a, b), ("B", b, a)):
        if cases := [case for case in side.groups if case and case not in other.groups]:
            found.append(f"only {name} has {_listed(cases)}")
    simulators = [side.run.description.get("protocol", {}).get("simulator", []) for side in (a, b)]
    for name, own, others in zip("AB", simulators, simulators[::-1], strict=True):
        found += [f"in {name}, {each[0].lower()}{each[1:-1]}" for each in own if each not in others]
    if changed := _changed_code(a, b):
        found.append(f"the environment's code or data differs, in {first_few(changed, CASES_NAMED)}")
    first, second = _run_values(a), _run_values(b)
    versions = [side.run.description["versions"] for side in (a, b)]
    for name in sorted(versions[0].keys() & versions[1].keys()):
        first[f"the version of {name}"], second[f"the version of {name}"] = versions[0][name], versions[1][name]
    return [*found, *_changes(first, second)]


def _changed_code(a: Side, b: Side) -> list[str]:
    first, second = (side.run.description.get("checksums", {}) for side in (a, b))
    shared = [name for name in first if name.startswith(OF_ENVIRONMENTS) and first[name] and second.get(name)]
    return [name.removeprefix(OF_ENVIRONMENTS[0]) for name in shared if first[name] != second[name]]


def _group_values(group: Group) -> dict[str, object]:
    values: dict[str, object] = {
        "the step limit": group.max_steps,
        "the list of wrappers": ", ".join(map(_wrapper, group.wrappers)),
    }
    values["the engine"] = "JAX" if group.traits.is_jax_env else None  # gymnax has Gymnasium's names
    values["the first seed"] = group.first_seed
    values["--vary"] = " ".join(sorted(vary_texts(group.varied)))
    parts = {"environment argument": group.env_args, "reset option": group.options or {}}
    for kind, part in (parts | {"field": group.fields, "observed image": group.observe}).items():
        values |= {f"the {kind} {name}": value for name, value in part.items()}
    return values


def _wrapper(wrapper: Sequence[Any]) -> str:
    name, keywords = wrapper
    return f"{name.rpartition('/')[2]}({', '.join(f'{key}={value!r}' for key, value in keywords.items())})"


def _run_values(side: Side) -> dict[str, object]:
    settings = side.settings
    arguments = {f"the policy argument {name}": value for name, value in settings["policy_args"].items()}
    return (
        {flag(name): settings[name] for name in OPTIONS}
        | {"--stochastic": settings["deterministic"] is False or None}
        | arguments
        | {f"the policy for {pattern}": name for pattern, name in settings["policy_for"].items()}
    )


def _changes(first: Mapping[str, object], second: Mapping[str, object]) -> Iterator[str]:
    for name in dict.fromkeys([*first, *second]):
        a, b = as_json(first.get(name)), as_json(second.get(name))
        if a != b:
            yield f"{name} is {_shown(a)} in A and {_shown(b)} in B"


def _shown(value: object) -> str:
    return "not set" if value in (None, "") else shortened(repr(value), LONGEST_VALUE)


def _listed(cases: list[str]) -> str:
    return f"the case{'s' if len(cases) > 1 else ''} {first_few(cases, CASES_NAMED)}"
