"""Plays a recorded episode again from its seed and actions, and checks that it is the same episode."""

import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.camera import Camera, EpisodeProgress
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.video_capture import VideoCapture
from rollcast.core.errors import RunError, brief
from rollcast.core.layout import Layout, same_reward
from rollcast.core.records import Array, ReplayJob, Video

T = TypeVar("T")
MOST_REPEATED_STEPS = 2_000_000
DRIVEN = 'A replay knows nothing of set_attr, call or options for reset: give make_vec capture="live".'


class DivergedError(RunError):
    def __init__(self, what: str) -> None:
        self.finding = f"The replay differs from the episode that was played: {what}."
        super().__init__(
            f"{self.finding} If the environment is unchanged, it does "
            "not repeat from a seed. Where state survives reset(), scores suffer too: run with --capture fresh. "
            "Otherwise use --capture live."
        )


class Replayed(NamedTuple):
    observation_layout: Layout
    action_layout: Layout
    observations: Array  # (T + 1, ...)
    actions: Array  # (T, ...)


def _actions(slots: SingleEnvBatch, replay_job: ReplayJob) -> Array:
    """In the type that the environment got. A vector environment passes float64 on, whatever the space says."""
    actions, layout = replay_job.trace.actions, slots.action_layout
    if actions.shape[1:] != layout.shape:
        raise DivergedError("the action space is another")
    return actions if actions.dtype == np.float64 else actions.astype(layout.dtype)


def _isolated(use: Callable[[SingleEnvBatch], T], slots: SingleEnvBatch) -> T:
    """With every global generator seeded for the episode, and put back afterwards."""
    generators = slots.global_generators
    generators.isolate("env", [name for name, _ in generators.all()])
    with generators.watching():
        return use(slots)


def _no_video(spec: GroupSpec, replay_job: ReplayJob, error: Exception) -> Video:
    if not isinstance(error, DivergedError):
        return Video(replay_job.episode, problem=brief(error))
    problem = str(error) if spec.group.seeded else f"{error.finding} {DRIVEN}"
    return Video(replay_job.episode, problem=problem, diverged=True)


