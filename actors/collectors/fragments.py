"""Plays a fixed number of batch steps for each call, and keeps them in time order."""

from collections import defaultdict
from time import perf_counter
from typing import Any

import numpy as np

from rollcast.actors.batches.single_envs import EpisodeEnd, SingleEnvBatch
from rollcast.actors.collectors.episodes import EpisodeCollector
from rollcast.actors.messages import FragmentRequest
from rollcast.actors.sampler import Sampler
from rollcast.core.errors import RunError
from rollcast.core.fragments import FragmentPart
from rollcast.core.jobs import Jobs
from rollcast.core.normaliser import Moments
from rollcast.core.records import Array
from rollcast.policies.interface import Policy

FAULTS_IN_A_ROW = 10  # for each slot, with no step taken


class FragmentSampler(Sampler):
    """Each row plays its own endless series of episodes: `index`, `index + stride`, and so on."""

    def __init__(
        self, slots: SingleEnvBatch, policy: Policy, scribe: EpisodeCollector, run_seed: int, stint: FragmentRequest
    ) -> None:
        super().__init__(slots, policy, scribe, run_seed)
        self._upcoming = np.array(stint.indices)
        self._discounted = np.zeros(slots.group.width)
        self._kept: dict[str, list[Any]] = defaultdict(list)
        self._kept_extras: dict[str, list[Array]] = defaultdict(list)
        self._finals: list[tuple[int, int, Array]] = []

    def play_stint(self, stint: FragmentRequest) -> tuple[FragmentPart, dict[str, Moments], list[int]]:
        """The piece, its statistics, and each row's first index that has not begun."""
        scribe = self.scribe
        scribe.called = perf_counter()
        steps = faults = 0
        with self.watching_generators():
            while len(self._kept["rewards"]) < stint.length:
                if not all(self._queues):
                    self._refill(stint)
                self.step()
                if scribe.steps > steps:
                    steps, faults = scribe.steps, len(scribe.faults)
                elif len(scribe.faults) - faults > FAULTS_IN_A_ROW * self.group.width:
                    raise RunError(f"The run was stopped, because every episode fails:\n{scribe.faults[-1].text}")
        part = self._piece()
        self._refill(stint)
        return part, self._measure(part), [queue[0][1] for queue in self._queues]

    def _after_unseeded_draws(self, names: str) -> None:
        """The episodes cannot start again, since the caller has had some of their steps."""
        self.scribe.warnings.append(
            f"The environment or the policy draws on {names} later in an episode than the probe looked. "
            "The episodes that are in play now will not repeat; later ones will."
        )

    def _refill(self, stint: FragmentRequest, ahead: int = 16) -> None:
        rows = [row for row, queue in enumerate(self._queues) if len(queue) < ahead]
        indices = (self._upcoming[rows] + stint.stride * np.arange(ahead)[:, None]).ravel()
        self._upcoming[rows] += stint.stride * ahead
        self.take(Jobs(self.group.number, indices + stint.shift, indices))

    def _decide(self) -> Array | None:
        context = self._context
        self._step = {"observations": self.slots.observations.copy(), "first": context.first.copy()}
        self._step |= {"active": context.active.copy(), "episodes": context.episodes.copy()}
        actions = super()._decide()
        if actions is not None:
            self._step["actions"] = actions.astype(self.slots.action_layout.dtype)
        return actions

    def _follow(self, rewards: list[float], ends: list[EpisodeEnd]) -> None:
        step, time = self._step, len(self._kept["rewards"])
        step["terminated"], step["truncated"] = np.zeros((2, self.group.width), bool)
        for row, terminated, truncated, error in ends:
            if error:
                step["active"][row], rewards[row] = False, 0.0
            else:
                step["terminated"][row], step["truncated"][row] = terminated, truncated
                self._finals.append((time, row, self.slots.observations[row : row + 1].copy()))
        for name, values in (*step.items(), ("rewards", rewards)):
            self._kept[name].append(values)
        for name, values in self._extras.items():
            self._kept_extras[name].append(values)
        super()._follow(rewards, ends)

    def _piece(self) -> FragmentPart:
        self._kept["observations"].append(self.slots.observations.copy())
        columns = {name: np.array(values) for name, values in self._kept.items()}
        extras = {name: np.array(values) for name, values in self._kept_extras.items()}
        observations, active, finals = columns.pop("observations"), columns["active"], self._finals
        self._kept, self._kept_extras, self._finals = defaultdict(list), defaultdict(list), []
        # An episode that broke off is closed as truncated at its last sound step.
        ended = columns["terminated"] | columns["truncated"]
        for time, row in np.argwhere(active[:-1] & ~ended[:-1] & (columns["first"][1:] | ~active[1:])).tolist():
            columns["truncated"][time, row] = True
            source = time if columns["first"][time + 1, row] else time + 1
            finals.append((time, row, observations[source, row : row + 1]))
        columns["versions"] = np.full(active.shape, self.version)
        ordered = [observations[0, :0], *(final for _, _, final in sorted(finals, key=lambda each: each[:2]))]
        return FragmentPart(
            self.slots.observation_layout,
            self.slots.action_layout,
            observations,
            np.concatenate(ordered),
            columns,
            extras,
        )

    def _measure(self, part: FragmentPart) -> dict[str, Moments]:
        if not self.normaliser:
            return {}
        returns, active = part.columns["rewards"].copy(), part.columns["active"]
        for rewards, first in zip(returns, part.columns["first"], strict=True):
            self._discounted = rewards[:] = self._discounted * self.normaliser.gamma * ~first + rewards
        return self.normaliser.measure(part.observation_layout, part.observations[:-1][active], returns[active])
