"""Collects steps in time order, as columns of a fragment."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rollcast.actors.batches.interface import EnvBatch, EpisodeEnd
from rollcast.actors.collectors.interface import PolicyOutput
from rollcast.core.fragments import FragmentPart
from rollcast.core.jobs import Job
from rollcast.core.normaliser import Moments, Normaliser
from rollcast.core.records import Array


class FragmentCollector:
    """Keeps every slot's values at every batch step, whether or not the slot has an episode then."""

    def __init__(self, batch: EnvBatch) -> None:
        self._batch, width = batch, batch.group.width
        self._first, self._episodes = np.zeros(width, bool), np.full(width, -1, np.int64)
        self.statistics = FragmentStatistics(width)
        self._columns: dict[str, list[Any]] = defaultdict(list)
        self._extras: dict[str, list[Array]] = defaultdict(list)
        self._finals: list[tuple[int, int, Array]] = []  # each a time, a slot and a final observation

    def begin(self, jobs: Mapping[int, Job], version: int) -> None:
        for slot, job in jobs.items():
            self._first[slot], self._episodes[slot] = True, job.episode

    def before_step(self, slots: Collection[int], output: PolicyOutput) -> None:
        columns, batch = self._columns, self._batch
        columns["observations"].append(batch.observations.copy())
        columns["actions"].append(output.actions.astype(batch.action_layout.dtype))
        columns["episodes"].append(self._episodes.copy())
        columns["first"].append(self._first)
        self._first, self._version = np.zeros(len(self._first), bool), output.version
        for name, values in output.extras.items():
            self._extras[name].append(values)

    def after_step(self, slots: Collection[int], rewards: list[float], ends: list[EpisodeEnd]) -> None:
        columns, time = self._columns, len(self._columns["rewards"])
        active, terminated, truncated = np.zeros((3, len(rewards)), bool)
        active[slice(None) if len(slots) == len(rewards) else list(slots)] = True
        for end in ends:
            terminated[end.slot], truncated[end.slot] = end.terminated, end.truncated
            self._finals.append((time, end.slot, self._batch.observations[end.slot : end.slot + 1].copy()))
        for name, values in ("active", active), ("terminated", terminated), ("truncated", truncated):
            columns[name].append(values)
        columns["rewards"].append(rewards)

    def drop(self, slot: int) -> None:
        """Its steps stay in the fragment, and `flush` ends it there."""

    def flush(self) -> FragmentPart:
        """The batch steps since the last call."""
        batch = self._batch
        observations = np.array([*self._columns.pop("observations"), batch.observations])
        columns = {name: np.array(values) for name, values in self._columns.items()}
        extras, finals = {name: np.array(values) for name, values in self._extras.items()}, self._finals
        self._columns, self._extras, self._finals = defaultdict(list), defaultdict(list), []
        active, ended = columns["active"], columns["terminated"] | columns["truncated"]
        columns["rewards"][~active] = 0
        # An episode that was dropped is truncated at its last good step.
        for time, slot in np.argwhere(active[:-1] & ~ended[:-1] & (columns["first"][1:] | ~active[1:])).tolist():
            columns["truncated"][time, slot] = True
            last_seen = time if columns["first"][time + 1, slot] else time + 1
            finals.append((time, slot, observations[last_seen, slot : slot + 1]))
        columns["versions"] = np.full(active.shape, self._version)
        in_order = [observations[0, :0], *(final for _, _, final in sorted(finals, key=lambda each: each[:2]))]
        return FragmentPart(
            batch.observation_layout, batch.action_layout, observations, np.concatenate(in_order), columns, extras
        )


class FragmentStatistics:
    """Measures one fragment after another for the normaliser. Discounted returns go on from each to the next."""

    def __init__(self, width: int) -> None:
        self._discounted_returns = np.zeros(width)

    def measure(self, part: FragmentPart, normaliser: Normaliser) -> dict[str, Moments]:
        """Statistics of the observations that were acted on, and of the discounted return at each step."""
        returns, active = part.columns["rewards"].copy(), part.columns["active"]
        for rewards, first in zip(returns, part.columns["first"], strict=True):
            self._discounted_returns = rewards[:] = self._discounted_returns * normaliser.gamma * ~first + rewards
        return normaliser.measure(part.observation_layout, part.observations[:-1][active], returns[active])
