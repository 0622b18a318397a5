"""Every option of a run, in small configs. Python keywords and command-line flags both end here.

docs/reference/commands.md lists each option. The fields' names are the public keywords, and run.json's too.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal

from rollcast.core.checks import flag, label, real_number, whole_number
from rollcast.core.config import Config, Tag, at_least, check_keywords, choice, emptied, mapping, option, whole
from rollcast.core.errors import InputError
from rollcast.core.literals import literal
from rollcast.core.ranking import Kind, Ranking
from rollcast.core.records import Episode
from rollcast.core.secrets import is_secret_name
from rollcast.core.success import When
from rollcast.core.vary_option import read_vary
from rollcast.core.video_options import VideoOptions

MOST_EPISODES = 2**32  # as many as there are seeds
ARGUMENTS = ("env_args", "policy_args", "render_args")  # the options that hold keywords for the user's code
IMAGE_NAME = r"[\w./-]+"
MOST_SLOTS, MOST_VIDEOS = 65_536, 100_000


def check_amount(episodes: int | None, steps: int | None) -> None:
    if episodes is not None and steps is not None:
        raise InputError("Give --episodes or --steps, not both.")
    if episodes is not None:
        whole_number("episodes", episodes, 1, MOST_EPISODES)
    if steps is not None:
        whole_number("steps", steps, 1, 10**15)


def _plain_cases(cases: Any) -> Any:
    return os.fspath(cases) if isinstance(cases, str | os.PathLike) else cases and "<list>"


def _interpreter(name: str, value: Any) -> str:
    """A path is made absolute with its links kept, since a virtual environment's Python is a link."""
    if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value)):
        raise InputError(f"--python takes the path of a Python interpreter, not {value!r}.")
    is_command_name = os.sep not in text and not os.path.exists(text)
    return str(text if is_command_name else os.path.abspath(os.path.expanduser(text)))


@dataclass(frozen=True)
class EnvConfig(Config):
    """Which episodes are played, in which environments."""

    seed: int = option(0, whole(0, 2**63 - 1), "fixed")
    seeding: Literal["episode", "worker"] = option("episode", choice(("episode", "worker")), "fixed", "needs policy")
    env_args: Mapping[str, Any] = option({}, mapping, "fixed", plain=emptied)
    vary: Any = option({}, read_vary, "fixed", "needs policy")
    wrappers: Any = option((), None, "fixed", plain=lambda wrappers: ())
    max_steps: int | None = option(None, whole(1, 2**62), "fixed")
    cases: Any = option(None, None, "needs policy", plain=_plain_cases)
    python: str | os.PathLike[str] | None = option(None, _interpreter, "needs policy")
    process_per_slot: bool = option(False, None, "inherited", "needs policy")
    in_order: bool = option(False, None, "inherited", "fixed", "needs policy")


