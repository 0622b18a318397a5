"""Joins blocks of steps into a part of a fragment."""

from collections import defaultdict

import numpy as np

from rollcast.actors.mixing import Mixer
from rollcast.actors.players import EXTRA, StepBlock
from rollcast.actors.slot_jobs import SlotJobs
from rollcast.data.arrays import joined
from rollcast.data.normaliser import Moments, Normaliser
from rollcast.data.records import Array
from rollcast.data.transitions import FragmentPart
from rollcast.envs.batch import EnvBatch, has_bad_reward


class FragmentCollector:
    """Keeps every slot's values at every batch step, whether or not the slot has an episode then."""

    def __init__(self, batch: EnvBatch) -> None:
        self._batch = batch
        self._pieces: dict[str, list[Array]] = defaultdict(list)
        self._discounted_returns = np.zeros(batch.group.width)  # they go on from each fragment to the next

    def add(self, block: StepBlock, jobs: SlotJobs, has_stepped: Array, version: int) -> None:
        """`jobs`, and the slots whose episode `has_stepped`, are as they were before the block."""
        ended = block.terminated | block.truncated
        piece = block.columns | {
            "episodes": jobs.jobs_in(ended)["episode"],
            "versions": np.full(ended.shape, version),
            "first": block.active & ~np.concatenate([has_stepped[None], (block.active & ~ended)[:-1]]),
            **{name: getattr(block, name) for name in ("active", "terminated", "truncated", "finals")},
        }
        piece.pop("successes", None)  # they are for stored episodes
        for name, values in piece.items():
            self._pieces[name].append(values)

    def flush(self, mixer: Mixer | None) -> FragmentPart:
        """The batch steps since the last call."""
        batch, observed = self._batch, self._batch.observation_layout
        boxed = np.concatenate([*self._pieces.pop("observations"), observed.boxed(batch.observations)[None]])
        rows = observed.unboxed(boxed.reshape(-1, *boxed.shape[2:]))
        observations = rows.reshape(*boxed.shape[:2], *observed.shape)
        columns = {name: joined(pieces) for name, pieces in self._pieces.items()}
        self._pieces.clear()
        finals = self._without_bad_steps(columns, columns.pop("finals"))
        columns["actions"] = columns["actions"].astype(batch.action_layout.dtype, copy=False)
        columns["rewards"] = np.where(columns["active"], columns["rewards"], 0).astype(np.float64, copy=False)
        columns["cases"] = mixer.cases_of(columns["episodes"]) if mixer else np.full(columns["active"].shape, "")
        finals = _truncate_dropped_episodes(columns, observations, finals)
        extras = {name.removeprefix(EXTRA): columns.pop(name) for name in list(columns) if name.startswith(EXTRA)}
        return FragmentPart(observed, batch.action_layout, observations, finals, columns, extras)

    def _without_bad_steps(self, columns: dict[str, Array], finals: Array) -> Array:
        """A compiled step cannot raise, so it ends its episode with the reward NaN. Gives the other final ones."""
        failed = has_bad_reward(columns["rewards"]) & columns["active"]
        if not failed.any():
            return finals
        good_finals: Array = finals[~failed[columns["terminated"] | columns["truncated"]]]
        for name in ("active", "terminated", "truncated"):
            columns[name] &= ~failed
        columns["actions"][failed] = self._batch.action_layout.blank(1)[0]
        return good_finals

    def measure(self, part: FragmentPart, normaliser: Normaliser) -> dict[str, Moments]:
        """Statistics of the observations that were acted on, and of the discounted return at each step."""
        returns, active = part.columns["rewards"].copy(), part.columns["active"]
        for rewards, first in zip(returns, part.columns["first"], strict=True):
            self._discounted_returns = rewards[:] = self._discounted_returns * normaliser.gamma * ~first + rewards
        return normaliser.measure(part.observation_layout, part.observations[:-1][active], returns[active])


def _truncate_dropped_episodes(columns: dict[str, Array], observations: Array, finals: Array) -> Array:
    """Ends each at its last good step. Gives the final observations, with theirs among them."""
    active = columns["active"]
    first = columns["first"]
    ended = columns["terminated"] | columns["truncated"]
    times, slots = np.nonzero(active[:-1] & ~ended[:-1] & (first[1:] | ~active[1:]))
    if not len(times):
        return finals
    columns["truncated"][times, slots] = True
    places = np.searchsorted(np.flatnonzero(ended), times * ended.shape[1] + slots)
    return np.insert(finals, places, observations[times + ~first[times + 1, slots], slots], axis=0)
