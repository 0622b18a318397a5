"""The groups of a run: each policy in each case."""

import hashlib
import json
import logging
import os
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rollcast import usercode
from rollcast.actors.group_spec import GroupSpec
from rollcast.core.errors import InputError
from rollcast.core.jobs import Group
from rollcast.core.seeding import SEED_COUNT
from rollcast.core.settings import Settings
from rollcast.core.storable import as_json
from rollcast.envs.cases import Case, read_cases
from rollcast.envs.source import EnvSource
from rollcast.envs.wrapping import read_wrappers
from rollcast.policies.finding import NO_POLICY, agent_in, find_policy
from rollcast.policies.loaders import SUFFIXES
from rollcast.policies.source import PolicySource
from rollcast.policies.torch_files import torch_file_kind
from rollcast.policies.weights import Weights
from rollcast.recording.run_folder import safe_name
from rollcast.usercode import Portable

log = logging.getLogger("rollcast")
SETTLED_SECONDS = 1  # a checkpoint that changed more recently may be half written
ABANDONED_SECONDS = 30  # one that is still unreadable after this long is broken
CALLER = PolicySource("<the caller>", "", "", Portable({}))  # stands for the policy where the caller gives the actions


class Entry(NamedTuple):
    spec: GroupSpec
    episodes: int  # 0 for the plain group, which has all the numbers that others have not taken