def _named_sources(name: str, value: Any) -> dict[str, Any]:
    """From a dict, or from texts of the form NAME=SOURCE."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        texts = value if isinstance(value, list | tuple) else [value]
        pairs = [text.partition("=")[::2] if isinstance(text, str) else (text, "") for text in texts]
    for key, source in pairs:
        if not (isinstance(key, str) and re.fullmatch(IMAGE_NAME, key) and source != ""):
            given = f"{key}={source}" if source else key
            raise InputError(f"--observe takes NAME=SOURCE, such as image=render or wrist=camera:hand; not {given!r}.")
        if sum(key == other for other, _ in pairs) > 1:
            raise InputError(f"--observe names {key!r} twice. Give each image a name of its own.")
    return dict(pairs)


def _agent_policies(name: str, value: Any) -> dict[str, Any]:
    """From a dict, or from texts of the form AGENT=SPEC."""
    texts = value if isinstance(value, list | tuple) else [value]
    pairs = list(value.items()) if isinstance(value, Mapping) else [str(text).partition("=")[::2] for text in texts]
    for pattern, policy in pairs:
        if not (isinstance(pattern, str) and pattern) or (isinstance(policy, str) and not policy):
            raise InputError(f"--policy-for takes AGENT=SPEC, such as 'adversary_*=chase.py:policy'; not {value!r}.")
        if sum(pattern == other for other, _ in pairs) > 1:
            raise InputError(f"--policy-for names {pattern} twice. Give it one policy.")
    return dict(pairs)


@dataclass(frozen=True)
class PolicyConfig(Config):
    """How the policy is loaded and played."""

    policy_args: Mapping[str, Any] = option({}, mapping, "fixed", "needs policy", plain=emptied)
    policy_for: Any = option({}, _agent_policies, "fixed", "needs policy", plain=emptied)
    observe: Any = option({}, _named_sources, "fixed", "needs policy", plain=emptied)
    latency: int = option(0, whole(0, 10**6), "fixed", "needs policy")
    follow: float | None = option(None, at_least(0), "needs policy")
    deterministic: bool | None = option(None, None, "needs policy")
    trust_code: bool = option(False, None, "needs policy")
    shared_inference: bool = option(False, None, "needs policy")
    inference_gpus: float | None = option(None, at_least(0), "needs policy")


def _resources(name: str, value: Any) -> Any:
    for amount in mapping(name, value).values():
        real_number("resource", amount, low=0)
    return value


def _variable_names(name: str, value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value or ()
    if not isinstance(names, Sequence) or not all(isinstance(each, str) and "=" not in each for each in names):
        raise InputError("--send-env takes the name of an environment variable, with no value. Set that in your shell.")
    return tuple(names)


@dataclass(frozen=True)
class WorkerConfig(Config):
    """Where the actors run, and what each one gets."""

    workers: int | None = option(None, whole(0, 10_000), "incidental")
    envs_per_worker: int | None = option(None, whole(1, MOST_SLOTS), "needs policy")
    address: str | None = option(None, None, "incidental")
    send_env: Sequence[str] = option((), _variable_names)
    cpus_per_worker: float = option(1, at_least(0))
    gpus_per_worker: float = option(0, at_least(0))
    resources: Mapping[str, float] = option({}, _resources)
    hang_timeout: float = option(600, at_least(0))


def _count_or_all(name: str, value: Any) -> Any:
    return value if value == "all" else whole_number(name, value, 0, MOST_VIDEOS)


def _trigger(name: str, value: Any) -> Any:
    return value if isinstance(value, str) or callable(value) else whole_number(name, value, 1, 2**62)


@dataclass(frozen=True)
class VideoSelection(Config):
    """Which episodes and steps get a video. A resumed run inherits these, so that it loses no video by omission."""

    best: int = option(3, whole(0, MOST_VIDEOS), "inherited")
    worst: int = option(0, whole(0, MOST_VIDEOS), "inherited")
    failed: int | Literal["all"] = option(0, _count_or_all, "inherited")
    rank_every: int = option(1, whole(1, MOST_EPISODES), "inherited", "fixed")
    every: int = option(0, whole(0, MOST_EPISODES), "inherited")
    slot: int | None = option(None, whole(0, MOST_SLOTS - 1), "inherited")
    clip_when: int | str | Callable[[int], bool] | None = option(None, _trigger, "inherited", plain=label)
    clip_length: int = option(200, whole(1, 10**7), "inherited")
    grid: bool = option(False, None, "inherited")
    capture: Literal["auto", "reuse", "fresh", "live"] = option("auto", choice(("auto", "reuse", "fresh", "live")))

    def rankings(self) -> list[Ranking]:
        kinds: tuple[Kind, ...] = ("best", "worst", "failed")
        return [Ranking(kind, getattr(self, kind), self.rank_every) for kind in kinds if getattr(self, kind)]

    def picks(self, episode: Any, index: Any, width: int) -> Any:
        """Whether `every` asks for an episode's video. It takes numbers or arrays, and needs `every` to be set."""
        if self.slot is None:
            return episode % self.every == 0
        return (index % width == self.slot) & (index // width % self.every == 0)

    @property
    def wants_episode_videos(self) -> bool:
        return bool(self.rankings() or self.every)

    @property
    def wants_videos(self) -> bool:
        return self.wants_episode_videos or self.clip_when is not None


def _rank_by(name: str, value: Any) -> Any:
    if not (isinstance(value, str) or callable(value)):
        raise InputError(f"--rank-by takes return, length, an info key or a function, not {value!r}.")
    return value


def _success(name: str, value: Any) -> Any:
    """Text that reads as a number is a return to reach."""
    if isinstance(value, str) and isinstance(parsed := literal(value), int | float):
        value = parsed
    return value if isinstance(value, str) or callable(value) else real_number(name, value)


def _paths(name: str, value: Any) -> tuple[str, ...]:
    paths = [value] if isinstance(value, str) else value or ()
    if not isinstance(paths, Sequence) or not all(isinstance(path, str) for path in paths):
        raise InputError(f"record must be a list of paths such as '/rand', not {value!r}.")
    return tuple(paths)


def read_team(name: str, value: Any) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else value or ()
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"team takes an agent's name, a pattern such as 'adversary_*', or a list; not {value!r}.")
    return tuple(patterns)


