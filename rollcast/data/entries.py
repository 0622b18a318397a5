"""Rows, and the entries inside results, as users see them. One with the key `return` is declared by a call."""

from typing import Any, Literal, NotRequired, TypedDict

Interval = list[float] | None  # None where the sample is too small, or shows no spread

Row = TypedDict(  # an episode, as users see it. That of an error has None for what it would have found
    "Row",
    {
        "episode": int,
        "group": str,
        "index": int,
        "seed": int | None,
        "return": float | Any,  # None only for an error, which should not make every `min` over rows a type error
        "length": int | Any,
        "terminated": bool | None,
        "truncated": bool | None,
        "success": bool | None,
        "score": float | None,
        "error": str | None,
        "worker": int,
        "slot": int,
        "batch_steps": int,
        "time": float,
        "first_version": int,
        "last_version": int,
        "info": dict[str, Any],
        "values": NotRequired[dict[str, Any]],
        "returns": NotRequired[dict[str, float]],
        "requests": NotRequired[int],
        "latency": NotRequired[float],
    },
)


class Estimate(TypedDict):
    """One over training seeds. It has no interval where a task has too few."""

    value: float
    interval: Interval


class Statistics(TypedDict):
    """Of returns or lengths. They are None where there are no episodes."""

    mean: float | None
    std: float | None
    median: float | None
    iqm: float | None
    min: float | None
    max: float | None
    intervals: dict[str, Interval]


class Milestone(TypedDict):
    """The share of episodes in which a key of `info` was ever true. It is None if no episode had the key."""

    name: str
    rate: float | None
    interval: Interval


class Protocol(TypedDict):
    """That of a suite, and all in which the run differs from it."""

    name: str
    source: str
    deviations: list[str]


class Normalised(TypedDict):
    """Each case's mean return on its scale from `score_low` to `score_high`, and aggregates over the cases."""

    mean: float
    median: float
    iqm: float
    cases: dict[str, float]


Results = TypedDict(  # of a set of episodes
    "Results",
    {
        "episodes": int,
        "errors": int,
        "steps": int,
        "mean_episodes": int,
        "return": Statistics,
        "length": Statistics,
        "success_episodes": int,
        "success_rate": float | None,
        "success_interval": Interval,
        "success_rates": dict[str, float] | None,
        "milestones": NotRequired[list[Milestone]],
    },
)


class PolicyResults(Results):
    """A policy's, over all its cases."""

    name: str


class GroupResults(PolicyResults):
    """Those of a case, a checkpoint or an individual."""

    case: str
    policy: str
    shelf: str


class AgentResults(TypedDict):
    """One agent's mean return under one policy."""

    policy: str
    name: str
    in_team: bool
    mean: float
    mean_episodes: int
    episodes: int


class ErrorEntry(TypedDict):
    """An episode that could not be played. A comparison also gives its side and its case."""

    episode: int
    seed: int | None
    error: str
    side: NotRequired[str]
    case: NotRequired[str]


class StageResults(TypedDict):
    """Those of an evaluation during training, or of one of its cases."""

    episodes: int
    errors: int
    mean: float | None
    interval: Interval
    success_rate: float | None
    success_interval: Interval


class Stage(StageResults):
    """An evaluation during training. One of the first release has only `steps`, `generation` and `mean` for sure."""

    label: int | str
    steps: int
    generation: int
    videos: list[str]
    cases: NotRequired[dict[str, StageResults]]
    has_own_cases: NotRequired[bool]  # they are not the rollout's, so its mean is no point of the rollout's curve


class VideoPlace(TypedDict):
    """Where a video belongs."""

    kind: str
    rank: int | None
    episode: int
    shelf: str


class VideosToCome(TypedDict):
    """Of a run that is going on."""

    count: int
    first: list[VideoPlace]


Returned = TypedDict("Returned", {"return": float})


class VideoEntry(VideoPlace, Returned):
    """One of a run's videos."""

    length: int
    score: float | None
    path: str
    passed: NotRequired[str]


class BestEpisode(Returned):
    """One of the best episodes of many runs. `task` names the episodes that it was ranked among."""

    run: str
    episode: int
    seed: int | None
    length: int
    success: bool | None
    task: str
    env: str
    case: str
    rank: int
    policy: str
    video: str | None


class MissingVideo(VideoPlace):
    """A video that the run owes."""

    reason: str


class Contender(TypedDict):
    """A policy in a decision."""

    name: str
    episodes: int
    mean: float | None
    interval: Interval
    beaten_by: str | None


class Decision(TypedDict):
    """That of --until-decided."""

    winner: str | None
    episodes: int
    outcome: str | None
    by: str
    method: str
    threshold: float | None
    policies: list[Contender]
    notes: list[str]
    problem: str | None


class Task(TypedDict):
    """`low` and `high` are the scores that are normalised to 0 and 1."""

    name: str
    measure: str
    low: float
    high: float
    normalised_by: str


