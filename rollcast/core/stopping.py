"""When --until-decided stops, and what it has found then. No I/O.

A *round* is the episode with one index, in every case, of every policy that remains. Rounds are played in *blocks*,
whose ends depend on nothing but the number of cases. So the same episodes are played at any number of workers.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from rollcast.core.confidence_sequences import Betting
from rollcast.core.records import Array
from rollcast.core.statistics import ALPHA

LEAST_IN_BLOCK = 16  # episodes of each policy
Outcome = Literal["winner", "above", "below", "narrow"]


class Defeat(NamedTuple):
    """The round after which a policy was clearly worse than another, and that other."""

    rounds: int
    by: int


@dataclass(frozen=True)
class Progress:
    """What the rounds so far show. Policies are named by their places."""

    rounds: int  # the number of rounds that were used
    outcome: Outcome | None = None
    defeats: Mapping[int, Defeat] = field(default_factory=dict)


def block_ends(cases: int, most_rounds: int) -> Iterator[int]:
    """Blocks grow by a quarter, so that long runs keep many workers busy, and play at most a quarter too much."""
    end = 0
    while end < most_rounds:
        end = min(most_rounds, end + max(-(-LEAST_IN_BLOCK // cases), end // 4))
        yield end


def choose_best(values: Sequence[Array], method: Betting, most_rounds: int) -> Progress:
    """Drops each policy once one that remains is clearly better. `values` are each policy's (rounds, cases).

    Every ordered pair has its own test, at Bonferroni's share of the error rate.
    """
    count, method = len(values), method.of_differences()
    needed = math.log(count * (count - 1) / ALPHA)
    defeats, used = dict[int, Defeat](), 0
    for block_end in block_ends(values[0].shape[1], most_rounds):
        while used < block_end:
            remaining = [place for place in range(count) if place not in defeats]
            if (end := min(block_end, *(len(values[place]) for place in remaining))) <= used:
                return Progress(used, None, defeats)
            played = np.stack([values[place][:end] for place in remaining])
            # By loser, winner and new round.
            evidence = np.stack([method.log_evidence(played - own, 0.0)[:, used:] for own in played])
            for offset in np.flatnonzero((evidence >= needed).any(axis=(0, 1))).tolist():
                is_in = np.array([place not in defeats for place in remaining])
                against = np.where(is_in, evidence[:, :, offset], -np.inf)
                for loser in np.flatnonzero(is_in & (against.max(axis=1) >= needed)):
                    defeats[remaining[loser]] = Defeat(used + offset + 1, remaining[against[loser].argmax()])
                if len(defeats) == count - 1:
                    return Progress(used + offset + 1, "winner", defeats)
            used = end
    return Progress(used, None, defeats)


def settle(values: Array, method: Betting, most_rounds: int, threshold: float | None, width: float | None) -> Progress:
    """For one policy: until its mean is clearly above or below the threshold, or its interval is narrow enough."""
    values, found = values[:most_rounds], list[Progress]()
    sides: dict[Outcome, int] = {"above": 1, "below": -1}
    for outcome, sign in sides.items():
        if threshold is not None and len(values):
            is_clear = method.log_evidence(values, threshold, sign) >= math.log(2 / ALPHA)
            found += [Progress(int(place) + 1, outcome) for place in np.flatnonzero(is_clear)[:1]]
    # Only at the blocks' ends: an interval is costly, and the whole block is played in any case.
    for end in block_ends(values.shape[1], most_rounds):
        if width and end <= len(values) and (limits := method.interval(values[:end])) and np.ptp(limits) <= width:
            found.append(Progress(end, "narrow"))
            break
    return min(found, key=lambda progress: progress.rounds, default=Progress(len(values)))