@dataclass(frozen=True)
class ScoringOptions(Config):
    """How an episode's score and success are decided, and which of its values are recorded."""

    rank_by: str | Callable[[Episode], float] = option("return", _rank_by, "fixed", plain=label)
    team: Sequence[str] = option((), read_team, "fixed", "needs policy")
    record: Sequence[str] = option((), _paths, "fixed")
    success: str | float | Callable[[Episode], bool] | None = option(None, _success, "fixed", plain=label)
    success_when: When = option("auto", choice(("auto", "end", "any")), "inherited", "fixed")
    no_audit: bool = option(False, None, "needs policy")


def _range(name: str, value: Any) -> tuple[float, float]:
    limits = [real_number(name, each) for each in value] if isinstance(value, list | tuple) else []
    if len(limits) != 2 or not 0 < limits[1] - limits[0] < 1e100:
        raise InputError(f"--return-range takes the lowest possible return and then a higher one, not {value!r}.")
    return limits[0], limits[1]


def _share(name: str, value: Any) -> float:
    if real_number(name, value, 0) > 1:
        raise InputError(f"{flag(name)} must be from 0 to 1, not {value!r}.")
    return float(value)


@dataclass(frozen=True)
class VerdictOptions(Config):
    """What policies are judged by, and whether the run stops once that is decided."""

    measure: Literal["auto", "success", "return"] = option(
        "auto", choice(("auto", "success", "return")), "inherited", "needs policy"
    )
    until_decided: bool = option(False, None, "needs policy")
    return_range: tuple[float, float] | None = option(None, _range, "needs policy")
    interval_width: float | None = option(None, at_least(1e-12), "needs policy")
    min_success: float | None = option(None, _share, "needs policy")
    min_return: float | None = option(None, real_number, "needs policy")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in () if self.until_decided else ("return_range", "interval_width", "min_return"):
            if getattr(self, name) is not None:
                raise InputError(f"{flag(name)} tells --until-decided when to stop. Add --until-decided.")


def _path(name: str, value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"out must be a path, not {value!r}.")
    return value


def _sinks(name: str, value: Any) -> Any:
    if not (isinstance(value, list | tuple) and all(callable(getattr(sink, "add", sink)) for sink in value)):
        raise InputError(f"sinks must be a list of functions, or of objects with add(row); not {value!r}.")
    return value


