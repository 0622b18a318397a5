"""A few short episodes at the start, to find the cheapest way of getting true videos.

It runs even when no video is wanted: an environment whose state survives `reset` must be built
anew for each episode, or results would depend on which episodes shared a slot.
"""

import contextlib
import copy
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rollcast.actors.camera import Camera, Moment
from rollcast.actors.slots import Slots
from rollcast.actors.take import Take
from rollcast.core.errors import InputError, brief
from rollcast.core.jobs import Capture, Group
from rollcast.core.records import Array
from rollcast.core.seeding import episode_seeds, generator_state
from rollcast.envs.source import EnvSource

ROUNDS, STEPS = 10, 10  # two episodes a round: resets reveal more than length does
SLOW_ROUND_SECONDS = 0.5
Trail = list[tuple[float, Array]]  # the reward and the observation's fingerprint, from the reset on

REASONS = {
    "reuse": "episodes repeat from their seeds",
    "fresh": "state survives reset(), so each episode gets a new environment",
    "unseeded": "the same seed and actions do not give the same episode, so runs will not repeat",
    "shared": "copies share state, such as np.random, so episodes repeat only with one environment for each worker",
    "counter": "an episode's start depends on earlier resets, so results depend on the number of workers",
    "generator": "episodes repeat from the state of np_random",
    "hidden": "episodes do not repeat from np_random alone. That slows each step: see best=0 and rank_every",
    "render": "rendering changes the episode",
}


def time_frame(slots: Slots, seed: int, camera: Camera) -> tuple[float, str]:
    """The seconds that rendering and encoding a frame takes, or what prevents it."""
    try:
        slots.reset(0, seed, 0)
    except Exception:
        return 0.0, ""  # the run's own episodes will tell
    take = Take(camera, slots.env(0))
    take.add(lambda: camera.frame(slots, 0, Moment()))
    first = take.seconds
    take.add(lambda: camera.frame(slots, 0, Moment()))
    problem = take.finish().problem
    return 0.0 if problem else take.seconds - first, problem


class Probe:
    def __init__(self, source: EnvSource, group: Group, camera: Camera) -> None:
        self._camera = camera
        self._source, self._group = source, replace(group, width=1, capture="reuse")
        self._seeds: list[int] = episode_seeds(0, "probe", np.arange(2 * ROUNDS + 2)).tolist()
        self.starts_alike = False
        self._reused = self._slots(width=2)
        self._layout = self._reused.observation_layout
        space = copy.deepcopy(self._reused.action_layout.space)
        space.seed(0)
        self._actions = self._reused.action_layout.blank(STEPS)
        for step in range(STEPS):
            self._reused.action_layout.put(self._actions, step, space.sample())

    def close(self) -> None:
        self._reused.close()

    def choose(self) -> tuple[Capture, str]:
        """The way to capture, and its key in REASONS."""
        began, trails = time.perf_counter(), []
        self._play(self._reused, self._seeds[-2:])
        for done in range(1, ROUNDS + 1):
            seeds = self._seeds[2 * done - 2 : 2 * done]
            alone = [self._in_new([seed])[0] for seed in seeds]
            if not self._same(self._play(self._reused, seeds), alone):
                return self._diagnose(seeds, alone)
            trails += alone
            if time.perf_counter() - began > max(1.0, done * SLOW_ROUND_SECONDS):
                break
        self.starts_alike = len(trails) > 4 and self._same(trails[1:], trails[:-1])
        return "reuse", "reuse"

    def _diagnose(self, seeds: list[int], alone: list[Trail]) -> tuple[Capture, str]:
        if not self._same(self._in_new(seeds[:1]), alone[:1]):
            return "live", "unseeded"
        if not self._same(self._in_new(seeds), alone):
            return "live", "shared"  # a replay would disturb the episode in play
        with contextlib.closing(self._slots()) as slots:
            starts = [self._play(slots, seeds[:1], steps=0)[0] for _ in range(4)]
        moved = any(not np.allclose(start[0][1], starts[0][0][1], atol=1e-3) for start in starts if start and starts[0])
        return ("live", "counter") if moved else ("fresh", "fresh")

    def choose_unseeded(self) -> tuple[Capture, str]:
        """The same for episodes that get no seed, and can only be replayed from the state of `np_random`."""
        self._play(self._reused, self._seeds[-2:])
        began = time.perf_counter()
        for _ in range(2 * ROUNDS):
            state = generator_state(self._reused.env(0).unwrapped.np_random)
            played = self._play(self._reused, [None])
            with contextlib.closing(self._slots()) as slots:
                if not (any(state) and self._same(self._play(slots, [state]), played)):
                    return "live", "hidden"
            if time.perf_counter() - began > 1:
                break
        return "reuse", "generator"

    def try_rendering(self) -> tuple[float, str, bool]:
        """The seconds that a frame costs, what stops frames from being made, and whether they disturb the episode."""
        try:
            with contextlib.closing(self._slots(render=True)) as slots:
                seconds, problem = time_frame(slots, self._seeds[0], self._camera)
            if not seconds:
                return seconds, problem, False
            steps = int(np.clip(0.2 / seconds, 2, STEPS))
            filmed, plain = (self._in_new(self._seeds[:1], steps, render) for render in (True, False))
        except Exception as error:
            return 0.0, brief(error), False
        return seconds, "", not self._same(filmed, plain)

    def _slots(self, width: int = 1, render: bool = False) -> Slots:
        return Slots(self._source, replace(self._group, width=width), render)

    def _in_new(self, seeds: Sequence[int], steps: int = STEPS, render: bool = False) -> list[Trail]:
        with contextlib.closing(self._slots(len(seeds), render)) as slots:
            return self._play(slots, seeds, steps)

    def _play(self, slots: Slots, seeds: Sequence[int | list[int] | None], steps: int = STEPS) -> list[Trail]:
        """The episodes side by side, as in a run, which exposes state that environments share.

        Each starts from a seed, from a generator's state, or from wherever its environment is.
        """
        trails: list[Trail] = [[] for _ in seeds]
        rows, rewards, ended = [], [0.0] * len(seeds), set[int]()
        for row, seed in enumerate(seeds):
            try:
                if isinstance(seed, int):
                    slots.reset(row, seed, 0)
                else:
                    slots.resume(row, seed, 0) if seed else slots.start(row, None, None, 0)
                rows.append(row)
            except InputError:
                raise
            except Exception:
                pass  # the run reports such errors, with the episode
        for step in range(steps + 1):
            for row in rows:
                trails[row].append((rewards[row], self._layout.fingerprints(slots.observations)[row]))
            rows = [row for row in rows if row not in ended]
            for row in rows if slots.render else ():
                self._camera.frame(slots, row, Moment())
            if step < steps:
                rewards, ends = slots.step(rows, self._actions[[step] * len(seeds)])
                ended = {end.row for end in ends}
                rows = [row for row in rows if row not in {end.row for end in ends if end.error}]
        return trails

    def _same(self, first: list[Trail], second: list[Trail]) -> bool:
        return all(
            len(one) == len(other)
            and all(a == b and self._layout.alike(x, y) for (a, x), (b, y) in zip(one, other, strict=True))
            for one, other in zip(first, second, strict=True)
        )