class CheckpointFolder:
    """A folder that training may still be adding to."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self.path, self._settings = path, settings
        self._seen: set[Path] = set()
        self.expecting = False  # whether one is being written

    def _is_checkpoint(self, path: Path) -> bool:
        # Other .pt files, such as an optimiser's state, often lie beside the checkpoints.
        is_script = self._settings.policy.trust_code and path.suffix == ".pt" and torch_file_kind(path) == "script"
        return path.suffix in SUFFIXES or is_script

    def arrivals(self) -> dict[str, PolicySource]:
        files = [path for path in self.path.iterdir() if self._is_checkpoint(path) and not path.name.startswith(".")]
        found, self.expecting = {}, False
        for path in sorted(set(files) - self._seen, key=_natural):
            age = abs(time.time() - path.stat().st_mtime) if path.exists() else 0
            try:
                if age > SETTLED_SECONDS:
                    found[path.name] = find_policy(path, self._settings)
                    self._seen.add(path)
            except InputError as error:
                if age > ABANDONED_SECONDS:
                    log.warning(f"Skipped: {error}")
                    self._seen.add(path)
            self.expecting |= path not in self._seen
        return found


def _natural(path: Path) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


class RunSpec:
    """Built in the caller's thread: it checks all that needs no actor."""

    def __init__(self, env: Any, policy: Any, settings: Settings, may_reseed: bool = True) -> None:
        self._may_reseed = may_reseed
        self._settings, self.env = settings, EnvSource.find(env)
        self.wrappers = read_wrappers(settings.env.wrappers)
        self.cases = [Case()] if settings.env.cases is None else read_cases(settings.env.cases)
        self._envs = {case.name: self.env if case.env is None else self._env_of(case) for case in self.cases}
        self.folder: CheckpointFolder | None = None
        self.policies: dict[str, PolicySource] = {}  # by label; a lone policy has none
        path = Path(os.path.abspath(os.path.expanduser(policy))) if isinstance(policy, str | os.PathLike) else None
        if path and policy != "random" and path.is_dir() and (settings.policy.follow or not agent_in(path)):
            self.folder = CheckpointFolder(path, settings)
            self.policies = self.folder.arrivals()
            if not (self.policies or self.folder.expecting or settings.policy.follow):
                raise InputError(f"{path} holds no readable {', '.join(SUFFIXES)} file. Use --follow to wait for one.")
        elif settings.policy.follow:
            raise InputError(
                "--follow watches a folder of checkpoints. Give that folder, which must exist, as --policy."
            )
        elif isinstance(policy, list | tuple):
            self.policies = _labelled([find_policy(each, settings) for each in policy])
        else:
            self.policies = {"": policy if policy is CALLER else find_policy(policy, settings)}
        if settings.policy.shared_inference and "" not in self.policies:
            raise InputError("--shared-inference serves one policy. Evaluate checkpoints without it.")
        if (policy is None or policy is NO_POLICY) and any(
            "policy" in map(str.lower, each.fields) for each in self.cases
        ):
            log.warning(
                "The cases have a column named policy, but that is only a free field: every case is played by the "
                "random policy. Give --policy, and repeat it to play several."
            )
        self._subfolders: dict[tuple[str, str], str] = {}

    def _env_of(self, case: Case) -> EnvSource:
        try:
            return EnvSource.find(case.env)
        except InputError as error:
            raise InputError(f"In the case {case.name!r}: {error}") from None

    @property
    def is_plain(self) -> bool:
        """One group, whose episodes are numbered without end."""
        return "" in self.policies and self._settings.env.cases is None

    def describe(self) -> dict[str, Any]:
        lone = self.policies.get("")
        names = str(self.folder.path) if self.folder else ", ".join(each.name for each in self.policies.values())
        cases = [vars(case) | {"env": self._envs[case.name].name, "episodes": None} for case in self.cases]
        digest = hashlib.sha256(json.dumps(as_json(cases), sort_keys=True).encode()).hexdigest()
        return {
            "env": self.env.name,
            "policy": names,
            "policy_checksum": lone.checksum if lone else "",
            "policy_details": lone.details if lone else {},
            "cases_checksum": "" if self._settings.env.cases is None else digest,
        }

    def named_files(self) -> list[Path]:
        settings = self._settings
        values = [
            settings.scoring.rank_by,
            settings.scoring.success,
            *settings.env.env_args.values(),
            *settings.policy.policy_args.values(),
        ]
        values += [
            *settings.frames.picture,
            settings.frames.adjust_camera,
            settings.videos.clip_when,
            *(name for name, _ in self.wrappers),
        ]
        names = [each.name for env in self._envs.values() for each in (env, *env.by_slot)] + [
            policy.name for policy in self.policies.values()
        ]
        values += [name for name in names if usercode.is_reference(name)]
        return usercode.named_files([*values, *(value for case in self.cases for value in case.env_args.values())])

    def entries(self, policies: dict[str, PolicySource], episodes: int) -> list[Entry]:
        """`episodes` is for each group whose case does not say."""
        entries, settings = [], self._settings
        for label, policy in policies.items():
            for case in self.cases:
                subfolders = [""]
                for kind, name in (("checkpoints", label), ("cases", case.name)):
                    subfolders += [f"{subfolders[-1]}/{self._subfolder(kind, name)}".lstrip("/")] if name else []
                group = Group(
                    name="/".join(filter(None, (label, case.name))),
                    case=case.name,
                    env=self._envs[case.name].name,
                    env_args={**policy.env_args, **settings.env.env_args, **case.env_args},
                    wrappers=(*self.wrappers, *policy.wrappers),
                    options=case.options,
                    max_steps=case.max_steps or settings.env.max_steps,
                    first_seed=case.seed,
                    fields=case.fields,
                    policy_label=label,
                    policy_checksum=policy.checksum,
                    subfolders=tuple(subfolders),
                    seeded=settings.env.seeding == "episode" and policy is not CALLER,
                    build_seed=None if policy is CALLER else settings.env.seed % SEED_COUNT,
                )
                count = 0 if self.is_plain else case.episodes or episodes
                source = None if policy is CALLER else policy
                entries.append(
                    Entry(GroupSpec(group, self._envs[case.name], source, may_reseed=self._may_reseed), count)
                )
        return entries

    def generation(
        self, number: int, members: list[tuple[dict[str, Any], Weights]], episodes: int, case: str
    ) -> list[Entry]:
        """Each member is an individual's environment arguments and weights."""
        ((plain, _),), subfolder, entries = self.entries(self.policies, 0), f"generation-{number:04}", []
        for place, (env_args, weights) in enumerate(members):
            group = replace(
                plain.group, name=f"{subfolder}/{place}", case=case, individual=place, subfolders=(subfolder,)
            )
            group = replace(group, env_args=group.env_args | env_args)
            entries.append(Entry(replace(plain, group=group, weights=weights), episodes))
        return entries

    def _subfolder(self, kind: str, name: str) -> str:
        """A folder of its own, also for names that differ only in case or in what a path cannot hold."""
        if (kind, name) not in self._subfolders:
            subfolder, taken = f"{kind}/{safe_name(name)}", {each.lower() for each in self._subfolders.values()}
            self._subfolders[kind, name] = f"{subfolder}~{len(taken)}" if subfolder.lower() in taken else subfolder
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
