"""What Rollcast's functions return. Each is the dict that its JSON shows, and its keys are typed attributes too."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Literal, Self

from rollcast.data import entries
from rollcast.data.entries import Interval, Statistics


class Result(dict[str, Any]):
    """A dict whose keys are attributes too. A key that is absent is None as an attribute, if its class declares it."""

    if not TYPE_CHECKING:  # so that a type checker knows only the declared ones

        def __getattr__(self, name):
            if name in self or name in type(self).__annotations__:
                return self.get(name)
            raise AttributeError(f"A {type(self).__name__} has no {name!r}. It has {', '.join(self)}.")

        def __setattr__(self, name, value):
            self[name] = value

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class Summary(Result):
    """The content of summary.json.

    `episodes` leaves out the errors, and `mean_episodes` and `success_episodes` say how many the estimates count.
    `return` and `length` have `mean`, `std`, `median`, `iqm`, `min`, `max` and their `intervals`. `groups` has the same
    results for each case or checkpoint, and `policies` for each policy. Paths are from the run folder. `seconds` is
    the time of play since the latest resume.
    """

    env: str
    policy: str
    policy_details: dict[str, Any]
    policy_for: dict[str, str] | None
    seed: int
    status: Literal["finished", "unfinished", "interrupted", "failed"]
    folder: str
    refusal: str | None
    protocol: entries.Protocol | None
    warnings: list[str]
    audit: entries.Audited | None

    episodes: int
    errors: int
    first_errors: list[entries.ErrorEntry]
    steps: int
    mean_episodes: int
    length: Statistics
    success_episodes: int
    success_rate: float | None
    success_interval: Interval
    success_rates: dict[str, float] | None
    success_when: str | None
    milestones: list[entries.Milestone] | None
    normalised: entries.Normalised | None

    groups: list[entries.GroupResults]
    policies: list[entries.PolicyResults]
    agents: list[entries.AgentResults] | None
    benchmark: entries.Benchmark | None
    curves: list[entries.Curve]
    varied: entries.Varied | None
    decision: entries.Decision | None
    evaluations: list[entries.Stage]

    videos: list[entries.VideoEntry]
    missing_videos: list[entries.MissingVideo]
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

    @property
    def return_(self) -> Statistics:
        returns: Statistics = self["return"]
        return returns


BY_EPISODE = ("returns", "lengths", "successes")  # an Evaluation's keys that no summary keeps


class Evaluation(Result):
    """One stage of `Rollout.evaluate`. `generation` is its number among the stages, and `videos` are paths.

    `cases` has the results of each case, by name.
    """

    label: int | str
    steps: int
    generation: int
    episodes: int
    errors: int
    mean: float | None
    interval: Interval
    success_rate: float | None
    success_interval: Interval
    returns: list[float]
    lengths: list[int]
    successes: list[bool]
    videos: list[str]
    cases: dict[str, entries.StageResults] | None
    has_own_cases: bool | None

    def __await__(self) -> Generator[None, None, Self]:
        """So that `evaluate` has one type, under `async with` and under a plain `with`."""
        yield from ()
        return self


class Comparison(Result):
    """What `rollcast.compare` gives: B minus A.

    `verdict` has the `winner`, which is "a", "b" or None. `difference`, `wins`, `losses` and `ties` are of returns.
    `lost`, `gained` and `worst` list up to 200 pairs each.
    """

    a: str
    b: str
    env: str
    policies: dict[str, str]
    team: list[str] | None
    verdict: entries.Verdict
    different_rules: str | None
    unfinished: str | None
    notes: list[str]
    differences: list[str]
    paired: bool
    pairs: int
    unpaired: int
    success: entries.Change | None
    milestones: list[entries.MilestoneChange] | None
    difference: dict[str, float | None]
    means: dict[str, float]
    means_extent: str | None
    errors: entries.ComparedErrors
    wins: int | None
    losses: int | None
    ties: int | None
    changes: dict[str, list[float]] | None
    worst: list[entries.Pair]
    lost: list[entries.Pair]
    gained: list[entries.Pair]
    cases: list[entries.CaseChanges]
    average: entries.Changes | None
    folder: str | None
    runs: dict[str, dict[str, str | float]] | None


class Branching(Result):
    """What `rollcast.branch` gives. `last_saved_step` is the latest step from which some try succeeded."""

    episode: int
    length: int
    policy: str
    tries: int
    reseed_env: bool
    points: list[entries.BranchPoint]
    last_saved_step: int | None
    largest_drop: list[int] | None
    identical: bool
    notes: list[str]
    video: str | None
    video_steps: int | None
    time: float


class Verification(Result):
    """What `rollcast.verify` gives."""

    checked: int
    differing: list[entries.Differing]
    causes: dict[str, int]
    skipped: dict[str, int]
    versions: dict[str, dict[str, str]]
    env: str
    python: str | None
    time: float
