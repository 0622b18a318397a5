"""Plays a recorded episode again from its seed and actions, and checks that it is the same episode."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from rollcast.actors.camera import Camera, EpisodeProgress, record_video
from rollcast.actors.observer import Observer
from rollcast.actors.playback import Difference, Playback, find_difference, play_actions
from rollcast.actors.scoring import EpisodeScorer, ScoringConfig
from rollcast.actors.states import check_last_image, load_states, spec_for_replay
from rollcast.data.records import ALL_STEPS, Array, Earlier, ErrorRow, ReplayJob, StatesJob, Video
from rollcast.data.success import SuccessRule
from rollcast.data.transitions import EpisodeArrays
from rollcast.envs.batch import EnvBatch
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.kinds import open_batch
from rollcast.envs.single_batch import SingleEnvBatch
from rollcast.errors import InputError, RunError, brief
from rollcast.media.frames import alike

T = TypeVar("T")
UNREPEATABLE = "Two replays here differ from each other too, so the environment does not repeat from a seed."
MOST_REPEATED_STEPS = 2_000_000
BeforeStep = Callable[[int], None]
LIVE_ADVICE = "This run captured its videos as it played, so it has only those. Leave out the video options for one."
CALLER_ADVICE = 'A replay does not repeat set_attr, call or options for reset: give make_vec capture="live".'


class DivergedError(RunError):
    """A replay was not the episode that had been played."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.finding = f"The replay differs from the episode that was played: {what}."
        super().__init__(
            f"{self.finding} If the environment is unchanged, it does "
            "not repeat from a seed. Where state survives reset(), scores suffer too: run with --capture fresh. "
            "Otherwise use --capture live."
        )


def _actions(batch: EnvBatch, job: ReplayJob) -> Array:
    """The actions in the type that the environment got. `make_vec` passes float64 on, whatever the space says."""
    actions, layout = job.trace.actions, batch.action_layout
    if actions.shape[1:] != layout.shape:
        raise DivergedError(f"the actions have the shape {actions.shape[1:]}, but the environment takes {layout.shape}")
    return actions if actions.dtype == layout.wide_dtype else actions.astype(layout.dtype)


def _arrays(
    batch: EnvBatch, job: ReplayJob, sources: Mapping[str, object], rule: SuccessRule | None, steps: Iterator[int]
) -> EpisodeArrays:
    observer = Observer(batch, sources, "--picture")
    layout = batch.observation_layout
    rewards = job.trace.rewards
    observations, successes = [], []
    scorer = EpisodeScorer(ScoringConfig(success_rule=rule), batch) if rule and rule.keys else None
    for step in steps:
        if scorer and step:
            scorer.after_step([0])
            successes.append(scorer.step_successes([0])[0])
        images = observer.images(0, final=step == len(rewards))
        if images and not step:
            layout = observer.layout()
        observations.append(observer.as_batch(0, images, layout))
    columns = np.concatenate(observations), _actions(batch, job), rewards.astype(np.float64), batch.frame_rate(0)
    return EpisodeArrays(layout, batch.action_layout, *columns, np.array(successes) if scorer else None)


def _with_a_frame(
    batch: EnvBatch, job: ReplayJob, steps: Iterator[int], frame_every: int, progress: EpisodeProgress
) -> Iterator[None]:
    """Pauses at those of a replay's steps that its video shows, and brings `progress` up to each."""
    rewards = job.trace.rewards
    for step in steps:
        if step:
            progress.advance(float(rewards[step - 1]), batch.infos[0])
        if not batch.shows_next_episode(0) if step == len(rewards) else step % frame_every == 0:
            yield


def isolated(use: Callable[[EnvBatch], T], batch: EnvBatch) -> T:
    """Calls `use` with every global generator seeded for the episode, and restores them afterwards."""
    batch.global_generators.isolate_all("env")
    with batch.global_generators.watching():
        return use(batch)


def _render_as_captured(batch: EnvBatch, step: int) -> None:
    with batch.while_rendering(0):
        batch.render(0, False, {})


def _for_video(spec: GroupSpec, job: ReplayJob) -> ReplayJob:
    """Running statistics change the observations, but not what happens."""
    return replace(job, checks_observations=False, earlier=()) if spec.group.traits.order == "statistics" else job


