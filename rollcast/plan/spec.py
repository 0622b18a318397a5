"""The groups of a run: each policy in each case."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rollcast import usercode
from rollcast.actors.observer import read_observe
from rollcast.analysis.benchmark import reference_scores
from rollcast.data.agents import OTHER_AGENTS
from rollcast.data.groups import FIRST_RULES, GENERATION, RULES, SEED_COUNT, STAGES, Case, Group, field_name
from rollcast.data.variation import OPTIONS, Variation
from rollcast.data.warnings import warn
from rollcast.envs.external.batch import find_env
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.source import EnvSource
from rollcast.envs.wrappers import read_wrappers
from rollcast.errors import InputError
from rollcast.options.image_edits import split_edits
from rollcast.options.secrets import without_secrets
from rollcast.options.settings import ARGUMENTS, Settings
from rollcast.options.stored import as_json
from rollcast.plan.cases import chosen_cases, read_cases
from rollcast.plan.policy_set import (
    FREE_FIELD,
    Assignment,
    PolicySet,
    has_policy_column,
    lone_assignments,
    read_policy_column,
)
from rollcast.policies.finding import NO_POLICY, find_agent_policies
from rollcast.policies.ppo import TRAINING_POLICY
from rollcast.policies.source import PolicySource
from rollcast.policies.weights import Weights
from rollcast.recording.formats import CALLER, Description, rules_of
from rollcast.recording.run_folder import safe_name
from rollcast.runtime.store import with_urls

CASES_AS_STORED = "The run goes on with the cases that it stored, and not with those that --cases gives now."
OTHER_CASES = (
    "This is not the run to resume: --cases does not give the cases that it began with. They have changed, or an "
    "earlier release misread them. --allow-changes goes on with the stored ones. To play these, choose another --out."
)


def as_mixed(spec: GroupSpec, case: Case) -> GroupSpec:
    """The case's group, for a stream in which it is drawn among others."""
    return replace(spec.with_group(is_mixed=True, cycle=case.episodes, definition=case.digest()), episodes=0)


