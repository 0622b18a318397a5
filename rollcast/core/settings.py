"""Every option of a run, checked once. Python keywords and command-line flags both end here."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rollcast.core.checks import label, one_of, real_number, whole_number
from rollcast.core.errors import InputError
from rollcast.core.ranking import Kind, Ranking
from rollcast.core.records import Episode
from rollcast.core.video_options import VideoOptions

MOST_EPISODES = 2**32  # as many as there are seeds
WHOLE_NUMBERS = {
    "seed": (0, 2**63 - 1),
    "workers": (0, 10_000),
    "envs_per_worker": (1, 65_536),
    "max_steps": (1, 2**62),
    "max_lag": (0, 2**31),
    "best": (0, 100_000),
    "worst": (0, 100_000),
    "rank_every": (1, MOST_EPISODES),
    "every": (0, MOST_EPISODES),
    "slot": (0, 65_535),
    "clip_length": (1, 10**7),
}
CHOICES = {
    "seeding": ("episode", "worker"),
    "capture": ("auto", "reuse", "fresh", "live"),
    "keep_actions": ("all", "ranked"),
    "success_when": ("end", "any"),
}


def check_amount(episodes: int | None, steps: int | None) -> None:
    if episodes is not None and steps is not None:
        raise InputError("Give --episodes or --steps, not both.")
    if episodes is not None:
        whole_number("episodes", episodes, 1, MOST_EPISODES)
    if steps is not None:
        whole_number("steps", steps, 1, 10**15)


@dataclass(frozen=True)
class Settings(VideoOptions):
    """docs/reference.md explains each."""

    seed: int = 0
    seeding: Literal["episode", "worker"] = "episode"
    out: str | os.PathLike[str] | None = None
    resume: bool = False
    env_args: Mapping[str, Any] = field(default_factory=dict)
    policy_args: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Any = ()
    max_steps: int | None = None
    cases: Any = None
    follow: float | None = None
    deterministic: bool | None = None
    trust_code: bool = False

    workers: int | None = None
    envs_per_worker: int | None = None
    address: str | None = None
    cpus_per_worker: float = 1
    gpus_per_worker: float = 0
    resources: Mapping[str, float] = field(default_factory=dict)
    hang_timeout: float = 600
    shared_inference: bool = False
    inference_gpus: float | None = None

    best: int = 3
    worst: int = 0
    failed: int | Literal["all"] = 0
    rank_by: str | Callable[[Episode], float] = "return"
    rank_every: int = 1
    every: int = 0
    slot: int | None = None
    clip_when: int | str | Callable[[int], bool] | None = None
    clip_length: int = 200
    grid: bool = False
    capture: Literal["auto", "reuse", "fresh", "live"] = "auto"
    keep_actions: Literal["all", "ranked"] = "all"

    record: Sequence[str] = ()
    success: str | float | Callable[[Episode], bool] | None = None
    success_when: Literal["end", "any"] = "end"
    plot_interval: float = 30
    max_lag: int | None = None
    drop_oldest: bool = False
    progress: bool = False
    sinks: Sequence[Any] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, limits in WHOLE_NUMBERS.items():
            if getattr(self, name) is not None or getattr(Settings, name) is not None:
                self._set(name, whole_number(name, getattr(self, name), *limits))
        if self.failed != "all":
            self._set("failed", whole_number("failed", self.failed, *WHOLE_NUMBERS["best"]))
        for name, choices in CHOICES.items():
            one_of(name, getattr(self, name), choices)
        if not (self.clip_when is None or isinstance(self.clip_when, str) or callable(self.clip_when)):
            self._set("clip_when", whole_number("clip_when", self.clip_when, 1, 2**62))
        for name in ("cpus_per_worker", "gpus_per_worker", "hang_timeout"):
            real_number(name, getattr(self, name), low=0)
        for name in ("follow", "inference_gpus"):
            real_number(name, getattr(self, name) or 0, low=0)
        real_number("plot_interval", self.plot_interval, low=0.1)
        for name in ("env_args", "policy_args", "resources"):
            if not isinstance(getattr(self, name), Mapping):
                raise InputError(f"{name} must be a dict, not {getattr(self, name)!r}.")
        for amount in self.resources.values():
            real_number("resource", amount, low=0)
        if not (isinstance(self.rank_by, str) or callable(self.rank_by)):
            raise InputError(f"--rank-by takes return, length, an info key or a function, not {self.rank_by!r}.")
        if not (self.success is None or isinstance(self.success, str) or callable(self.success)):
            self._set("success", real_number("success", self.success))
        paths = [self.record] if isinstance(self.record, str) else self.record or ()
        if not isinstance(paths, Sequence) or not all(isinstance(path, str) for path in paths):
            raise InputError(f"record must be a list of paths such as '/rand', not {self.record!r}.")
        self._set("record", tuple(paths))
        if not (isinstance(self.sinks, list | tuple) and all(callable(getattr(s, "add", s)) for s in self.sinks)):
            raise InputError(f"sinks must be a list of functions, or of objects with add(row); not {self.sinks!r}.")
        if not isinstance(self.out, str | os.PathLike | None):
            raise InputError(f"out must be a path, not {self.out!r}.")
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.resume and self.out is None:
            raise InputError("--resume needs --out, to say which run to continue.")
        if self.slot is not None and not (self.every or self.clip_when):
            raise InputError("--slot limits --every and --clip-when to one slot. Give one of them too.")
        if self.workers == 0 and self.address:
            raise InputError("--workers 0 runs in this process, so it cannot use --address. Drop one of them.")
        if self.seeding == "worker" and self.capture in ("reuse", "fresh"):
            raise InputError("--seeding worker records no seeds, so nothing can be replayed. Drop --capture.")

    def plain(self) -> "Settings":
        """The settings with none of the user's objects, fit for any process and for JSON."""
        named = {name: label(getattr(self, name)) for name in ("rank_by", "success", "clip_when", "adjust_camera")}
        plain: dict[str, Any] = {"env_args": {}, "policy_args": {}, "render_args": {}, "wrappers": (), "sinks": ()}
        plain |= {"out": self.out and os.fspath(self.out), "picture": tuple(map(label, self.picture))}
        plain["cases"] = os.fspath(self.cases) if isinstance(self.cases, str | os.PathLike) else self.cases and "<list>"
        return replace(self, **plain, **named)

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
