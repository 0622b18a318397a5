"""Policies that the cases name, in a column `policy`."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcast.core.errors import InputError
from rollcast.core.groups import field_name, filled_fields
from rollcast.core.training import find_task, read_training
from rollcast.core.warnings import warn
from rollcast.envs.cases import Case, short_env_name
from rollcast.options.settings import Settings
from rollcast.policies.finding import find_policy
from rollcast.policies.searching import PLACEHOLDERS
from rollcast.policies.source import PolicySource
from rollcast.recording.formats import POLICY_COLUMN
from rollcast.recording.scores import REFERENCE_COLUMNS
from rollcast.rollout.policy_set import Assignment, PolicySet, labelled, with_named_facts

FACT_COLUMNS = {"algorithm": "algorithm", "training_seed": "seed", "training_steps": "steps"}
FREE_FIELD = (
    "The cases have a column named policy, but {why}. So it is only a free field, and every case is played by the "
    "random policy."
)


def has_policy_column(cases: Sequence[Case]) -> bool:
    return any("policy" in filled_fields(case.fields) for case in cases)


def read_policy_column(
    policies: PolicySet, settings: Settings, cases: Sequence[Case], env_names: Mapping[str, str]
) -> None:
    """Fills the set."""
    sources = _load(cases, settings)
    by_label = labelled(list({source.name: source for source in sources.values()}.values()))
    labels, tasks = {source.name: label for label, source in by_label.items()}, _task_names(cases, env_names)
    folders = [Path(name).parent for name in labels if os.path.isabs(name)]
    above, group_names = Path(os.path.commonpath(folders) if folders else "/").parent, set()
    for number, case in enumerate(cases, 1):
        source, task = sources[case.name], tasks[case.name]
        label, is_unnamed = labels[source.name], case.name == f"case-{number}"
        # Unnamed cases of one task share their seeds, so that their policies can be compared.
        group_name, case_name = (f"{label}/{task}", task) if is_unnamed else (case.name, case.name)
        if group_name in group_names:
            raise InputError(f"Case {number} gives {label} the task {task} a second time. Remove it, or name it.")
        group_names.add(group_name)
        path = os.path.relpath(source.name, above) if os.path.isabs(source.name) else label
        named = find_task(path, [task, short_env_name(env_names[case.name])])
        training = read_training(path, named.task if named else "", source.training, in_folder=False)
        training = replace(with_named_facts(training, _facts(case)), task=task)
        fields = {name: each for name, each in case.fields.items() if field_name(name) not in ("policy", *FACT_COLUMNS)}
        assignment = Assignment(replace(case, fields=fields), group_name, case_name, training)
        policies.assignments.setdefault(label, []).append(assignment)
    policies.sources, policies.name = by_label, POLICY_COLUMN
    if any(case.seed is not None and _facts(case).keys() & {"algorithm", "seed"} == {"algorithm"} for case in cases):
        warn(
            "The cases' column seed is the first seed of the episodes. If it holds the seed that each policy was "
            "trained with, name it training_seed."
        )


def _load(cases: Sequence[Case], settings: Settings) -> dict[str, PolicySource]:
    """By case."""
    values = {case.name: filled_fields(case.fields).get("policy") for case in cases}
    loaded, file = dict[str, PolicySource](), settings.env.cases
    for case, value in values.items():
        try:
            if not isinstance(value, str | os.PathLike):
                raise InputError("It names no policy. Give one, such as random.")
            if str(value) not in loaded:
                loaded[str(value)] = find_policy(_located(str(value).strip(), file), settings)
        except InputError as error:
            raise InputError(
                f"In the case {case!r}, the column policy: {error} If it is only a note, rename it."
            ) from None
    return {case: loaded[str(value)] for case, value in values.items()}


def _located(policy: str, cases_file: Any) -> str:
    """A relative path is from the working folder, or else from the folder of the cases file."""
    if not isinstance(cases_file, str | os.PathLike) or policy == "random":
        return policy
    file, folder = re.sub(r"(?<=\.py):.*", "", policy), Path(cases_file).expanduser().parent
    return str(folder / policy) if (folder / file).exists() and not os.path.exists(file) else policy


def _facts(case: Case) -> dict[str, str]:
    cells = filled_fields(case.fields)
    facts = {
        fact: re.sub(r"^(\d+)\.0$", r"\1", str(cells[column]))
        for column, fact in FACT_COLUMNS.items()
        if column in cells
    }
    if not re.fullmatch(PLACEHOLDERS["steps"], facts.get("steps", "0")):
        raise InputError(f"In the case {case.name!r}: training_steps must be a whole number, not {facts['steps']!r}.")
    return facts


def _task_names(cases: Sequence[Case], env_names: Mapping[str, str]) -> dict[str, str]:
    """By case: the column `task`, or else the environment with whatever differs between its cases."""
    scenarios, values = {}, defaultdict[tuple[str, str], list[str]](list)
    for case in cases:
        fields = {
            name: each
            for name, each in filled_fields(case.fields).items()
            if name not in ("policy", *FACT_COLUMNS, *REFERENCE_COLUMNS)
        }
        limit = {"max_steps": case.max_steps} if case.max_steps else {}
        scenarios[case.name] = case.env_args | (case.options or {}) | limit | fields
        for name, value in scenarios[case.name].items():
            values[env_names[case.name], name].append(repr(value))
    counts, short_names = Counter(env_names.values()), Counter(map(short_env_name, set(env_names.values())))
    varies = {key for key, seen in values.items() if len(set(seen)) > 1 or len(seen) < counts[key[0]]}
    names = {}
    for case in cases:
        env = env_names[case.name]
        differences = [f"{name}={value}" for name, value in scenarios[case.name].items() if (env, name) in varies]
        shown_env = short_env_name(env) if short_names[short_env_name(env)] == 1 else env
        names[case.name] = str(filled_fields(case.fields).get("task", " ".join([shown_env, *differences])))
    return names
