"""Plays short episodes with fixed random actions, and compares them. The probe's checks are built on these."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.watchdog import watchdog
from rollcast.core.errors import InputError
from rollcast.core.layout import same_reward
from rollcast.core.records import Array

STEPS = 10  # resets reveal more than length does
MOST_SAMPLES = 100
Start = int | Callable[[int], None]  # a seed, or a function that resets a slot in another way


class ProbeEpisode(NamedTuple):
    """What one short episode showed, from its reset on."""

    rewards: list[float]
    fingerprints: list[Array]  # of the observations: one more than the rewards, unless the reset failed
    errors: list[Exception]  # the one that ended it, if any


class Sample(NamedTuple):
    """One step's input for a policy."""

    observation: Array  # a batch of one
    info: dict[str, Any]
    first: bool


class ShortEpisodes:
    """Plays in the first two slots of a batch. Every episode gets the same actions."""

    def __init__(self, batch: EnvBatch, steps: int = STEPS) -> None:
        self.batch, self.steps = batch, steps
        self.step_seconds = 0.0  # of the latest episode
        self.samples: list[Sample] = []
        self.choose_actions(0)

    def choose_actions(self, seed: int) -> None:
        """Draws the actions that the episodes get from now on."""
        layout = self.batch.action_layout
        space = copy.deepcopy(layout.space)
        space.seed(seed)
        self._actions = layout.blank(STEPS)
        for step in range(STEPS):
            layout.put(self._actions, step, space.sample())

    def close(self) -> None:
        """Closes the environments. The next episode gets a new one."""
        self.batch.close()

    def play(self, start: Start, at_each_state: Callable[[], object] | None = None) -> ProbeEpisode:
        return self.play_together({0: start}, at_each_state)[0]

    def play_series(self, seeds: Sequence[int], seconds: float = float("inf"), least: int = 3) -> list[ProbeEpisode]:
        """One after another in the same slot, as many as there is time for."""
        traces, deadline = list[ProbeEpisode](), time.perf_counter() + seconds
        for seed in seeds:
            traces.append(self.play(seed))
            if len(traces) >= least and time.perf_counter() > deadline:
                break
        return traces

    def play_together(
        self, starts: dict[int, Start], at_each_state: Callable[[], object] | None = None
    ) -> list[ProbeEpisode]:
        """Side by side, as in a run. Errors are left for the run to report with their episode, except in building."""
        batch, traces = self.batch, {slot: ProbeEpisode([], [], []) for slot in starts}
        slots = [slot for slot, start in starts.items() if self._reset(slot, start, traces[slot])]
        self._keep_sample(slots, first=True)
        began, step = time.perf_counter(), 0
        while slots:
            if at_each_state:
                at_each_state()
            if step == self.steps:
                break
            watchdog.beats += 1
            rewards, ends = batch.step(np.array([0 in slots, 1 in slots]), self._actions[[step % STEPS] * 2])
            errors, step = {end.slot: end.error for end in ends}, step + 1
            for slot in slots:
                if error := errors.get(slot):
                    traces[slot].errors.append(error)
                else:
                    traces[slot].rewards.append(float(rewards[slot]))
                    traces[slot].fingerprints.append(self._fingerprint(slot))
            slots = [slot for slot in slots if slot not in errors]
            self._keep_sample(slots if step <= STEPS else [], first=False)
        self.step_seconds = (time.perf_counter() - began) / max(1, step)
        return list(traces.values())

    def _reset(self, slot: int, start: Start, trace: ProbeEpisode) -> bool:
        self.batch.build(slot)
        try:
            if isinstance(start, int):
                self.batch.reset(slot, start, 0)
            else:
                start(slot)
        except Exception as error:
            trace.errors.append(error)
            return False
        trace.fingerprints.append(self._fingerprint(slot))
        return True

    def _fingerprint(self, slot: int) -> Array:
        fingerprint: Array = self.batch.observation_layout.fingerprints(self.batch.observations[slot : slot + 1])[0]
        return fingerprint

    def _keep_sample(self, slots: list[int], first: bool) -> None:
        if 0 in slots and len(self.samples) < MOST_SAMPLES:
            self.samples.append(Sample(self.batch.observations[:1].copy(), copy.copy(self.batch.infos[0]), first))

    def same(self, first: Sequence[ProbeEpisode], second: Sequence[ProbeEpisode]) -> bool:
        alike = self.batch.observation_layout.alike
        return all(
            len(one.fingerprints) == len(other.fingerprints)
            and all(map(same_reward, one.rewards, other.rewards))
            and all(map(alike, one.fingerprints, other.fingerprints))
            for one, other in zip(first, second, strict=True)
        )

    def series_in_a_new_copy(self, seeds: list[int]) -> list[ProbeEpisode]:
        self.close()
        return self.play_series(seeds)

    def clearly_differ(self, one: ProbeEpisode, other: ProbeEpisode) -> bool:
        """By more than a simulator's rounding could cause in a few steps."""
        pairs = (one.rewards, other.rewards), (one.fingerprints, other.fingerprints)
        return len(one.fingerprints) != len(other.fingerprints) or not all(
            np.allclose(own, theirs, atol=1e-3, equal_nan=True) for own, theirs in pairs
        )

    def all_alike(self, traces: Sequence[ProbeEpisode]) -> bool:
        return bool(traces[0].rewards) and self.same(traces[1:], traces[:-1])


def two_slots(spec: GroupSpec) -> GroupSpec:
    """The spec of a batch for ShortEpisodes."""
    return spec.narrowed(2)


def raise_bad_input(traces: Sequence[ProbeEpisode]) -> None:
    for trace in traces:
        for error in trace.errors:
            if isinstance(error, InputError):
                raise error
