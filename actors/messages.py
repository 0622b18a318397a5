"""What the caller sends to an actor, and what it gets back."""

import math
from dataclasses import dataclass, field
from typing import Literal

from rollcast.actors.camera import Camera
from rollcast.actors.scoring import ScoringConfig
from rollcast.data.normaliser import Moments
from rollcast.data.records import UNLIMITED, Array, Clip, Fault, Jobs, Rows
from rollcast.options.settings import Settings

# The arrays that a consumer wants, besides the rows that the recorder always gets.
Output = Literal["nothing", "episodes", "fragments"]


@dataclass(frozen=True)
class ActorConfig:
    """Settings that an actor receives once, when it starts."""

    worker: int
    settings: Settings
    scoring: ScoringConfig
    camera: Camera

    @classmethod
    def from_settings(cls, settings: Settings) -> "ActorConfig":
        camera = Camera.from_options(settings.frames, may_import=settings.env.python is None)
        return cls(0, settings.plain(), ScoringConfig.from_settings(settings), camera)


@dataclass(frozen=True)
class Budget:
    """When an actor stops stepping and reports: at the first of these limits, or when it runs out of jobs."""

    seconds: float = math.inf
    most_bytes: int = UNLIMITED  # the memory that finished episodes may take
    batch_steps: int = UNLIMITED


@dataclass(frozen=True)
class SampleRequest:
    """Tells an actor to add some jobs to those that it has, and to step within a budget."""

    work: int  # the number of the work that the jobs belong to. When it changes, the actor drops its earlier jobs
    group: int
    jobs: Jobs | None
    budget: Budget
    output: Output
    shard: int = 0  # for fragments, an actor may hold several batches


@dataclass(frozen=True)
class SampleReport:
    """What happened in an actor since its last report."""

    rows: Rows | None  # of the episodes that finished
    faults: list[Fault]
    clips: list[Clip]
    warnings: list[str]
    steps: int
    elapsed: float
    seconds: dict[str, float]  # by activity
    builds: int  # of environments
    build_seconds: float
    longest: int  # the steps of the longest episode that is still in play
    next_indices: Array | None  # where each slot plays an endless series: the first index that it has not begun
    moments: dict[str, Moments] = field(default_factory=dict)  # for the normaliser
    leaked_bytes: int = 0  # where the actor has leaked so much that it is to be replaced