class Replayer:
    """Keeps one environment from one replay to the next, where the group allows it."""

    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._slots: SingleEnvBatch | None = None
        self._slots_key: object = None
        self._disturbed: set[str] = set()  # the constructions whose episodes are changed by rendering

    def render(self, spec: GroupSpec, replay_job: ReplayJob, camera: Camera) -> Video:
        try:
            return self._attempt(lambda slots: self._film(slots, replay_job, camera), spec, render=True)
        except Exception as error:
            return _no_video(spec, replay_job, error)

    def check(self, spec: GroupSpec, replay_job: ReplayJob) -> Video | None:
        """Replays the episode without drawing. If it diverges, gives the reason why it will have no video."""
        try:
            self._attempt(lambda slots: list(self._steps(slots, replay_job)), spec, render=True)
        except Exception as error:
            return _no_video(spec, replay_job, error)
        return None

    def observe(self, spec: GroupSpec, replay_job: ReplayJob) -> Replayed:
        def gather(slots: SingleEnvBatch) -> Replayed:
            observations = []
            for _ in self._steps(slots, replay_job):
                observations.append(slots.observations.copy())
                if slots.render:
                    slots.draw(0, False, {})
            layouts = slots.observation_layout, slots.action_layout
            return Replayed(*layouts, np.concatenate(observations), _actions(slots, replay_job))

        try:
            return self._attempt(gather, spec, render=False)
        except DivergedError as error:
            if spec.group.capture != "live":
                raise
            try:  # it was rendered as it played, which may have changed it
                return self._attempt(gather, spec, render=True)
            except Exception:
                raise error from None

    def _attempt(self, use: Callable[[SingleEnvBatch], T], spec: GroupSpec, render: bool) -> T:
        spec = spec.with_group(width=1, seeded=True)
        key = spec.group.number, spec.group.construction, render
        if self._slots and self._slots_key == key:
            try:
                return _isolated(use, self._slots)
            except DivergedError:
                pass  # state may have survived a reset: a new environment has none
        self.close()
        self._slots, self._slots_key = SingleEnvBatch(spec, render), key
        return _isolated(use, self._slots)

    def _film(self, slots: SingleEnvBatch, replay_job: ReplayJob, camera: Camera) -> Video:
        if slots.group.construction not in self._disturbed:
            try:
                return self._encode(slots, replay_job, camera, self._steps(slots, replay_job))
            except DivergedError:
                list(self._steps(slots, replay_job))  # raises, unless it was the rendering that changed the episode
                self._disturbed.add(slots.group.construction)
        return self._encode(
            slots, replay_job, camera, self._steps_from_the_start(slots, replay_job, camera.options.frame_every)
        )

    def _encode(self, slots: SingleEnvBatch, replay_job: ReplayJob, camera: Camera, steps: Iterator[int]) -> Video:
        progress, rewards = EpisodeProgress(replay_job.episode), replay_job.trace.rewards
        take: VideoCapture | None = None
        try:
            for step in steps:
                take = take or VideoCapture(camera, slots.env(0))
                if step:
                    progress.advance(float(rewards[step - 1]), slots.infos[0])
                if replay_job.maps is not None and camera.options.overlay:
                    progress.map = replay_job.maps[min(step, len(rewards) - 1)]
                if step % camera.options.frame_every == 0 or step == len(rewards):
                    take.add(lambda: camera.frame(slots, 0, progress))
                if take.problem:
                    break
            assert take
            return take.finish(replay_job.episode, progress.blank)
        finally:
            if take:
                take.discard()

    def _steps_from_the_start(self, slots: SingleEnvBatch, replay_job: ReplayJob, frame_every: int) -> Iterator[int]:
        """Like `_steps`, for where rendering changes the episode: after each frame, it is replayed up to there."""
        length = len(replay_job.trace.rewards)
        if length * length / frame_every / 2 > MOST_REPEATED_STEPS:
            raise RunError(
                f"Rendering changes the episode, so each frame needs a replay of its own, and {length:,} steps are too "
                "many for that. Render fewer with --frame-every, or run with --capture live."
            )
        steps = self._steps(slots, replay_job)
        for step in range(length + 1):
            next(steps)
            yield step
            if step % frame_every == 0 or step == length:
                steps = self._steps(slots, replay_job)
                for _ in range(step + 1):
                    next(steps)
        next(steps, None)  # the check of the last observation

    def _steps(self, slots: SingleEnvBatch, replay_job: ReplayJob) -> Iterator[int]:
        """Pauses after the reset and after each step."""
        trace, length, actions = replay_job.trace, len(replay_job.trace.rewards), _actions(slots, replay_job)
        if replay_job.seed is not None:
            slots.reset(0, replay_job.seed, replay_job.index)
        elif trace.generators is not None and trace.generators.any():
            slots.resume(0, trace.generators[0].tolist(), replay_job.index)
        else:
            raise DivergedError("it had no seed, and its random state could not be kept")
        yield 0
        for step in range(length):
            if self._stopping.is_set():
                raise RunError("The run was stopped.")
            (reward,), ends = slots.step((0,), actions[step : step + 1])
            if ends and ends[0].error:
                raise DivergedError(f"step {step} raised {brief(ends[0].error)}")
            if not same_reward(reward, float(trace.rewards[step])):
                raise DivergedError(f"step {step} gave the reward {reward}, not {trace.rewards[step]}")
            if bool(ends) != (step == length - 1):
                raise DivergedError(f"it does not end after {length} steps")
            yield step + 1
        layout = slots.observation_layout
        if not layout.alike(layout.fingerprints(slots.observations)[0], trace.fingerprints[0]):
            raise DivergedError("the last observation is another")

    def close(self) -> None:
        if self._slots:
            self._slots.close()
        self._slots = None
