"""The actor behind a vector environment: its slots step with the caller's actions."""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium.vector import AutoresetMode

from rollcast.actors.batches.single_envs import EpisodeEnd, SingleEnvBatch
from rollcast.actors.camera import EpisodeProgress
from rollcast.actors.clips import ClipRecorder
from rollcast.actors.collectors.episodes import EpisodeCollector
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.messages import ActorConfig, SampleReport
from rollcast.actors.watchdog import watchdog
from rollcast.core.errors import InputError, RunError, explain
from rollcast.core.paths import DEEPEST
from rollcast.core.records import UNKNOWN, Array
from rollcast.core.seeding import generator_state
from rollcast.envs.headless import prepare_rendering
from rollcast.usercode import Portable

Start = tuple[int | None, dict[str, Any] | None]  # a seed, and options


class StepResult(NamedTuple):
    observations: Array
    rewards: list[float]
    ends: list[EpisodeEnd]
    finals: dict[int, Any]  # by row: the last observation of an episode that was reset away in this step
    infos: bytes  # a pickle of one dict for each row, and of the last ones that go with `finals`


class VectorActor:
    """Slot s of a batch of B plays the episodes s, s + B, s + 2B and so on."""

    def __init__(self, config: ActorConfig) -> None:
        prepare_rendering()
        self._config = config
        self._slots: SingleEnvBatch

    def guard(self, crash_log: Path) -> None:
        watchdog.start(self._config.settings.actors.hang_timeout, crash_log)

    def open(self, spec: GroupSpec, first: int, episodes: list[int], steps: int) -> dict[str, Any]:
        """Build the slots from `first` on, whose next episodes are these. Gives the environment's metadata."""
        group, settings = replace(spec.group, width=len(episodes)), self._config.settings
        self._first, self._next, self._width = first, list(episodes), spec.group.width
        slots = self._slots = SingleEnvBatch(replace(spec, group=group), render=True)
        for row in range(group.width):
            env = slots.env(row, first + row)
            if (env.observation_space, env.action_space) != (slots.env(0).observation_space, slots.env(0).action_space):
                raise InputError(f"Environments {first} and {first + row} have different spaces. Make them alike.")
        slots.global_generators.seed_anew()  # all actors have imported the same file, which may have seeded them
        self._clips = (
            ClipRecorder(self._config, first, steps) if settings.videos.clip_when and not group.render_problem else None
        )
        self._scribe = EpisodeCollector(slots, self._config, audience=self._clips, width=self._width)
        self._ended: list[int] = []
        watchdog.resting = True
        watchdog.switch(True)
        return dict(slots.env(0).metadata)

    def reset(self, starts: Mapping[int, Start]) -> StepResult:
        self._ended = [row for row in self._ended if row not in starts]
        with watchdog.awake():
            for row, (seed, options) in starts.items():
                if row in self._scribe.playing:  # cut short, so not recorded
                    self._scribe.drop(row)
                self._begin(row, seed, options)
        infos: list[Any] = [info if row in starts else {} for row, info in enumerate(self._slots.infos)]
        return StepResult(self._slots.observations.copy(), [0.0] * len(infos), [], {}, _pickled((infos, {})))

    def _begin(self, row: int, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        episode, slots = self._next[row], self._slots
        try:
            state = generator_state(slots.env(row, episode).unwrapped.np_random)
            slots.start(row, seed, options, episode)
        except Exception as error:
            self._scribe.blame(episode, error)
            self._next[row] += self._width
            raise self._failure(row, "reset", error) from None
        self._scribe.begin(row, episode, episode, UNKNOWN if seed is None or seed >= 2**63 else seed, 0, state)

    def step(self, actions: Array, mode: AutoresetMode) -> StepResult:
        slots, scribe, finals, last_infos = self._slots, self._scribe, {}, {}
        with watchdog.awake():
            scribe.acted(actions, 0, {})
            began = perf_counter()
            rewards, ends = slots.step(scribe.playing, actions)
            scribe.seconds["environment"] += perf_counter() - began
            scribe.stepped(rewards, ends)
            for end in ends:
                self._next[end.row] += self._width
            for end in ends:
                if end.error:
                    raise self._failure(end.row, "step", end.error)
            due, self._ended = self._ended, [end.row for end in ends]
            if mode is AutoresetMode.SAME_STEP:
                due, self._ended = self._ended, []
                finals = {row: slots.observation_layout.split(slots.observations[row : row + 1])[0] for row in due}
                last_infos = {row: dict(slots.infos[row]) for row in due}
            for row in due:
                self._begin(row)
        return StepResult(slots.observations.copy(), rewards, ends, finals, _pickled((slots.infos, last_infos)))

    def _failure(self, row: int, doing: str, error: Exception) -> RunError:
        return RunError(f"Environment {self._first + row} failed in {doing}():\n{explain(error)}")

    def apply(self, function: Portable, arguments: Portable) -> bytes:
        """A pickle of what `function(env, argument)` gives for some rows, or of the error that it raised."""
        try:
            with watchdog.awake():
                envs = {row: self._slots.env(row, self._next[row]) for row in arguments.value}
                return bytes(
                    cloudpickle.dumps([function.value(env, arguments.value[row]) for row, env in envs.items()])
                )
        except AttributeError as error:  # callers test for it
            return pickle.dumps(AttributeError(str(error)))
        except Exception as error:
            raise RunError(f"The call failed, or its result cannot be sent:\n{explain(error)}") from None

    def render(self, args: Mapping[int, dict[str, Any]]) -> list[Array | str]:
        """For some rows, the picture, or why there is none."""
        camera, pictures = self._config.camera, list[Array | str]()
        camera = replace(camera, options=replace(camera.options, caption=False))
        for row, each in args.items():
            try:
                with watchdog.awake():
                    pictures.append(camera.frame(self._slots, row, EpisodeProgress(), **each).copy())
            except RunError as error:
                pictures.append(str(error))
        return pictures

    def report(self, last: bool) -> tuple[SampleReport, list[int]]:
        """What finished since the last report, and each row's episode in play or to come."""
        if last and self._clips:
            self._clips.finish()
        report, self._scribe.called = self._scribe.report()[0], perf_counter()
        if report.rows:
            report.rows.table["slot"] += np.int32(self._first)
        return report, list(self._next)

    def close(self) -> None:
        if hasattr(self, "_scribe"):
            self._scribe.abandon()
        if hasattr(self, "_slots"):
            self._slots.close()


def _pickled(infos: tuple[list[Any], dict[int, Any]]) -> bytes:
    try:
        return pickle.dumps(infos, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return bytes(cloudpickle.dumps(([_sendable(info) for info in infos[0]], _sendable(infos[1]))))


def _sendable(value: Any, depth: int = 0) -> Any:
    """None in place of whatever cannot leave the process."""
    if isinstance(value, dict) and depth < DEEPEST:
        return {key: _sendable(part, depth + 1) for key, part in value.items()}
    try:
        cloudpickle.dumps(value)
    except Exception:
        return None
    return value
