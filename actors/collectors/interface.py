"""`Collector`: what a sampler tells of each episode and each step."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from rollcast.actors.batches.interface import EpisodeEnd
from rollcast.core.jobs import Job
from rollcast.core.records import Array


@dataclass(slots=True)
class PolicyOutput:
    """The actions for one batch step, and what came with them. Each array has a row for every slot."""

    actions: Array
    version: int  # of the weights that chose them
    extras: Mapping[str, Array]
    maps: Array | None = None  # (slots, height, width), for a video's overlay
    waiting: Collection[int] = ()  # the slots that stand still in this batch step, until their policy replies
    # By slot: those of --observe, if they were rendered for this step.
    images: Mapping[int, dict[str, Array]] = field(default_factory=dict)


class Collector(Protocol):
    """It reads observations, infos and frames from the batch when it is called, since the next step overwrites them."""

    def begin(self, jobs: Mapping[int, Job], version: int) -> None:
        """These slots have been reset for their episodes."""

    def before_step(self, slots: Collection[int], output: PolicyOutput) -> None:
        """These slots are about to step."""

    def after_step(self, slots: Collection[int], rewards: list[float], ends: list[EpisodeEnd]) -> None:
        """These slots have stepped. An episode whose step failed is not in `ends`: it has been dropped."""

    def drop(self, slot: int) -> None:
        """The slot's episode will not be finished."""