@dataclass(frozen=True)
class OutputConfig(Config):
    """Where results go: the run folder, the terminal, the user's sinks and a consumer."""

    out: str | os.PathLike[str] | None = option(None, _path, "incidental", plain=lambda out: out and os.fspath(out))
    resume: bool = option(False, None, "incidental")
    allow_changes: bool = option(False, None, "incidental")
    keep_actions: Literal["all", "ranked"] = option("all", choice(("all", "ranked")), "inherited")
    keep_observations: bool = option(False, None, "inherited")
    plot_interval: float = option(30, at_least(0.1))
    progress: bool = option(False, None, "incidental")
    sinks: Sequence[Any] = option((), _sinks, "incidental", plain=emptied)
    max_lag: int | None = option(None, whole(0, 2**31), "incidental", "needs policy")
    drop_oldest: bool = option(False, None, "incidental", "needs policy")


@dataclass(frozen=True)
class Settings:
    """All the configs of a run. Users give their fields as flat keywords."""

    env: EnvConfig = field(default_factory=EnvConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    actors: WorkerConfig = field(default_factory=WorkerConfig)
    videos: VideoSelection = field(default_factory=VideoSelection)
    frames: VideoOptions = field(default_factory=VideoOptions)
    scoring: ScoringOptions = field(default_factory=ScoringOptions)
    verdict: VerdictOptions = field(default_factory=VerdictOptions)
    output: OutputConfig = field(default_factory=OutputConfig)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Settings":
        if "audit" in keywords:  # as other switches are turned off
            keywords = {name: value for name, value in keywords.items() if name != "audit"} | {
                "no_audit": not keywords["audit"]
            }
        check_keywords(keywords, all_options())
        configs = {}
        for name, default in vars(cls()).items():
            configs[name] = type(default)(**{key: keywords[key] for key in vars(default) if key in keywords})
        return cls(**configs)

    def __post_init__(self) -> None:
        if self.output.resume and self.output.out is None:
            raise InputError("--resume needs --out, to say which run to continue.")
        if self.verdict.min_success is not None and not (self.verdict.until_decided or self.env.vary):
            raise InputError("--min-success needs --until-decided or --vary. Add one of them, or leave it out.")
        for name in filter(is_secret_name, self.env.vary):
            raise InputError(
                f"{name} is named as a secret, and those are not stored. To vary it, give it another name."
            )
        if self.env.vary and self.env.seeding == "worker":
            raise InputError("--vary needs a seed for each episode. Leave out --seeding worker.")
        if self.env.in_order and self.videos.capture == "fresh":
            raise InputError("--in-order plays one copy, and --capture fresh a new one each time. Drop one of them.")
        if self.env.process_per_slot and self.env.python is None:
            raise InputError("--process-per-slot needs --python. To use this same interpreter, give its path.")
        if self.policy.policy_for and self.policy.shared_inference:
            raise InputError("--shared-inference serves one policy, so it cannot use --policy-for. Drop one of them.")
        if self.videos.slot is not None and not (self.videos.every or self.videos.clip_when):
            raise InputError("--slot limits --every and --clip-when to one slot. Give one of them too.")
        if self.actors.workers == 0 and self.actors.address:
            raise InputError("--workers 0 runs in this process, so it cannot use --address. Drop one of them.")
        if self.env.seeding == "worker" and self.videos.capture in ("reuse", "fresh"):
            raise InputError("--seeding worker records no seeds, so nothing can be replayed. Drop --capture.")

    def keywords(self) -> dict[str, Any]:
        return {name: value for config in vars(self).values() for name, value in vars(config).items()}

    def plain(self) -> "Settings":
        """A copy with none of the user's objects, fit for any process and for JSON."""
        return Settings(**{name: config.plain() for name, config in vars(self).items()})


def all_options() -> list[Field[Any]]:
    return [each for config in vars(Settings()).values() for each in fields(config)]


def options_tagged(tag: Tag) -> list[str]:
    return [each.name for each in all_options() if tag in each.metadata["tags"]]