class Seed(TypedDict):
    """The last checkpoint of one training run."""

    seed: str | None
    steps: int | None
    policy: str
    score: float


class OverSeeds(TypedDict):
    """An algorithm's score on a task. A mean return also says how many episodes it is over."""

    mean: float
    std: float | None
    interval: Interval
    seeds: list[Seed]
    episodes: NotRequired[int]
    errors: NotRequired[int]
    mean_episodes: NotRequired[int]


class Algorithm(TypedDict):
    """One that lacks a task has no aggregates."""

    name: str
    tasks: dict[str, OverSeeds]
    iqm: Estimate | None
    mean: Estimate | None
    median: Estimate | None
    optimality_gap: Estimate | None
    profile: list[Estimate] | None


class Improvement(Estimate):
    """The probability that a seed of A beats one of B."""

    a: str
    b: str


class Benchmark(TypedDict):
    """Algorithms by tasks."""

    tasks: list[Task]
    algorithms: list[Algorithm]
    thresholds: list[float]
    improvements: list[Improvement]
    warnings: list[str]
    notes: list[str]


class Band(TypedDict):
    """A line, with a band around it."""

    steps: list[float]
    mean: list[float]
    low: list[float]
    high: list[float]


class Curve(Band):
    """An algorithm's score on a task, against training steps."""

    algorithm: str
    task: str
    measure: str
    seeds: int
    assumed_from: list[str]


class Mean(TypedDict):
    """The success rate or the mean return of some episodes of --vary."""

    episodes: int
    errors: int
    mean: float | None
    interval: Interval


class Bin(TypedDict):
    """One listed value, or a stretch of a range."""

    label: str
    value: NotRequired[Any]
    low: NotRequired[float]
    high: NotRequired[float]


class BinMean(Bin, Mean):
    """A point of a curve."""


class ValueCurve(TypedDict):
    """The results against one varied key."""

    key: str
    bins: list[BinMean]


class ValueMap(TypedDict):
    """The rows go by the second key, and the columns by the first."""

    keys: list[str]
    columns: list[str]
    rows: list[str]
    cells: list[list[Mean]]


Condition = list[Any] | dict[str, float | None]  # some listed values, or the "low" and "high" of a range


class Region(TypedDict):
    """Values at which success is rare."""

    where: dict[str, Condition]
    episodes: int
    success_rate: float | None
    success_rate_elsewhere: float | None
    is_clear: bool


class ErrorRegion(TypedDict):
    """Values at which errors are frequent."""

    where: dict[str, Condition]
    episodes: int
    errors: int


class VariedPolicy(TypedDict):
    """One policy's results by value."""

    name: str
    curves: list[ValueCurve]
    maps: list[ValueMap]
    regions: list[Region]
    error_regions: list[ErrorRegion]


class Varied(TypedDict):
    """The results of --vary."""

    measure: str
    threshold: float | None
    cells: int
    cells_played: int
    policies: list[VariedPolicy]


class Audited(TypedDict):
    """What the audit played again, and what it found."""

    episodes: list[int]
    policy: bool
    difference: str | None
    checked: str


Winner = Literal["a", "b"] | None


class Verdict(TypedDict):
    """Which side of a comparison is better."""

    winner: Winner
    by: str


class Change(TypedDict):
    """B minus A. All is None where a side has no episode."""

    a: float | None
    b: float | None
    difference: float | None
    low: float | None
    high: float | None
    p_value: NotRequired[float | None]  # this and the next two are for success
    gained: NotRequired[int | None]
    lost: NotRequired[int | None]
    steady: NotRequired[bool]  # B's return is ahead or behind by the same in each episode
    extent: NotRequired[str]


class MilestoneChange(Change):
    """In the share of episodes that passed it."""

    name: str


Changes = TypedDict("Changes", {"success": Change | None, "return": Change | None})


class CaseChanges(Changes):
    """A comparison's row for one case."""

    case: str
    episodes: dict[str, int]
    winner: Winner


class Pair(TypedDict):
    """The two episodes that share a seed."""

    case: str
    seed: int
    values: NotRequired[dict[str, Any]]
    episode_a: int
    episode_b: int
    return_a: float
    return_b: float
    success_a: bool | None
    success_b: bool | None
    difference: float
    video: str | None


class ComparedErrors(TypedDict):
    """How many there are in A alone, in B alone and in both, and the first of each side's own."""

    a: int
    b: int
    both: int
    too_many: bool
    first: list[ErrorEntry]


BranchPoint = TypedDict(
    "BranchPoint",
    {
        "step": int,
        "success_rate": float | None,
        "success_interval": Interval,
        "return": float | None,
        "return_interval": Interval,
        "errors": int,
    },
)


class Differing(TypedDict):
    """An episode that `verify` could not repeat. `stored` and `replayed` each have its `reward_sum` and `length`."""

    episode: int
    step: int
    what: str
    size: float | None
    relative_size: float
    detail: str
    cause: str
    evidence: str
    stored: dict[str, float | None]
    replayed: dict[str, float | None]
