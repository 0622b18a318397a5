"""What the probes are built on: short episodes with fixed random actions."""

import copy
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast.actors.playback import RESET, Playback, play_actions
from rollcast.data.layout import in_form_of
from rollcast.data.records import Array
from rollcast.envs.batch import EnvBatch
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError

STEPS = 10  # resets reveal more than length does
MOST_SAMPLES = 100
Start = int | Callable[[int], None]  # a seed, or a function that resets a slot in another way


class Sample(NamedTuple):
    """One step's input for a policy."""

    observation: Array  # a batch of one
    info: dict[str, Any]
    first: bool
    given: object = None  # the observation in the environment's own form


class ShortEpisodes:
    """Plays in the first two slots of a batch. Every episode gets the same actions."""

    def __init__(self, batch: EnvBatch, steps: int = STEPS) -> None:
        self.batch, self.steps = batch, steps
        self.step_seconds = 0.0  # of the latest episode
        self.samples: list[Sample] = []
        self.choose_actions(0)

    def choose_actions(self, seed: int) -> None:
        """Draws the actions that the episodes get from now on."""
        self._actions = self.batch.action_layout.random(STEPS, seed)

    def close(self) -> None:
        """Closes the environments. The next episode gets a new one."""
        self.batch.close()

    def play(self, start: Start, at_each_state: Callable[[], object] = lambda: None) -> Playback:
        return self.play_together({0: start}, at_each_state)[0]

    def play_series(self, seeds: Sequence[int], seconds: float = float("inf"), least: int = 3) -> list[Playback]:
        """One after another in the same slot, as many as there is time for."""
        traces, deadline = list[Playback](), time.perf_counter() + seconds
        for seed in seeds:
            traces.append(self.play(seed))
            if len(traces) >= least and time.perf_counter() > deadline:
                break
        return traces

    def play_together(
        self, starts: dict[int, Start], at_each_state: Callable[[], object] = lambda: None
    ) -> list[Playback]:
        """Side by side, as in a run. Errors are left for the run to report with their episode, except in building."""
        batch, layout = self.batch, self.batch.observation_layout
        traces = {slot: Playback(layout, others=False) for slot in starts}
        playing = {slot: traces[slot] for slot, start in starts.items() if self._reset(slot, start, traces[slot])}
        self._keep_sample(playing, first=True)
        times = [time.perf_counter()]
        if playing:
            at_each_state()
            actions = (self._actions[[step % STEPS] * 2] for step in range(self.steps))
            for step, slots in enumerate(play_actions(batch, playing, actions), 1):
                self._keep_sample(slots if step <= STEPS else [], first=False)
                if slots:
                    at_each_state()
                times.append(time.perf_counter())
        # Without the slowest step, since one pause of the process must not change how far the probe looks.
        seconds = np.sort(np.diff(times))
        self.step_seconds = float(np.mean(seconds[:-1] if len(seconds) > 1 else seconds.sum()))
        return list(traces.values())

    def _reset(self, slot: int, start: Start, trace: Playback) -> bool:
        self.batch.build(slot)
        try:
            if isinstance(start, int):
                self.batch.reset(slot, start, 0)
            else:
                start(slot)
        except Exception as error:
            trace.error = error
            return False
        trace.take_fingerprint(self.batch, slot, RESET)
        return True

    def _keep_sample(self, slots: Collection[int], first: bool) -> None:
        if 0 in slots and len(self.samples) < MOST_SAMPLES:
            batch, cast = self.batch, self.batch.observations[:1].copy()
            (given,) = batch.observation_layout.split(cast)
            given = in_form_of(batch.given_observations[0], given) if batch.given_observations else given
            self.samples.append(Sample(cast, copy.copy(batch.infos[0]), first, given))

    def same(self, first: Sequence[Playback], second: Sequence[Playback]) -> bool:
        return all(one.repeats(other) for one, other in zip(first, second, strict=True))

    def series_in_a_new_copy(self, seeds: list[int]) -> list[Playback]:
        self.close()
        return self.play_series(seeds)

    def clearly_differ(self, one: Playback, other: Playback) -> bool:
        """By more than a simulator's rounding could cause in a few steps."""
        pairs = (one.rewards, other.rewards), ([*one.fingerprints.values()], [*other.fingerprints.values()])
        return len(one.fingerprints) != len(other.fingerprints) or not all(
            np.allclose(own, theirs, atol=1e-3, equal_nan=True) for own, theirs in pairs
        )

    def all_alike(self, traces: Sequence[Playback]) -> bool:
        return bool(traces[0].rewards) and self.same(traces[1:], traces[:-1])


def two_slots(spec: GroupSpec) -> GroupSpec:
    """The spec of a batch for ShortEpisodes."""
    return spec.narrowed(2)


def raise_bad_input(traces: Sequence[Playback]) -> None:
    for trace in traces:
        if isinstance(trace.error, InputError):
            raise trace.error
