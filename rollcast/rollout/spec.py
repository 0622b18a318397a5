"""The groups of a run: each policy in each case."""

import contextlib
import hashlib
import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcast import usercode
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.observer import read_observe
from rollcast.core.errors import InputError
from rollcast.core.groups import Group
from rollcast.core.image_edits import split_edits
from rollcast.core.seeding import SEED_COUNT
from rollcast.core.settings import Settings
from rollcast.core.storable import as_json
from rollcast.envs.cases import Case, read_cases
from rollcast.envs.external.source import find_env
from rollcast.envs.source import EnvSource
from rollcast.envs.wrapping import read_wrappers
from rollcast.policies.checkpoints import CheckpointFolder
from rollcast.policies.finding import NO_POLICY, agent_in, find_policy
from rollcast.policies.loaders import SUFFIXES
from rollcast.policies.source import PolicySource
from rollcast.policies.weights import Weights
from rollcast.recording.formats import CALLER
from rollcast.recording.run_folder import safe_name

log = logging.getLogger("rollcast")
MISREAD_CASES = (
    "This run began with a misread cases file: it repeats a key, has a number as a name, or wraps its JSON in "
    '{"cases": ...}. The run goes on with the cases as they were read then. Start a new run to correct them.'
)


class RunSpec:
    """Turns the user's environment, policy and cases into specs of groups. It raises InputError for what it cannot."""

    def __init__(
        self,
        env: Any,
        policy: Any,
        settings: Settings,
        may_reseed: bool = True,
        caller_acts: bool = False,
        stored_cases_checksum: str = "",
    ) -> None:
        """With `caller_acts` there is no policy: the caller's own code chooses the actions, as for `make_vec`."""
        self._may_reseed, self.caller_acts = may_reseed, caller_acts
        self._settings, self.env = settings, find_env(env, settings.env)
        self.wrappers = read_wrappers(settings.env)
        self._observe = read_observe(settings)
        self._read_cases(stored_cases_checksum)
        self.checkpoints: CheckpointFolder | None = None
        self.policies: dict[str, PolicySource] = {}  # by label; a lone policy has none
        path = Path(os.path.abspath(os.path.expanduser(policy))) if isinstance(policy, str | os.PathLike) else None
        if path and policy != "random" and path.is_dir() and (settings.policy.follow or not agent_in(path)):
            self.checkpoints = CheckpointFolder(path, settings)
            self.policies = self.checkpoints.arrivals()
            if not (self.policies or self.checkpoints.expecting or settings.policy.follow):
                raise InputError(f"{path} holds no readable {', '.join(SUFFIXES)} file. Use --follow to wait for one.")
        elif settings.policy.follow:
            raise InputError(
                "--follow watches a folder of checkpoints. Give that folder, which must exist, as --policy."
            )
        elif isinstance(policy, list | tuple):
            self.policies = _labelled([find_policy(each, settings) for each in policy])
        elif not caller_acts:
            self.policies = {"": find_policy(policy, settings)}
        if settings.policy.shared_inference and "" not in self.policies:
            raise InputError("--shared-inference serves one policy. Evaluate checkpoints without it.")
        has_policy_column = any("policy" in map(str.lower, case.fields) for case in self.cases)
        if has_policy_column and (policy is None or policy is NO_POLICY):
            log.warning(
                "The cases have a column named policy, but that is only a free field: every case is played by the "
                "random policy. Give --policy, and repeat it to play several."
            )
        self._subfolders: dict[tuple[str, str], str] = {}
        self._taken_subfolders: set[str] = set()  # in lower case

    def _read_cases(self, stored_checksum: str) -> None:
        """A resumed run keeps the cases that it began with, also where the first release misread the file."""
        source = self._settings.env.cases
        for as_first_release in (False, True) if stored_checksum and source is not None else ():
            with contextlib.suppress(InputError):
                self._set_cases(read_cases(source, as_first_release))
                if self._cases_checksum() == stored_checksum:
                    if as_first_release:
                        log.warning(MISREAD_CASES)
                    return
        self._set_cases([Case()] if source is None else read_cases(source))

    def _set_cases(self, cases: list[Case]) -> None:
        self.cases = cases
        self._envs = {case.name: self.env if case.env is None else self._env_of(case) for case in cases}

    def _cases_checksum(self) -> str:
        cases = [vars(case) | {"env": self._envs[case.name].name, "episodes": None} for case in self.cases]
        return hashlib.sha256(json.dumps(as_json(cases), sort_keys=True).encode()).hexdigest()

    def _env_of(self, case: Case) -> EnvSource:
        try:
            return find_env(case.env, self._settings.env)
        except InputError as error:
            raise InputError(f"In the case {case.name!r}: {error}") from None

    @property
    def is_plain(self) -> bool:
        """Whether there is one group, with no set count of episodes."""
        return (self.caller_acts or "" in self.policies) and self._settings.env.cases is None

    def describe(self) -> dict[str, Any]:
        lone = self.policies.get("")
        names = (
            str(self.checkpoints.path) if self.checkpoints else ", ".join(each.name for each in self.policies.values())
        )
        return {
            "env": self.env.name,
            "policy": CALLER if self.caller_acts else names,
            "policy_checksum": lone.checksum if lone else "",
            "policy_details": lone.details if lone else {},
            "cases_checksum": "" if self._settings.env.cases is None else self._cases_checksum(),
        }

    def named_files(self) -> list[Path]:
        """The user's files that other nodes need."""
        settings = self._settings
        names = [each.name for env in self._envs.values() for each in (env, *env.by_slot)]
        names += [policy.name for policy in self.policies.values()]
        return usercode.named_files(
            [
                settings.scoring.rank_by,
                settings.scoring.success,
                *settings.env.env_args.values(),
                *settings.policy.policy_args.values(),
                *(split_edits(source)[0] for source in (*settings.frames.picture, *self._observe.values())),
                settings.frames.adjust_camera,
                settings.videos.clip_when,
                *(name for name, _ in self.wrappers),
                *filter(usercode.is_reference, names),
                *(value for case in self.cases for value in case.env_args.values()),
            ]
        )

    def group_specs(self, policies: dict[str, PolicySource], episodes: int) -> list[GroupSpec]:
        """One for each policy in each case. `episodes` is for each group whose case does not say."""
        labelled = [("", None)] if self.caller_acts else list(policies.items())
        return [self._group_spec(label, policy, case, episodes) for label, policy in labelled for case in self.cases]

    def _group_spec(self, label: str, policy: PolicySource | None, case: Case, episodes: int) -> GroupSpec:
        config, subfolders = self._settings.env, [""]
        for kind, name in (("checkpoints", label), ("cases", case.name)):
            if name:
                subfolders.append(f"{subfolders[-1]}/{self._subfolder(kind, name)}".lstrip("/"))
        group = Group(
            name="/".join(filter(None, (label, case.name))),
            case=case.name,
            env=self._envs[case.name].name,
            env_args={**(policy.env_args if policy else {}), **config.env_args, **case.env_args},
            wrappers=(*self.wrappers, *(policy.wrappers if policy else ())),
            options=case.options,
            max_steps=case.max_steps or config.max_steps,
            observe=self._observe,
            first_seed=case.seed,
            fields=case.fields,
            policy_label=label,
            policy_checksum=policy.checksum if policy else "",
            subfolders=tuple(subfolders),
            seeded=config.seeding == "episode" and not self.caller_acts,
            build_seed=None if self.caller_acts else config.seed % SEED_COUNT,
        )
        count = 0 if self.is_plain else case.episodes or episodes
        return GroupSpec(group, self._envs[case.name], policy, may_reseed=self._may_reseed, episodes=count)

    def generation(
        self, number: int, members: list[tuple[dict[str, Any], Weights]], episodes: int, case: str
    ) -> list[GroupSpec]:
        """Each member is an individual's environment arguments and weights."""
        (plain,), subfolder, specs = self.group_specs(self.policies, 0), f"generation-{number:04}", []
        for place, (env_args, weights) in enumerate(members):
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

    def _subfolder(self, kind: str, name: str) -> str:
        """A folder of its own, also for names that differ only in case or in what a path cannot hold."""
        if (kind, name) not in self._subfolders:
            subfolder, taken = f"{kind}/{safe_name(name)}", self._taken_subfolders
            self._subfolders[kind, name] = f"{subfolder}~{len(taken)}" if subfolder.lower() in taken else subfolder
            taken.add(self._subfolders[kind, name].lower())
        return self._subfolders[kind, name]


def _labelled(policies: list[PolicySource]) -> dict[str, PolicySource]:
    """By the shortest ends of their names that tell them apart."""
    if not policies:
        raise InputError("The list of policies is empty. Give at least one.")
    for depth in range(1, 8):
        labels = ["/".join(policy.name.split("/")[-depth:]) for policy in policies]
        if len(set(labels)) == len(labels):
            return dict(zip(labels, policies, strict=True))
    return {f"{number}-{Path(policy.name).name}": policy for number, policy in enumerate(policies, 1)}
