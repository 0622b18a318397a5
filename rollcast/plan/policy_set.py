"""A run's policies, from --policy or from a column of its cases: their labels, and the cases that each plays."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rollcast.analysis.benchmark import REFERENCE_COLUMNS
from rollcast.data.groups import Case, Group, field_name, filled_fields
from rollcast.data.training import TaskMatch, Training, find_task, read_count, read_training
from rollcast.data.warnings import warn
from rollcast.errors import InputError, UntrustedError, first_few
from rollcast.options.settings import Settings
from rollcast.plan.cases import Tasks, short_env_name
from rollcast.plan.policy_search import (
    PLACEHOLDERS,
    CheckpointFolder,
    Found,
    absolute_path,
    has_nested_policies,
    is_pattern,
    search,
)
from rollcast.policies.fetching import fetched, is_stored_policy
from rollcast.policies.finding import agent_in, find_policy
from rollcast.policies.formats.loaders import searched_suffixes
from rollcast.policies.formats.sb3_files import StatisticsError
from rollcast.policies.source import PolicySource, is_server_address
from rollcast.recording.formats import POLICY_COLUMN
from rollcast.runtime.store import local_path

SKIPPED_NAMED = 3
FACT_COLUMNS = {"algorithm": "algorithm", "training_seed": "seed", "training_steps": "steps"}
FREE_FIELD = (
    "The cases have a column named policy, but {why}. So it is only a free field, and every case is played by the "
    "random policy."
)


class Assignment(NamedTuple):
    """One case that a policy plays."""

    case: Case
    group_name: str
    case_name: str  # it decides the seeds
    training: Training | None  # for one of several policies


class PolicySet:
    """A run's policies. Each plays every case, unless a search found it and its path names a task."""

    def __init__(
        self, settings: Settings, cases: Sequence[Case], env_names: Mapping[str, str], stored: Iterable[Group]
    ) -> None:
        """`env_names` are by case, and `stored` are a resumed run's groups. The set begins empty."""
        self._stored = {group.policy_label: group for group in stored}
        self._settings, self._cases = settings, cases
        self._cases_by_task = defaultdict[str, list[Case]](list)  # a case goes by its name, and by its environment's
        for case in cases:
            for name in dict.fromkeys([case.name, short_env_name(env_names[case.name])]):
                self._cases_by_task[name].append(case)
        self._env_names = env_names
        self.sources: dict[str, PolicySource] = {}  # by label; a lone policy has none
        self.assignments: dict[str, list[Assignment]] = {}  # by label
        self.checkpoints: CheckpointFolder | None = None
        self.name = ""  # for the run's description

    def read(self, policy: object) -> None:
        """Takes what the user gave as the policy."""
        if self._settings.policy.follow and is_stored_policy(policy):
            self._read_folder(local_path(str(policy), "policies"))
            return
        policy = list(map(fetched, policy)) if isinstance(policy, list | tuple) else fetched(policy)
        settings, path = self._settings, absolute_path(policy)
        is_folder = path and path.is_dir() and (settings.policy.follow or not agent_in(path))
        if path and is_folder and not settings.policy.follow and has_nested_policies(path, settings):
            self._read_list([path])
        elif path and is_folder:
            self._read_folder(path)
        elif settings.policy.follow:
            raise InputError(
                "--follow watches a folder of checkpoints. Give that folder, which must exist, as --policy."
            )
        elif isinstance(policy, list | tuple) or is_pattern(policy):
            self._read_list(policy if isinstance(policy, list | tuple) else [policy])
        else:
            self.sources[""] = find_policy(policy, settings)
            self.name, self.assignments[""] = self.sources[""].name, lone_assignments(self._cases)

    def _read_folder(self, path: Path) -> None:
        checksums = {label: group.policy_checksum for label, group in self._stored.items()}
        self.name, self.checkpoints = str(path), CheckpointFolder(path, self._settings, checksums)
        if not (self.arrivals() or self.checkpoints.expecting or self._settings.policy.follow):
            raise InputError(
                f"{path} holds no readable {', '.join(searched_suffixes())} file. Use --follow to wait for one, "
                "or --loader for other files."
            )

    def arrivals(self) -> dict[str, PolicySource]:
        """Adds and gives the checkpoints that have come into the folder."""
        assert self.checkpoints
        sources, folder = self.checkpoints.arrivals(), self.checkpoints.path
        paths = {label: f"{folder.name}/{label}" for label in sources}
        tasks = self._tasks_named(paths) if self._has_tasks else dict.fromkeys(paths)
        for label, task in tasks.items():
            self._add(label, sources[label], paths[label], task, in_folder=True)
        return {label: sources[label] for label in tasks}

    @property
    def _has_tasks(self) -> bool:
        return isinstance(self._settings.env.cases, Tasks)

    def _read_list(self, policies: Sequence[object]) -> None:
        if not policies:
            raise InputError("The list of policies is empty. Give at least one.")
        given, found, names = list[PolicySource](), list[Found](), list[str]()
        for each in policies:
            path = absolute_path(each)
            if path and (is_pattern(each) or (path.is_dir() and not agent_in(path))):
                found += search(each, self._settings)
                names.append(str(path))
            else:
                given.append(find_policy(each, self._settings))
                names.append(given[-1].name)
        self.name = ", ".join(names)
        roots = [each.root for each in found] + [Path(each.name).parent for each in given if os.path.isabs(each.name)]
        top = Path(os.path.commonpath(roots) if roots else "/")
        for label, source in self._with_servers_labels(labelled(given)).items():
            path_text = os.path.relpath(source.name, top.parent) if os.path.isabs(source.name) else label
            match = find_task(path_text, self._cases_by_task) if self._has_tasks else None
            self._add(label, source, path_text, match and match.task, in_folder=False)
        self._add_found({os.path.relpath(each.name, top): each for each in found}, top.parent)

    def _with_servers_labels(self, sources: dict[str, PolicySource]) -> dict[str, PolicySource]:
        """Servers keep their labels in a resumed run. Those at new addresses take the free ones, in order."""
        stored = {group.policy: label for label, group in self._stored.items() if is_server_address(group.policy)}
        names = [source.name for source in sources.values() if is_server_address(source.name)]
        free = (label for name, label in stored.items() if name not in names)
        labels = stored | dict(zip((name for name in names if name not in stored), free, strict=False))
        return {labels.get(source.name, label): source for label, source in sources.items()}

    def _add_found(self, found: dict[str, Found], above: Path) -> None:
        paths = {
            label: each.placeholders.get("task") or os.path.relpath(each.name, above) for label, each in found.items()
        }
        must_name_one = any("task" in each.placeholders for each in found.values())
        tasks, errors = self._tasks_named(paths, must_name_one), []
        for label, task in tasks.items():
            try:
                source = find_policy(found[label].name, self._settings)
            except (StatisticsError, UntrustedError):
                raise
            except InputError as error:
                errors.append(error)
                continue
            rest = os.path.relpath(found[label].without_placeholders, above)
            self._add(label, source, rest, task, in_folder=True, placeholders=found[label].placeholders)
        if errors and len(errors) == len(tasks):
            raise errors[0]
        for each in errors:
            warn(f"Skipped: {each}")

    def _tasks_named(self, paths: Mapping[str, str], must_name_one: bool = False) -> dict[str, str | None]:
        """By label, the task that each path names, if any. Those of tasks that the run does not play are left out."""
        matches = {label: find_task(path, self._cases_by_task) for label, path in paths.items()}
        tasks = _plainest_tasks(matches, must_name_one)
        has_several = len(set(self._env_names.values())) > 1
        others = [
            label
            for label, task in tasks.items()
            if task is None and (must_name_one or has_several or matches[label] or re.search(r"\w-v\d", paths[label]))
        ]
        if not (others and (must_name_one or any(tasks.values()))):
            return tasks
        known = ", ".join(filter(None, list(self._cases_by_task)[:10]))
        if len(others) == len(tasks):
            raise InputError(
                f"No policy is for a task of this run ({known}): the first is for {paths[others[0]]}. Check the "
                "environments and the policies' paths."
            )
        warn(f"Skipped, since their paths name no task of this run ({known}): {first_few(others, SKIPPED_NAMED)}.")
        skipped = set(others)
        return {label: task for label, task in tasks.items() if label not in skipped}

    def _add(
        self,
        label: str,
        source: PolicySource,
        path: str,
        task: str | None,
        in_folder: bool,
        placeholders: Mapping[str, str] = {},
    ) -> None:
        training = read_training(path, task or "", source.training, in_folder)
        training = with_named_facts(training, placeholders)
        self.sources[label] = source
        self.assignments[label] = [
            Assignment(
                case,
                "/".join(filter(None, (label, case.name))),
                case.name,
                replace(training, task=case.name or short_env_name(self._env_names[case.name])),
            )
            for case in (self._cases if task is None else self._cases_by_task[task])
        ]


