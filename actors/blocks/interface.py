"""`BlockPlayer`: plays many batch steps at a time, and gives them as arrays."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rollcast.actors.blocks.slot_jobs import SlotJobs
from rollcast.core.records import Array
from rollcast.policies.weights import Weights


@dataclass(frozen=True)
class Failure:
    """An error that ended all the episodes in play."""

    error: BaseException
    to_blame: Collection[int]  # the slots whose episode is surely at fault


@dataclass(frozen=True)
class StepBlock:
    """T batch steps of B slots. A slot's steps follow each other without a gap until its episode ends."""

    # Each is (T, B, ...): `actions` and `rewards`, and if observations are kept, boxed `observations` and the extras.
    columns: dict[str, Array]
    active: Array  # (T, B): the places that hold a step of an episode
    terminated: Array
    truncated: Array
    # One for each episode that ended, in order of time and then of slot:
    finals: Array
    final_infos: Sequence[Mapping[str, Any]]  # none where the scorer would find nothing in them
    in_play: Array  # (B,): the slots that have an episode afterwards
    next_observations: Array | None = None  # (T, B, ...), for an engine whose episodes can be replayed
    failure: Failure | None = None  # it came after the last step
    seconds: Mapping[str, float] = field(default_factory=dict)  # by activity


class BlockPlayer(Protocol):
    """A batch of environments together with a policy."""

    def set_weights(self, weights: Weights) -> None: ...

    def play(self, jobs: SlotJobs, most_steps: int, deadline: float) -> StepBlock:
        """Whenever a slot is free, it begins its next waiting job. `deadline` is by `time.perf_counter`."""
