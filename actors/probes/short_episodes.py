"""Plays short episodes with fixed random actions, and compares them. The probe's checks are built on these."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.group_spec import GroupSpec
from rollcast.core.errors import InputError
from rollcast.core.layout import same_reward
from rollcast.core.records import Array

STEPS = 10  # resets reveal more than length does
MOST_SAMPLES = 100
Start = int | list[int] | None  # a seed, the state of `np_random`, or wherever the environment is


class Trace(NamedTuple):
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
    """Has two slots, each built when first used. Every episode gets the same actions."""

    def __init__(self, spec: GroupSpec, render: bool = False, first: Any = None) -> None:
        self.slots = SingleEnvBatch(spec.with_group(width=2, capture="reuse", seeded=True), render, first)
        self.steps = STEPS
        self.step_seconds = 0.0  # of the latest episode
        self.samples: list[Sample] = []
        layout = self.slots.action_layout
        space = copy.deepcopy(layout.space)
        space.seed(0)
        self._actions = layout.blank(STEPS)
        for step in range(STEPS):
            layout.put(self._actions, step, space.sample())

    def change(self, **traits: Any) -> None:
        """Later resets and builds follow these fields of the group."""
        self.slots.group = replace(self.slots.group, **traits)

    def close(self) -> None:
        """Closes the environments. The next episode gets a new one."""
        self.slots.close()

    def play(self, start: Start, at_each_state: Callable[[], object] | None = None) -> Trace:
        return self.play_together({0: start}, at_each_state)[0]

    def play_series(self, seeds: Sequence[int], seconds: float = float("inf"), least: int = 3) -> list[Trace]:
        """One after another in the same slot, as many as there is time for."""
        traces, deadline = list[Trace](), time.perf_counter() + seconds
        for seed in seeds:
            traces.append(self.play(seed))
            if len(traces) >= least and time.perf_counter() > deadline:
                break
        return traces

    def play_together(self, starts: dict[int, Start], at_each_state: Callable[[], object] | None = None) -> list[Trace]:
        """Side by side, as in a run. Errors are left for the run to report with their episode, except in building."""
        slots, traces = self.slots, {row: Trace([], [], []) for row in starts}
        rows = [row for row, start in starts.items() if self._reset(row, start, traces[row])]
        self._keep_sample(rows, first=True)
        began, step = time.perf_counter(), 0
        while rows:
            if at_each_state:
                at_each_state()
            if step == self.steps:
                break
            rewards, ends = slots.step(rows, self._actions[[step % STEPS] * 2])
            errors, step = {end.row: end.error for end in ends}, step + 1
            for row in rows:
                if error := errors.get(row):
                    traces[row].errors.append(error)
                else:
                    traces[row].rewards.append(rewards[row])
                    traces[row].fingerprints.append(self._fingerprint(row))
            rows = [row for row in rows if row not in errors]
            self._keep_sample(rows if step <= STEPS else [], first=False)
        self.step_seconds = (time.perf_counter() - began) / max(1, step)
        return list(traces.values())

    def _reset(self, row: int, start: Start, trace: Trace) -> bool:
        slots = self.slots
        if not (slots.varies or slots.group.builds_each_episode):
            slots.env(row)
        try:
            if isinstance(start, int):
                slots.reset(row, start, 0)
            elif start:
                slots.resume(row, start, 0)
            else:
                slots.start(row, None, None, 0)
        except Exception as error:
            trace.errors.append(error)
            return False
        trace.fingerprints.append(self._fingerprint(row))
        return True

    def _fingerprint(self, row: int) -> Array:
        fingerprint: Array = self.slots.observation_layout.fingerprints(self.slots.observations[row : row + 1])[0]
        return fingerprint

    def _keep_sample(self, rows: list[int], first: bool) -> None:
        if 0 in rows and len(self.samples) < MOST_SAMPLES:
            self.samples.append(Sample(self.slots.observations[:1].copy(), copy.copy(self.slots.infos[0]), first))

    def same(self, first: Sequence[Trace], second: Sequence[Trace]) -> bool:
        alike = self.slots.observation_layout.alike
        return all(
            len(one.fingerprints) == len(other.fingerprints)
            and all(map(same_reward, one.rewards, other.rewards))
            and all(map(alike, one.fingerprints, other.fingerprints))
            for one, other in zip(first, second, strict=True)
        )

    def all_alike(self, traces: Sequence[Trace]) -> bool:
        return bool(traces[0].rewards) and self.same(traces[1:], traces[:-1])


def raise_bad_input(traces: Sequence[Trace]) -> None:
    for trace in traces:
        for error in trace.errors:
            if isinstance(error, InputError):
                raise error