def _no_video(spec: GroupSpec, job: ReplayJob | StatesJob, error: Exception) -> Video:
    if not isinstance(error, DivergedError):
        return Video(job.episode, problem=brief(error), bad_input=isinstance(error, InputError))
    advice = LIVE_ADVICE if spec.group.captures_as_it_plays else "" if spec.group.seeded else CALLER_ADVICE
    problem = f"{error.finding} {advice}" if advice else str(error)
    return Video(job.episode, problem=problem, diverged=True)


class Replayer:
    """Replays episodes. It keeps one environment from one replay to the next, where the group allows it."""

    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._batch: EnvBatch | None = None
        self._batch_key: object = None
        self._disturbed: set[int] = set()  # the groups whose episodes are changed by rendering
        self._shows_traces: dict[int, bool] = {}  # by group: whether a used copy draws something of its last episode

    def render(self, spec: GroupSpec, job: ReplayJob | StatesJob, camera: Camera, part: range = ALL_STEPS) -> Video:
        """Only the frames of the steps in `part`. The whole episode is replayed and checked in any case."""
        job = _for_video(spec, job) if isinstance(job, ReplayJob) else job
        use = partial(self._render_video, job=job, camera=camera, part=part)
        try:
            if isinstance(job, StatesJob):  # the probe has compared such frames with those that were played
                return self._attempt(use, spec, render=True)
            return self._attempt_drawing(use, spec, job, lambda batch: [camera.lone_image(batch, 0)])
        except Exception as error:
            return _no_video(spec, job, error)

    def check(self, spec: GroupSpec, job: ReplayJob) -> Video | None:
        """Replays the episode without drawing. If it diverges, gives the reason why it will have no video."""
        try:
            self._attempt(lambda batch: list(self._steps(batch, _for_video(spec, job))), spec, render=True)
        except Exception as error:
            return _no_video(spec, job, error)
        return None

    def observe(
        self, spec: GroupSpec, job: ReplayJob, sources: Mapping[str, object] = {}, rule: SuccessRule | None = None
    ) -> EpisodeArrays:
        """`sources` give the images to add to each observation, by name. With a `rule`, each step's success is read."""

        def gather(batch: EnvBatch) -> EpisodeArrays:
            return _arrays(batch, job, sources, rule, self._steps(batch, job, renders_observed=not sources))

        def gather_with_pictures(batch: EnvBatch) -> EpisodeArrays:
            return self._with_frames(batch, job, partial(_arrays, batch, job, sources, rule), frame_every=1)

        def pictures(batch: EnvBatch) -> list[Array]:
            return [image.copy() for image in Observer(batch, sources, "--picture").images(0).values()]

        def gather_as_captured(batch: EnvBatch) -> EpisodeArrays:
            steps = self._steps(batch, job, before_step=partial(_render_as_captured, batch))
            return _arrays(batch, job, sources, rule, steps)

        try:
            if sources and sources != spec.group.observe:
                return self._attempt_drawing(gather_with_pictures, spec, job, pictures)
            return self._attempt(gather, spec, render=bool(sources))
        except DivergedError as error:
            if spec.group.capture != "live":
                raise
            try:  # it was rendered as it played, which may have changed it
                return self._attempt(gather_as_captured, spec, render=True)
            except Exception:
                raise error from None

    def _attempt_drawing(
        self, use: Callable[[EnvBatch], T], spec: GroupSpec, job: ReplayJob, draw: Callable[[EnvBatch], list[Array]]
    ) -> T:
        """In a copy that shows nothing of an earlier episode. PushT draws its last action, even after a reset."""
        group = spec.group
        if job.seed is None or group.traits.order or group.traits.fresh:
            return self._attempt(use, spec, render=True)

        def first_images(batch: EnvBatch) -> list[Array]:
            next(self._steps(batch, job))
            return draw(batch)

        def use_and_compare(batch: EnvBatch) -> T:
            before, result = first_images(batch), use(batch)
            self._shows_traces[group.number] = not all(map(alike, before, first_images(batch)))
            return result

        if group.number not in self._shows_traces:
            self.close()
            try:
                return self._attempt(use_and_compare, spec, render=True)
            except DivergedError:  # perhaps from the reset for the first images, so only untouched copies are used
                self._shows_traces[group.number] = True
        if self._shows_traces[group.number]:
            self.close()
        return self._attempt(use, spec, render=True)

    def verify(self, spec: GroupSpec, job: ReplayJob, scoring: ScoringConfig) -> Difference | None:
        """An episode that differs is replayed in a new environment too, which shows whether replays repeat at all."""

        def replay(as_captured: bool = False) -> Playback:
            def play(batch: EnvBatch) -> Playback:
                return self.measure(batch, job, scoring, partial(_render_as_captured, batch) if as_captured else None)

            return self._attempt(play, spec, render=as_captured)

        if not find_difference(job, first := replay()):
            return None
        self.close()
        if not (difference := find_difference(job, second := replay())):
            return None
        if spec.group.capture == "live" and not spec.group.traits.render_problem:  # rendering may have changed it
            with contextlib.suppress(Exception):  # this machine may be unable to render
                if not find_difference(job, replay(as_captured=True)):
                    return None
        return difference if first.repeats(second) else replace(difference, cause="unrepeatable", evidence=UNREPEATABLE)

    def measure(
        self,
        batch: EnvBatch,
        job: ReplayJob,
        scoring: ScoringConfig,
        before_step: BeforeStep | None = None,
        caller_observes: bool = False,
        every_step: bool = False,
    ) -> Playback:
        """Replays an episode to its end in the caller's own batch. With `caller_observes`, that renders --observe."""
        playback = Playback.stored(job, batch.observation_layout).partner(every_step)
        return isolated(
            lambda batch: self._play_to_the_end(batch, job, scoring, playback, not caller_observes, before_step), batch
        )

    def catch_up(self, batch: EnvBatch, earlier: Earlier) -> None:
        """Brings the one copy of a run in order to where it was after these episodes. Raises DivergedError."""
        isolated(lambda batch: self._play_earlier(batch, earlier), batch)

    def _play_earlier(self, batch: EnvBatch, earlier: Earlier) -> None:
        if batch.episodes_begun > len(earlier):
            batch.close()
        for each in earlier[batch.episodes_begun :]:
            if isinstance(each, ErrorRow):  # its actions are lost. The next episode's replay shows if that matters
                with contextlib.suppress(Exception):
                    batch.reset(0, each.seed or 0, each.index)
                continue
            try:
                deque(self._steps(batch, each), maxlen=0)
            except DivergedError as error:
                raise DivergedError(f"in the earlier episode {each.episode}, {error.what}") from None

    def _play_to_the_end(
        self,
        batch: EnvBatch,
        job: ReplayJob,
        scoring: ScoringConfig,
        playback: Playback,
        renders_observed: bool,
        before_step: BeforeStep | None,
    ) -> Playback:
        """An environment that cannot be built is bad input. One that fails in `reset` has changed."""
        scorer = EpisodeScorer(ScoringConfig(success_rule=scoring.success_rule), batch)
        try:
            steps = self._play(batch, job, playback, renders_observed, before_step)
        except InputError:
            raise
        except Exception as error:
            return replace(playback, error=RunError(error.what) if isinstance(error, DivergedError) else error)
        for _ in steps:
            if playback.error:
                return playback
            scorer.after_step([0])
        if scoring.success_rule.keys:  # success is read only where `info` decides it
            scorer.end([0], [job.episode])
            playback.success = scorer.success_of(job.episode)
        return playback

    def package_versions(self, spec: GroupSpec) -> dict[str, str]:
        return self._attempt(lambda batch: batch.package_versions(), spec, render=False)

    def _attempt(self, use: Callable[[EnvBatch], T], spec: GroupSpec, render: bool) -> T:
        spec, key = spec_for_replay(spec), (spec.group.number, render)
        if self._batch and self._batch_key == key:
            try:
                return isolated(use, self._batch)
            except DivergedError:
                pass  # state may have survived a reset: a new environment has none
        self.close()
        self._batch, self._batch_key = open_batch(spec, render), key
        return isolated(use, self._batch)

    def _render_video(self, batch: EnvBatch, job: ReplayJob | StatesJob, camera: Camera, part: range) -> Video:
        slot = job.slot % batch.group.width if isinstance(job, StatesJob) else 0

        def record(states: Callable[[EpisodeProgress], Iterator[None]]) -> Video:
            progress = EpisodeProgress(job.episode, job.index, job.success)
            maps = job.maps if camera.options.overlay else None
            return record_video(batch, slot, camera, progress, states(progress), maps, part)

        if isinstance(job, StatesJob):
            check_last_image(batch, slot, job, camera)
            batch.reset(slot, job.seed or 0, job.index)
            return record(lambda progress: self._until_stopped(load_states(batch, slot, job.states, progress)))
        every = camera.options.frame_every
        return self._with_frames(
            batch, job, lambda steps: record(partial(_with_a_frame, batch, job, steps, every)), every
        )

    def _until_stopped(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if self._stopping.is_set():
                raise RunError("The run was stopped.")
            yield item

    def _with_frames(self, batch: EnvBatch, job: ReplayJob, use: Callable[[Iterator[int]], T], frame_every: int) -> T:
        """Gives the episode's steps to a function that renders them, in a way that leaves the episode as it was."""
        if batch.group.number not in self._disturbed:
            try:
                return use(self._steps(batch, job))
            except DivergedError:
                list(self._steps(batch, job))  # raises, unless it was the rendering that changed the episode
                self._disturbed.add(batch.group.number)
        return use(self._steps_from_the_start(batch, job, frame_every))

    def _steps_from_the_start(self, batch: EnvBatch, job: ReplayJob, frame_every: int) -> Iterator[int]:
        """Like `_steps`, for where rendering changes the episode: after each frame, it is replayed up to there."""
        length = len(job.trace.rewards)
        earlier_steps = sum(len(each.trace.rewards) for each in job.earlier or () if isinstance(each, ReplayJob))
        if (length / 2 + earlier_steps) * length / frame_every > MOST_REPEATED_STEPS:
            raise RunError(
                f"Rendering changes the episode, so each frame needs a replay of its own, and {length:,} steps are too "
                "many for that. Render fewer with --frame-every, or run with --capture live."
            )
        steps = self._steps(batch, job)
        for step in range(length + 1):
            next(steps)
            yield step
            if step % frame_every == 0 or step == length:
                steps = self._steps(batch, job)
                for _ in range(step + 1):
                    next(steps)

    def _steps(
        self, batch: EnvBatch, job: ReplayJob, renders_observed: bool = True, before_step: BeforeStep | None = None
    ) -> Iterator[int]:
        """Pauses after the reset and after each step. Without `renders_observed`, the caller renders --observe."""
        expected = Playback.stored(job, batch.observation_layout)
        steps = self._play(batch, job, found := expected.partner(), renders_observed, before_step)
        yield 0
        for step, _ in enumerate(steps, 1):
            if not found.keeps_to(expected) and (difference := find_difference(job, found)):
                raise DivergedError(f"at step {difference.step} {difference.detail}")
            yield step

    def _play(
        self,
        batch: EnvBatch,
        job: ReplayJob,
        playback: Playback,
        renders_observed: bool = True,
        before_step: BeforeStep | None = None,
    ) -> Iterator[object]:
        """Resets at once. Each item then takes a step, with no check, until the episode or its actions end."""
        trace, stored = job.trace, _actions(batch, job)
        if job.earlier is not None:
            self._play_earlier(batch, job.earlier)
        if job.seed is not None:
            batch.reset(0, job.seed, job.index)
        elif trace.generators is not None and trace.generators.any() and isinstance(batch, SingleEnvBatch):
            batch.reset_from_generator(0, trace.generators[0].tolist(), job.index)
        else:
            raise DivergedError("it had no seed, and its random state could not be kept")
        observer = Observer(batch) if renders_observed and batch.group.traits.observes_every_step else None

        def actions() -> Iterator[Array]:
            for step in self._until_stopped(range(len(stored))):
                if observer:  # as when it was played, since that changed the episode
                    observer.images(0)
                if before_step:
                    before_step(step)
                if job.reseeding and job.reseeding.step == step:
                    batch.reseed(0, job.reseeding.seed)
                is_narrow = trace.narrow_steps is not None and trace.narrow_steps[step]
                yield stored[step : step + 1].astype(batch.action_layout.dtype if is_narrow else stored.dtype)

        return play_actions(batch, {0: playback}, actions())

    def close(self) -> None:
        if self._batch:
            self._batch.close()
        self._batch = None