class RunSpec:
    """Turns the user's environment, policy and cases into specs of groups. It raises InputError for what it cannot."""

    def __init__(
        self,
        env: object,
        policy: object,
        settings: Settings,
        may_reseed: bool = True,
        caller_acts: bool = False,
        stored: Description | None = None,
        stored_groups: Iterable[Group] = (),
        stored_cases: Iterable[Case] = (),
    ) -> None:
        """With `caller_acts` there is no policy: the caller's own code chooses the actions, as for `make_vec`.

        `stored` describes the run that is resumed. `stored_cases` stand in for a file that no longer gives them.
        """
        self._stored_cases = stored["cases_checksum"] if stored else ""
        self._stored_folder = stored["working_folder"] if stored else os.getcwd()
        self._rules = rules_of(stored) if stored else RULES
        self._may_reseed, self.caller_acts = may_reseed, caller_acts
        self._settings, self.env = settings, find_env(env, settings.env)
        self.wrappers = read_wrappers(settings.env)
        self._observe = read_observe(settings)
        self.agent_policies = find_agent_policies(settings)
        self._keeps_stored_cases = False
        self._read_cases(list(stored_cases))
        self._check_not_varied("--env-arg", settings.env.env_args, None)
        for case in self.cases:
            self._check_not_varied(f"the case {case.name!r}", case.env_args, case.options)
        env_names = {name: each.name for name, each in self._envs.items()}
        self._policy_set = policies = PolicySet(settings, self.cases, env_names, stored_groups)
        if caller_acts:
            policies.name = CALLER
            policies.assignments[""] = lone_assignments(self.cases)
        elif settings.policy.follow or not ((policy is None or policy is NO_POLICY) and has_policy_column(self.cases)):
            policies.read(policy)
        elif stored and stored["policy"] == "random":
            warn(FREE_FIELD.format(why="this run began without using it"))
            policies.read(policy)
        else:
            env_names = {case.name: self._env_name(case) for case in self._all_cases}
            read_policy_column(policies, settings, self._all_cases, env_names, self.cases)
        self.policies, self.checkpoints = policies.sources, policies.checkpoints
        if settings.policy.shared_inference and "" not in self.policies:
            raise InputError("--shared-inference serves one policy. Evaluate checkpoints without it.")
        if "" not in self.policies:
            for case in self.cases:
                reference_scores(case.name, case.fields)
        self._check_fields_are_read(self.cases, self._envs)
        self._subfolders: dict[tuple[str, str], str] = {}
        self._taken_subfolders: set[str] = set()  # in lower case

    def _check_not_varied(
        self, giver: str, env_args: Mapping[str, object], options: Mapping[str, object] | None
    ) -> None:
        for key in self._settings.env.vary.keys() & {*env_args, *(f"{OPTIONS}{name}" for name in options or ())}:
            raise InputError(f"{key} is set both by --vary and by {giver}. Keep one.")

    def _check_fields_are_read(self, cases: Iterable[Case], envs: Mapping[str, EnvSource]) -> None:
        """A free field that is named as an argument of the environment was surely meant as one."""
        if self._rules == FIRST_RULES:
            return
        sources = [*self.policies.values(), *self.agent_policies.values()]
        checked = set[tuple[str, str]]()
        parameters: dict[str, list[str]] = {}  # by environment
        for case in cases:
            env = envs[case.name]
            given = {*case.env_args, *self._settings.env.env_args, *self._settings.env.vary}
            for name in case.fields:
                if name in given or (env.name, name) in checked:
                    continue
                checked.add((env.name, name))
                if env.name not in parameters:
                    parameters[env.name] = env.parameter_names()
                meant = [
                    each for each in parameters[env.name] if each.lower() == field_name(name) and each not in given
                ]
                if meant and not any(source.reads_field(name) for source in sources):
                    raise InputError(
                        f"The cases have a column {name}, which nothing reads, and {env.name} has an argument of that "
                        f"name. To set it, name the column env_args.{meant[0]}. Otherwise give the column another name."
                    )

    def _read_cases(self, stored_cases: list[Case]) -> None:
        source, names = self._settings.env.cases, self._settings.env.case
        stored_cases = [] if source is None else stored_cases
        with contextlib.suppress(InputError) if stored_cases else contextlib.nullcontext():
            self._set_cases([Case()] if source is None else read_cases(source, self._rules), names if source else ())
            if not stored_cases or self._cases_checksum() == self._stored_cases:
                return
        if not self._settings.output.allow_changes:
            raise InputError(OTHER_CASES)
        warn(CASES_AS_STORED)
        self._set_cases(stored_cases)
        self._keeps_stored_cases = True

    def _set_cases(self, cases: list[Case], names: Sequence[str] = ()) -> None:
        self.cases = chosen_cases(cases, names)
        # In a table of policies, a row's seeds depend on the rows that --case leaves out.
        self._all_cases = cases if has_policy_column(self.cases) and self._rules != FIRST_RULES else self.cases
        self._envs = {case.name: self._env_of(case) for case in self.cases}

    def _cases_checksum(self) -> str:
        if self._keeps_stored_cases:
            return str(self._stored_cases)
        cases = [vars(case) | {"env": self._env_name(case), "episodes": None} for case in self._all_cases]
        with_secrets, text = (json.dumps(as_json(each), sort_keys=True) for each in (cases, without_secrets(cases)))
        # It leaves out the working folder, which may move. An earlier release took that in, and the secrets too.
        texts = [text.replace(json.dumps(f"{folder}/")[:-1], '"') for folder in (os.getcwd(), self._stored_folder)]
        checksums = [hashlib.sha256(each.encode()).hexdigest() for each in (*texts, text, with_secrets)]
        return self._stored_cases if self._stored_cases in checksums else checksums[0]

    def envs(self) -> list[EnvSource]:
        return list({id(env): env for env in self._envs.values()}.values())

    def arguments(self) -> list[Any]:
        """All that the user's code is given."""
        cases = [(case.env_args, case.options, case.fields) for case in self.cases]
        return [*(self._settings.keywords()[name] for name in ARGUMENTS), self.wrappers, cases]

    def _env_name(self, case: Case) -> str:
        """A case that is not played may name an environment that is not installed."""
        try:
            return (self._envs.get(case.name) or self._env_of(case)).name
        except InputError:
            return str(case.env)

    def _env_of(self, case: Case) -> EnvSource:
        try:
            return self.env if case.env is None else find_env(case.env, self._settings.env)
        except InputError as error:
            raise InputError(f"In the case {case.name!r}: {error}") from None

    @property
    def is_plain(self) -> bool:
        """Whether there is one group, with no set count of episodes."""
        return (self.caller_acts or "" in self.policies) and self._settings.env.cases is None

    def weight_patterns(self) -> list[str]:
        """With `policy_for`, the patterns whose policies take weights. Without it, none."""
        sources = dict(zip([OTHER_AGENTS], self.policies.values(), strict=False)) | self.agent_policies
        return [pattern for pattern, each in sources.items() if self.agent_policies and each.takes_weights()]

    def cases_of(self, label: str) -> list[Case]:
        return [assignment.case for assignment in self._policy_set.assignments[label]]

    def arrivals(self) -> dict[str, PolicySource]:
        """The checkpoints that have come into the folder since the last call."""
        return self._policy_set.arrivals()

    def wait_for_checkpoints(self) -> None:
        """Until none in the folder is being written."""
        while self.checkpoints and self.checkpoints.expecting and not self._settings.policy.follow:
            time.sleep(0.5)
            self.arrivals()
        if not (self.policies or self._settings.policy.follow):
            raise InputError(f"{self._policy_set.name} holds no readable checkpoint. Copy or save them again.")

    def describe(self) -> dict[str, Any]:
        lone = self.policies.get("")
        agent_policies = [
            [pattern, with_urls(each.name), each.checksum] for pattern, each in self.agent_policies.items()
        ]
        return {
            **({"agent_policies": agent_policies} if agent_policies else {}),
            "env": self.env.name,
            "policy": with_urls(self._policy_set.name),
            "policy_checksum": lone.checksum if lone else "",
            "policy_details": lone.details if lone else {},
            "cases_checksum": "" if self._settings.env.cases is None else self._cases_checksum(),
        }

    def named_files(self) -> list[Path]:
        """The user's files that other nodes need."""
        settings = self._settings
        names = [each.name for env in self._envs.values() for each in (env, *env.by_slot)]
        names += [policy.name for policy in (*self.policies.values(), *self.agent_policies.values())]
        return usercode.named_files(
            [
                settings.scoring.rank_by,
                settings.scoring.success,
                *settings.env.env_args.values(),
                *(value for values in Variation(settings.env.vary).lists.values() for value in values),
                *settings.policy.policy_args.values(),
                *(split_edits(source)[0] for source in (*settings.frames.picture, *self._observe.values())),
                settings.frames.adjust_camera,
                settings.videos.clip_when,
                settings.policy.loader,
                *(file for policy in self.policies.values() for file in policy.files),
                *(name for name, _ in self.wrappers),
                *filter(usercode.is_reference, names),
                *(value for case in self.cases for value in case.env_args.values()),
            ]
        )

    def group_specs(self, policies: dict[str, PolicySource], episodes: int) -> list[GroupSpec]:
        """One for each policy in each case. `episodes` is for each group whose case does not say."""
        sources: Mapping[str, PolicySource | None] = {"": None} if self.caller_acts else policies
        return [
            self._group_spec(label, policy, assignment, self._envs[assignment.case.name], episodes)
            for label, policy in sources.items()
            for assignment in self._policy_set.assignments[label]
        ]

    def _specs_for(self, cases: Sequence[Case], names: Sequence[str]) -> list[GroupSpec]:
        """For the lone policy in cases that come later. `names` are their groups'."""
        envs = {case.name: self.env if case.env is None else self._env_of(case) for case in cases}
        for case in cases:
            self._check_not_varied(f"the case {case.name!r}", case.env_args, case.options)
        if has_policy_column(cases):
            raise InputError("These cases are played by the rollout's policy. Take out their column policy.")
        self._check_fields_are_read(cases, envs)
        assignments = (Assignment(case, name, name, None) for case, name in zip(cases, names, strict=True))
        specs = [self._group_spec("", self.policies[""], each, envs[each.case.name], 0) for each in assignments]
        return [spec.with_group(case=case.name) for spec, case in zip(specs, cases, strict=True)]

    def stream_specs(self, cases: Mapping[str, Case]) -> list[GroupSpec]:
        """For a stream over these cases, which are given by the names of their groups."""
        return list(map(as_mixed, self._specs_for(list(cases.values()), list(cases)), cases.values()))

    def play_plain_as(self, case: Case) -> None:
        """For a run that plays only cases which come later. Its environment may not be built without one's values."""
        self._envs[""] = self.env if case.env is None else self._env_of(case)
        self._policy_set.assignments[""] = lone_assignments([replace(case, name="", episodes=None)])

    def _group_spec(
        self, label: str, policy: PolicySource | None, assignment: Assignment, env: EnvSource, episodes: int
    ) -> GroupSpec:
        config, case, subfolders = self._settings.env, assignment.case, [""]
        for kind, name in (("checkpoints", label), ("cases", assignment.case_name)):
            if name:
                subfolders.append(f"{subfolders[-1]}/{self._subfolder(kind, name)}".lstrip("/"))
        group = Group(
            name=assignment.group_name,
            case=assignment.case_name,
            env=env.name,
            env_args={**(policy.env_args if policy else {}), **config.env_args, **case.env_args},
            wrappers=(*self.wrappers, *(policy.wrappers if policy else ())),
            options=case.options,
            varied=dict(config.vary),
            max_steps=case.max_steps or config.max_steps,
            observe=self._observe,
            team=self._settings.scoring.team,
            first_seed=case.seed,
            fields=case.fields,
            policy_label=label,
            policy=with_urls(policy.name) if policy and label else "",
            policy_checksum=policy.checksum if policy else "",
            training=asdict(assignment.training) if assignment.training else {},
            subfolders=tuple(subfolders),
            rules=self._rules,
            seeded=config.seeding == "episode" and not self.caller_acts,
            build_seed=None if self.caller_acts else config.seed % SEED_COUNT,
        )
        policy = policy and replace(policy, for_agents=self.agent_policies, reads_booleans=self._rules != FIRST_RULES)
        count = 0 if self.is_plain else case.episodes or episodes
        return GroupSpec(group, env, policy, may_reseed=self._may_reseed, episodes=count)

    def generation(
        self, number: int, members: list[tuple[dict[str, Any], Weights]], episodes: int, case: str
    ) -> list[GroupSpec]:
        """Each member is an individual's environment arguments and weights."""
        (plain,) = self.group_specs(self.policies, 0)
        subfolder = f"{GENERATION}{number:04}"
        specs = []
        for place, (env_args, weights) in enumerate(members):
            self._check_not_varied("an individual", env_args, None)
            group = replace(
                plain.group,
                name=f"{subfolder}/{place}",
                case=case,
                env_args=plain.group.env_args | env_args,
                individual=place,
                subfolders=(subfolder,),
            )
            specs.append(replace(plain, group=group, weights=weights, episodes=episodes))
        return specs

    def stage(self, number: int, label: str, weights: Weights, episodes: int, cases: Sequence[Case]) -> list[GroupSpec]:
        """An evaluation in the middle of training: a generation, under a name of its own, with one for each case."""
        (spec,) = self.generation(number, [({}, weights)], episodes, case="")
        # The folders of `rollcast train` have been stored under their generations' numbers.
        keeps_number = self.policies[""].name == TRAINING_POLICY
        subfolders = spec.group.subfolders if keeps_number else (self._subfolder("stages", label),)
        specs, name = [], f"{STAGES}{label}"
        for place, (each, case) in enumerate(
            zip(self._specs_for(cases, [case.name for case in cases]), cases, strict=True)
        ):
            own = (f"{subfolders[0]}/{each.group.subfolders[-1]}",)
            each = each.with_group(name=f"{name}/{case.name}", individual=place, subfolders=own)
            specs.append(replace(each, weights=weights, episodes=case.episodes or episodes))
        return specs or [spec.with_group(name=name, subfolders=subfolders)]

    def _subfolder(self, kind: str, name: str) -> str:
        """A folder of its own, also for names that differ only in case or in what a path cannot hold."""
        if (kind, name) not in self._subfolders:
            subfolder = f"{kind}/{safe_name(name)}"
            taken = self._taken_subfolders
            self._subfolders[kind, name] = f"{subfolder}~{len(taken)}" if subfolder.lower() in taken else subfolder
            taken.add(self._subfolders[kind, name].lower())
        return self._subfolders[kind, name]
