"""A suite: a cases file with the settings of a protocol, and the fingerprints of the simulator that it is for."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.actors.probes.start import Start
from rollcast.data.records import Array
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError, first_few
from rollcast.options.secrets import without_secrets
from rollcast.options.settings import ARGUMENTS, MOST_EPISODES, OPTIONS, Settings
from rollcast.options.stored import as_json
from rollcast.plan.cases import read_cases
from rollcast.plan.spec import RunSpec
from rollcast.policies.remote.source import MAPPING_ARGS
from rollcast.policies.source import PolicySource, is_server_address
from rollcast.recording.formats import StoredProtocol
from rollcast.usercode import Portable

# The options that can change a score. The seed is the user's to choose, as in the benchmarks' own loops.
SCORED = (
    "wrappers",
    "max_steps",
    "vary",
    "seeding",
    "in_order",
    "observe",
    "latency",
    "success",
    "success_when",
    "team",
)
ROUNDING, CLEAR_LEVELS = 1e-4, 3  # between two states; and between images, on average
NAMED = 5
SEED = ("{seed}", {"seed": None})  # the second is how YAML reads it without quotes


@dataclass(frozen=True)
class Suite:
    """What a suite's file says."""

    label: str  # suite:NAME, in a form that holds in any folder
    path: Path
    env: str
    episodes: int  # of a case that does not say
    cases: dict[str, Any]  # as `cases=` takes them
    name: str
    source: str = ""
    install: str = ""  # the commands for the simulator that is known to work
    most_episodes: int = MOST_EPISODES  # where each case has so many starts
    settings: dict[str, Any] = field(default_factory=dict)
    servers: dict[str, dict[str, Any]] = field(default_factory=dict)  # a served policy's arguments, by kind of server

    @property
    def starts_path(self) -> Path:
        return self.path.with_suffix(".starts.json")

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The user's options, and the suite's own where the user gave none."""
        if given.get("cases") is not None:
            raise InputError("A suite has its own cases. Leave out --cases, and choose among them with --case.")
        own = _with_seed(self.settings | {"cases": self.cases}, given.get("seed", 0))
        options: dict[str, Any] = own | dict(given) | {"cases": own["cases"]}
        for name in ARGUMENTS:
            if name in own and isinstance(options[name], Mapping):
                options[name] = own[name] | given.get(name, {})
        if isinstance(given.get("env_args"), Mapping):
            for key in given["env_args"]:
                if all(key in case.env_args for case in read_cases(self.cases)):
                    raise InputError(
                        f"Each case sets {key}, so --env-arg {key} would do nothing. Choose one with --case."
                    )
        return options

    def for_servers(self, policy: PolicySource) -> PolicySource:
        """The kind of a server shows only when it answers, so its client gets the arguments for each."""
        if not (self.servers and is_server_address(policy.name)):
            return policy
        return replace(policy, args=Portable({"servers": self.servers} | policy.args.value))

    def check_episodes(self, episodes: int) -> None:
        if episodes > self.most_episodes:
            seeded = [self.settings, self.cases]
            more = " Another --seed gives other starts." if _with_seed(seeded, 0) != seeded else ""
            raise InputError(
                f"{self.name} has {self.most_episodes} starts for each case, so {episodes} episodes would repeat "
                f"them. Play at most so many.{more}"
            )

    def describe(self, settings: Settings, spec: RunSpec) -> StoredProtocol:
        """For the run's description. The summary adds what follows from the episodes."""
        given = settings.keywords()
        own = Settings.from_keywords(self.options({"seed": settings.env.seed})).keywords()
        pairs = {OPTIONS[name].flag: (given[name], own[name]) for name in SCORED}
        if own["deterministic"] is not None:
            pairs["--deterministic"] = given["deterministic"], own["deterministic"]
        for name in ("env_args", "policy_args", "policy_for"):  # other arguments and agents are the policy's own affair
            keys = given[name] if name == "env_args" else own[name]
            pairs |= {f"{OPTIONS[name].flag} {key}": _values(key, given[name], own[name]) for key in keys}
        is_served = any(is_server_address(policy.name) for policy in spec.policies.values())
        for key in MAPPING_ARGS:
            if is_served and self.servers and key in given["policy_args"]:
                usual = next((each[key] for each in self.servers.values() if key in each), None)
                pairs[f"--policy-arg {key}"] = given["policy_args"][key], usual
        deviations = [
            f"{flag} is {_shown(value)}, and {_shown(usual)} in the protocol."
            for flag, (value, usual) in pairs.items()
            if as_json(value) != as_json(usual)
        ]
        if any(policy.wrappers or policy.env_args for policy in spec.policies.values()):
            deviations.append("The policy's files add wrappers or arguments to the environment.")
        episodes = {case.name: case.episodes or self.episodes for case in read_cases(self.cases)}
        return {
            "name": self.name,
            "source": self.source,
            "episodes": episodes,
            "deviations": deviations,
            "simulator": [],  # its own deviations, once it has been built
        }

    def stored_starts(self) -> dict[str, Start]:
        try:
            starts: dict[str, Start] = json.loads(self.starts_path.read_bytes()) if self.starts_path.exists() else {}
            return {case: {"state": each["state"], "images": each["images"]} for case, each in starts.items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{self.starts_path} holds no fingerprints. Write it again, or remove it.") from None

    def start_specs(self, settings: Settings) -> list[GroupSpec]:
        """The chosen cases as the protocol has them, at the seed of the fingerprints."""
        kept = {name: getattr(settings.env, name) for name in ("python", "case")}
        spec = RunSpec(self.env, "random", Settings.from_keywords(self.options(kept)))
        return spec.group_specs(spec.policies, 1)

    def compare_starts(self, found: Mapping[str, Start], allow_changes: bool) -> list[str]:
        """Gives the deviations. Raises InputError for other states."""
        stored, differing = self.stored_starts(), defaultdict(list)
        for case, start in found.items():
            if case not in stored:
                continue
            own = np.array(start["state"])
            usual = np.array(stored[case]["state"])
            if own.shape != usual.shape or not np.allclose(own, usual, ROUNDING, ROUNDING):
                differing["start states"].append(case)
            own = np.array(start["images"])
            usual = np.array(stored[case]["images"])
            if own.shape != usual.shape or _clearly_differ(own, usual):
                differing["first images"].append(case)
        texts = {
            what: f"This simulator's {what} differ from the protocol's in {first_few(cases, NAMED)}."
            for what, cases in differing.items()
        }
        if "start states" in texts and not allow_changes:
            raise InputError(
                f"{texts['start states']} So its scores may not be those of {self.name}.{self._known_to_work}\n"
                "To go on with this one, give --allow-changes."
            )
        if unknown := [case for case in found if case not in stored]:
            texts["unknown"] = f"This simulator has no fingerprint to be held to in {first_few(unknown, NAMED)}."
        return list(texts.values())

    @property
    def _known_to_work(self) -> str:
        commands = "".join(f"\n  {line}" for line in self.install.splitlines())
        return commands and f"\nThis simulator is known to work:{commands}"

    @contextlib.contextmanager
    def advising(self) -> Iterator[None]:
        """Adds the commands that install the simulator to an error about a missing one."""
        try:
            yield
        except InputError as error:
            if "not installed" in str(error) or "No module named" in str(error):
                text = str(error).removesuffix(" Install it with pip.") if self.install else error
                raise InputError(f"{text}{self._known_to_work}") from None
            raise


def _clearly_differ(images: Array, others: Array) -> bool:
    """Parts that are black in both do not count, since a stack of frames begins with blank ones."""
    return bool(np.abs(images - others).sum() > CLEAR_LEVELS * np.count_nonzero(images + others))


def _with_seed(value: object, seed: object) -> Any:
    if isinstance(value, str | dict) and value in SEED:
        return seed
    if isinstance(value, dict):
        return {key: _with_seed(part, seed) for key, part in value.items()}
    return [_with_seed(part, seed) for part in value] if isinstance(value, list) else value


def _values(key: str, *arguments: Mapping[str, object]) -> tuple[Any, Any]:
    given, usual = (without_secrets(each).get(key) for each in arguments)
    return given, usual


def _shown(value: object) -> str:
    return "not set" if (plain := as_json(value)) in (None, [], {}) else json.dumps(plain, ensure_ascii=False)
