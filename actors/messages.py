"""What the caller tells an actor, and what it hears back."""

from dataclasses import dataclass

from rollcast.core.jobs import Group, Jobs
from rollcast.core.records import Fault, Rows
from rollcast.envs.source import EnvSource
from rollcast.policies.source import PolicySource


@dataclass(frozen=True)
class Assignment:
    """A group with the code that plays it."""

    group: Group
    env: EnvSource
    policy: PolicySource | None = None  # replay needs none


@dataclass(frozen=True)
class Order:
    """Take on these jobs, then play for about this long."""

    request: int  # when it changes, episodes left from the last request are dropped
    jobs: Jobs | None
    seconds: float
    transitions: bool  # whether a consumer wants the arrays


@dataclass(frozen=True)
class Report:
    rows: Rows | None
    faults: list[Fault]
    steps: int
    seconds: dict[str, float]  # by activity
    elapsed: float


@dataclass(frozen=True)
class Findings:
    """What a first look at a group showed."""

    group: Group
    reason: str = ""  # for the way of capturing frames
    warnings: tuple[str, ...] = ()
