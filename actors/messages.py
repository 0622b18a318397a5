"""What the caller tells an actor, and what it hears back."""

from dataclasses import dataclass, field

from rollcast.actors.camera import Camera
from rollcast.actors.scoring import ScoringConfig
from rollcast.core.jobs import Group, Jobs
from rollcast.core.layout import Spaces
from rollcast.core.normaliser import Moments
from rollcast.core.records import Clip, Fault, Rows
from rollcast.core.settings import Settings


@dataclass(frozen=True)
class ActorConfig:
    """What holds for an actor's whole life."""

    worker: int
    settings: Settings
    rules: ScoringConfig
    camera: Camera

    @classmethod
    def from_settings(cls, settings: Settings) -> "ActorConfig":
        return cls(0, settings.plain(), ScoringConfig.from_settings(settings), Camera.from_options(settings.frames))


@dataclass(frozen=True)
class SampleRequest:
    """Take on these jobs, then play for about this long."""

    request: int  # when it changes, episodes left from the last request are dropped
    jobs: Jobs | None
    seconds: float
    most_bytes: int  # report early once the finished episodes hold this much
    transitions: bool  # whether a consumer wants the arrays


@dataclass(frozen=True)
class FragmentRequest:
    """Play one team's slots for `length` batch steps."""

    request: int
    team: int
    indices: list[int]  # each row's first episode, if the team is new to this actor
    stride: int  # from one episode of a row to its next
    shift: int  # from an index to an episode's number
    length: int


@dataclass(frozen=True)
class SampleReport:
    rows: Rows | None
    faults: list[Fault]
    steps: int
    seconds: dict[str, float]  # by activity
    elapsed: float
    moments: dict[str, Moments] = field(default_factory=dict)
    clips: list[Clip] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    builds: int = 0  # of environments
    build_seconds: float = 0.0
    longest: int = 0  # the steps of the longest episode that is still in play


@dataclass(frozen=True)
class ProbeResult:
    """What the probe learnt about a group's environment."""

    group: Group
    spaces: Spaces
    reason: str = ""  # for the way of capturing frames
    warnings: tuple[str, ...] = ()
    build_seconds: float = 0.0  # for one copy
    steps_draw_globally: bool = False  # its `step` draws on a global generator


@dataclass(frozen=True)
class PolicyProbeResult:
    """What a few steps of a policy showed."""

    one_slot: bool = False  # its slots affect each other
    global_generators: tuple[str, ...] = ()
    repeats: bool = True
    warnings: tuple[str, ...] = ()
