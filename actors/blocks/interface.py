"""`BlockPlayer`: plays many batch steps at a time, and gives them as arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rollcast.actors.blocks.slot_jobs import SlotJobs
from rollcast.core.records import Array, Requests
from rollcast.policies.weights import Weights


@dataclass(frozen=True)
class Failure:
    """An error that ended a slot's episode, or kept it from beginning."""

    slot: int
    error: BaseException
    certain: bool  # False when a neighbour in the batch may be to blame


@dataclass(frozen=True)
class StepBlock:
    """T batch steps of B slots. A slot's steps follow each other without a gap until its episode ends."""

    # Each is (T, B, ...): `actions` and `rewards`, and if observations are kept, boxed `observations` and the extras.
    columns: dict[str, Array]
    active: Array  # (T, B): the places that hold a step of an episode
    terminated: Array
    truncated: Array
    times: Array  # (T,): when each step was over, by `time.perf_counter`
    finals: Array  # one for each episode that ended, in order of time and then of slot
    in_play: Array  # (B,): the slots that have an episode afterwards
    next_observations: Array | None = None  # (T, B, ...), for an engine whose episodes can be replayed
    # By (time, slot) and in that order, from a player that has not told the scorer itself: the `info` of each last
    # step, and of each step at which the success signal may have changed.
    infos: Mapping[tuple[int, int], Mapping[str, Any]] = field(default_factory=dict)
    requests: Mapping[int, Requests] = field(default_factory=dict)  # by episode, where the policy gives chunks
    failures: Sequence[Failure] = ()  # they came after their slots' last steps
    seconds: Mapping[str, float] = field(default_factory=dict)  # by activity


class BlockPlayer(Protocol):
    """A batch of environments together with a policy."""

    def set_weights(self, weights: Weights) -> None: ...

    def play(self, jobs: SlotJobs, most_steps: int, deadline: float) -> StepBlock:
        """Whenever a slot is free, it begins its next waiting job. `deadline` is by `time.perf_counter`."""

    def drop_all(self) -> None:
        """Gives up the episodes in play."""