def _plainest_tasks(matches: Mapping[str, TaskMatch | None], whole_text: bool) -> dict[str, str | None]:
    """Keeps only the most exact matches: if one folder is named reach, then reach-wall is not for the task reach."""
    least_doubt = defaultdict[tuple[str, int], int](lambda: 2)
    for each in filter(None, matches.values()):
        least_doubt[each.task, each.depth] = min(each.doubt, least_doubt[each.task, each.depth])

    def is_meant(found: TaskMatch) -> bool:
        if whole_text:
            return found.match[0] == found.match.string
        return found.doubt == least_doubt[found.task, found.depth]

    return {label: found.task if found and is_meant(found) else None for label, found in matches.items()}


def lone_assignments(cases: Sequence[Case]) -> list[Assignment]:
    return [Assignment(case, case.name, case.name, None) for case in cases]


def with_named_facts(training: Training, facts: Mapping[str, str]) -> Training:
    """What the user has named replaces what was read from the path and the file."""
    if "algorithm" in facts:
        training = replace(training, algorithm=facts["algorithm"], folder=None)
    steps = read_count(facts["steps"]) if "steps" in facts else training.steps
    return replace(training, seed=facts.get("seed", training.seed), steps=steps)


def labelled(policies: Sequence[PolicySource]) -> dict[str, PolicySource]:
    """By the shortest ends of their names that tell them apart."""
    for depth in range(1, 8):
        labels = ["/".join(policy.name.split("/")[-depth:]) for policy in policies]
        if len(set(labels)) == len(labels):
            return dict(zip(labels, policies, strict=True))
    return {f"{number}-{Path(policy.name).name}": policy for number, policy in enumerate(policies, 1)}


