"""What differs between the two sides besides their policies, in words."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollcast.core.checks import flag
from rollcast.core.errors import InputError, first_few
from rollcast.core.groups import Group
from rollcast.core.storable import as_json
from rollcast.core.vary_option import vary_texts
from rollcast.recording.report.table import shortened
from rollcast.workflows.compare.sides import Side

OPTIONS = ("success", "seeding", "latency", "in_order")
CASES_NAMED, LONGEST_VALUE = 3, 80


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
    first, second = _run_values(a), _run_values(b)
    versions = [side.run.description["versions"] for side in (a, b)]
    for name in sorted(versions[0].keys() & versions[1].keys()):
        first[f"the version of {name}"], second[f"the version of {name}"] = versions[0][name], versions[1][name]
    return [*found, *_changes(first, second)]


def _group_values(group: Group) -> dict[str, Any]:
    values = {"the step limit": group.max_steps, "the list of wrappers": ", ".join(map(_wrapper, group.wrappers))}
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


def _run_values(side: Side) -> dict[str, Any]:
    settings = side.settings
    arguments = {f"the policy argument {name}": value for name, value in settings["policy_args"].items()}
    return (
        {flag(name): settings[name] for name in OPTIONS}
        | {"--stochastic": settings["deterministic"] is False or None}
        | arguments
        | {f"the policy for {pattern}": name for pattern, name in settings["policy_for"].items()}
    )


def _changes(first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[str]:
    for name in dict.fromkeys([*first, *second]):
        a, b = as_json(first.get(name)), as_json(second.get(name))
        if a != b:
            yield f"{name} is {_shown(a)} in A and {_shown(b)} in B"


def _shown(value: Any) -> str:
    return "not set" if value in (None, "") else shortened(repr(value), LONGEST_VALUE)


def _listed(cases: list[str]) -> str:
    return f"the case{'s' if len(cases) > 1 else ''} {first_few(cases, CASES_NAMED)}"
