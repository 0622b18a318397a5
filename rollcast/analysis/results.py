"""What Rollcast's functions return. Each is the dict that its JSON shows, and its keys are typed attributes too."""

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict

Json = dict[str, Any]
Bounds = Sequence[float]  # an interval's low and high end


class Result(dict[str, Any]):
    """A dict whose keys are attributes too. A key that is absent is None as an attribute, if its class declares it."""

    if not TYPE_CHECKING:  # so that a type checker knows only the declared ones

        def __getattr__(self, name):
            if name in self or name in type(self).__annotations__:
                return self.get(name)
            raise AttributeError(f"A {type(self).__name__} has no {name!r}. It has {', '.join(self)}.")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class VideoEntry(TypedDict):
    """One of a run's videos. It also has the episode's `return`."""

    kind: str
    rank: int | None
    episode: int
    shelf: str
    length: int
    score: float | None
    path: str


class Summary(Result):
    """The content of summary.json. The statistics of the returns are `summary["return"]`."""

    env: str
    policy: str
    policy_details: Json
    policy_for: dict[str, str] | None
    seed: int
    status: Literal["finished", "unfinished", "interrupted", "failed"]
    folder: str
    refusal: str | None
    warnings: list[str]
    audit: Json | None

    episodes: int
    errors: int
    first_errors: list[Json]
    steps: int
    mean_episodes: int
    length: Json
    success_episodes: int
    success_rate: float | None
    success_interval: Bounds | None
    success_rates: dict[str, float] | None
    success_when: str | None

    groups: list[Json]
    policies: list[Json]
    agents: Json | None
    benchmark: Json | None
    curves: list[Json]
    varied: Json | None
    decision: Json | None
    evaluations: list[Json]

    videos: list[VideoEntry]
    missing_videos: list[Json]
    clips: list[str]
    grids: list[str]
    plots: list[str]
    tables: list[str]

    workers: int
    seconds: float
    steps_per_second: float | None
    time_shares: dict[str, float]
    requests: dict[str, float] | None
    dropped: int
    hint: str | None


class Evaluation(Result):
    """One stage of `Rollout.evaluate`. `generation` is its number among the stages, and `videos` are paths."""

    label: int | str
    steps: int
    generation: int
    episodes: int
    errors: int
    mean: float | None
    interval: Bounds | None
    success_rate: float | None
    success_interval: Bounds | None
    returns: list[float]
    videos: list[str]

    def __await__(self) -> Generator[None, None, Self]:
        """So that `evaluate` has one type, under `async with` and under a plain `with`."""
        yield from ()
        return self


class Comparison(Result):
    """What `rollcast.compare` gives: B minus A."""

    a: str
    b: str
    env: str
    policies: dict[str, str]
    team: list[str] | None
    verdict: Json
    different_rules: str | None
    notes: list[str]
    differences: list[str]
    paired: bool
    pairs: int
    unpaired: int
    success: Json | None
    difference: Json
    means: dict[str, float]
    means_extent: str | None
    errors: Json
    wins: int | None
    losses: int | None
    ties: int | None
    changes: Json | None
    worst: list[Json]
    lost: list[Json]
    gained: list[Json]
    cases: list[Json]
    average: Json | None
    folder: str | None
    runs: Json | None


class Branching(Result):
    """What `rollcast.branch` gives."""

    episode: int
    length: int
    policy: str
    tries: int
    reseed_env: bool
    points: list[Json]
    last_saved_step: int | None
    largest_drop: Json | None
    identical: bool
    notes: list[str]
    video: str | None
    video_steps: int | None
    time: float


class Verification(Result):
    """What `rollcast.verify` gives."""

    checked: int
    differing: list[Json]
    causes: dict[str, int]
    skipped: dict[str, int]
    versions: dict[str, dict[str, str]]
    env: str
    python: str | None
    time: float