def has_policy_column(cases: Sequence[Case]) -> bool:
    return any("policy" in filled_fields(case.fields) for case in cases)


def read_policy_column(
    policies: PolicySet, settings: Settings, cases: Sequence[Case], env_names: Mapping[str, str], chosen: Sequence[Case]
) -> None:
    """Fills the set with the `chosen` cases. Their tasks' names, and so their seeds, are as among all `cases`."""
    sources = _load(chosen, settings)
    by_label = labelled(list({source.name: source for source in sources.values()}.values()))
    labels = {source.name: label for label, source in by_label.items()}
    tasks = _task_names(cases, env_names)
    folders = [Path(name).parent for name in labels if os.path.isabs(name)]
    above = Path(os.path.commonpath(folders) if folders else "/").parent
    group_names = set()
    for number, case in enumerate(cases, 1):
        if case.name not in sources:
            continue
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


def _located(policy: str, cases_file: object) -> str:
    """A relative path is from the working folder, or else from the folder of the cases file."""
    if not isinstance(cases_file, str | os.PathLike) or policy == "random":
        return policy
    file = re.sub(r"(?<=\.py):.*", "", policy)
    folder = Path(os.path.expanduser(cases_file)).parent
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
    counts = Counter(env_names.values())
    short_names = Counter(map(short_env_name, set(env_names.values())))
    varies = {key for key, seen in values.items() if len(set(seen)) > 1 or len(seen) < counts[key[0]]}
    names = {}
    for case in cases:
        env = env_names[case.name]
        differences = [f"{name}={value}" for name, value in scenarios[case.name].items() if (env, name) in varies]
        shown_env = short_env_name(env) if short_names[short_env_name(env)] == 1 else env
        names[case.name] = str(filled_fields(case.fields).get("task", " ".join([shown_env, *differences])))
    return names
