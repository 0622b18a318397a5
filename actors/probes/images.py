"""Finds out whether an environment gives images, for videos and for --observe, and whether that changes its play."""

import contextlib
from dataclasses import replace

import numpy as np

from rollcast.actors.camera import Camera, EpisodeProgress, VideoCapture, plan_capture
from rollcast.actors.messages import ActorConfig
from rollcast.actors.observer import Images, Observer
from rollcast.actors.playback import Playback
from rollcast.actors.probes.findings import ProbeResult
from rollcast.actors.probes.short_episodes import STEPS, ShortEpisodes
from rollcast.actors.replay import MOST_REPEATED_STEPS
from rollcast.actors.states import StateRecording, load_states, spec_for_replay
from rollcast.data.groups import StateUse
from rollcast.data.records import Array
from rollcast.envs.batch import EnvBatch
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.kinds import open_batch
from rollcast.errors import InputError, RunError, brief, explain
from rollcast.media.frames import alike, is_blank

SECONDS = 0.2  # of rendering, to see whether it changes an episode
NOT_REPLAYABLE = ("unrepeatable", "copies", "one copy")
RENDERING_CHANGES = "rendering changes the episode"
ACCEPT = "For the results and videos of a loop that renders, give --capture live."
SEED, LEAST_STEPS, SKIPPING_SECONDS = 1, 3, 0.3
STATE_SEEDS = (1, 2)
EVERY_STEP = (
    "In {env}, rendering changes the episode or the next frames. So that leaving frames out changes nothing, the "
    "images of --observe are rendered at every step, which is slower."
)
IMAGES_LEAK = "the images of --observe show some of the last episode, so each episode gets a new environment"
BLANK = "In {env}, the image {name!r} of --observe is blank. Look at it in a video, with the same source as --picture."


def time_frame(found: ProbeResult, batch: EnvBatch, seed: int, camera: Camera) -> ProbeResult:
    """Adds the seconds that a video takes for each step, or the reason why there will be no frames."""
    try:
        batch.reset(0, seed, 0)
    except Exception:
        return found  # the run's own episodes will tell
    capture, progress = VideoCapture(camera, batch, 0), EpisodeProgress()
    capture.add(lambda: camera.frame(batch, 0, progress))
    first = capture.seconds
    capture.add(lambda: camera.frame(batch, 0, progress))
    if problem := capture.finish().problem:
        return _without_videos(found, batch, problem)
    return found.with_traits(frame_seconds=(capture.seconds - first) / camera.options.frame_every)


def _without_videos(found: ProbeResult, batch: EnvBatch, problem: str) -> ProbeResult:
    warning = f"There will be no videos of {batch.group.env}. {problem} To ask for none, give --best 0."
    return found.with_traits(render_problem=problem).with_note(warning)


def probe_rendering(
    found: ProbeResult, episodes: ShortEpisodes, config: ActorConfig, seed: int, expected: Playback
) -> ProbeResult:
    """`expected` is the seed's episode in a copy that was not built to render."""
    batch, camera, frame_every = episodes.batch, config.camera, config.settings.frames.frame_every
    try:
        with batch.global_generators.watching():
            replays = episodes.same([episodes.play(seed)], [expected])
            found = time_frame(found, batch, seed, camera)
            if not found.traits.frame_seconds:
                return found
            episodes.steps = int(np.clip(SECONDS / found.traits.frame_seconds / frame_every, 2, episodes.steps))
            progress = EpisodeProgress()
            rendered = episodes.play(seed, lambda: camera.frame(batch, 0, progress))
            afterwards = episodes.play(seed)
    except Exception as error:
        return _without_videos(found, batch, brief(error))
    start = expected.first_steps(episodes.steps)
    replays = replays and episodes.same([afterwards], [start])
    disturbs = not episodes.same([rendered], [afterwards])
    if found.traits.caveat in NOT_REPLAYABLE or (replays and not disturbs):
        return found
    cause = RENDERING_CHANGES if disturbs else "a copy that was built to render plays differently"
    # A replay can undo each frame's effect by starting again, if the episodes are short enough for that.
    is_short = (found.traits.step_limit or 0) ** 2 / frame_every / 2 <= MOST_REPEATED_STEPS
    if replays and is_short and not found.traits.replay_problem:
        found = replace(found, reason=f"{RENDERING_CHANGES}, so each frame gets a replay of its own")
    elif config.settings.videos.capture == "auto" and found.seeded:
        return _without_videos(found, batch, f"{cause.capitalize()}, so videos would change the results. {ACCEPT}")
    else:
        found = found.without_replay(RENDERING_CHANGES)
    plan = plan_capture(replace(batch.group, traits=found.traits), config.settings.videos)
    if plan.records_live or plan.records_clips:
        return found.with_warning(f"In {batch.group.env}, {cause}: a run without videos may give other results.")
    return found


def try_states(spec: GroupSpec, camera: Camera) -> StateUse:
    """Whether another copy, with the states of a few short episodes loaded into it, draws them as they looked."""
    spec, is_seeded = spec_for_replay(spec), spec.group.seeded
    slot = spec.group.width - 1
    try:
        with contextlib.closing(open_batch(spec, True)) as batch, batch.global_generators.watching():
            played = [_states_and_last_frame(batch, slot, camera, seed) for seed in STATE_SEEDS]
        with contextlib.closing(open_batch(spec, True)) as batch, batch.global_generators.watching():
            for seed, (states, expected) in zip(STATE_SEEDS, played, strict=True):
                batch.reset(slot, seed if is_seeded else 0, 0)  # as for a video
                progress = EpisodeProgress()
                frames = [camera.frame(batch, slot, progress) for _ in load_states(batch, slot, states, progress)]
                if not alike(frames[-1], expected):
                    return ""
            return "whole" if batch.shows_only_its_state(slot) else "checked"
    except Exception:  # live capture needs none of this
        return ""


def _states_and_last_frame(batch: EnvBatch, slot: int, camera: Camera, seed: int) -> tuple[bytes, Array]:
    width, progress = batch.group.width, EpisodeProgress()
    batch.reset(slot, seed, 0)
    batch.reset_camera(slot)
    recording = StateRecording(batch, slot)
    with contextlib.ExitStack() as stack:
        stack.callback(recording.discard)
        for action in batch.action_layout.random(STEPS, seed):
            recording.add(progress)
            if recording.problem:
                raise RunError(recording.problem)
            frame = camera.frame(batch, slot, progress).copy()
            rewards, ends = batch.step(np.arange(width) == slot, np.stack([action] * width))
            if ends:
                break
            progress.advance(float(rewards[slot]), batch.infos[slot])
        return recording.packed(), frame


def probe_observing(found: ProbeResult, episodes: ShortEpisodes, thorough: bool) -> ProbeResult:
    """Raises InputError for a source that gives no image."""
    batch = episodes.batch
    observer = Observer(batch, batch.group.observe)
    try:
        with batch.global_generators.watching():
            images = _first_images(episodes, observer)
            observer.layout()
            found = found.with_traits(observed_shapes=observer.shapes)
            for name in (name for name, image in images.items() if is_blank(image)):
                found = found.with_warning(BLANK.format(env=batch.group.env, name=name))
            can_repeat = batch.seeds_each_slot and found.traits.caveat not in NOT_REPLAYABLE
            can_repeat = can_repeat and not found.traits.order
            if thorough and can_repeat and not found.traits.fresh and _shows_the_last_episode(episodes, observer):
                found, batch.group = found.with_traits(fresh=True), batch.group.with_traits(fresh=True)
                found = replace(found, reason=IMAGES_LEAK)
            if thorough and can_repeat and _skipping_matters(episodes, observer):
                return found.with_traits(observes_every_step=True).with_note(EVERY_STEP.format(env=batch.group.env))
    except RunError as error:
        raise InputError(f"--observe gets no image from {batch.group.env}. {error}") from None
    return found


def _first_images(episodes: ShortEpisodes, observer: Observer) -> Images:
    errors = []
    for seed in range(SEED, SEED + LEAST_STEPS):  # one episode's failure is the run's to report
        try:
            episodes.batch.reset(0, seed, 0)
        except Exception as error:
            errors.append(error)
        else:
            return observer.images(0)
    raise RunError(f"Its reset() fails:\n{explain(errors[0])}")


def _same_images(first: Images, second: Images) -> bool:
    return all(name in second and alike(image, second[name]) for name, image in first.items())


def _shows_the_last_episode(episodes: ShortEpisodes, observer: Observer) -> bool:
    """Whether an episode's first images differ between a used copy and a new one. PushT draws its last action."""

    def first_images(in_a_new_copy: bool) -> Images:
        if in_a_new_copy:
            episodes.close()
        episodes.batch.reset(0, SEED, 0)
        return observer.images(0)

    try:
        new = first_images(in_a_new_copy=True)
        episodes.play(SEED + 1)
        return not _same_images(first_images(False), new) and _same_images(first_images(True), new)
    except Exception:  # the run's own episodes will tell
        return False


def _skipping_matters(episodes: ShortEpisodes, observer: Observer) -> bool:
    _first_images(episodes, observer)
    observer.seconds = 0
    observer.images(0)  # the first frame was slower
    episodes.steps = int(np.clip(SKIPPING_SECONDS / max(observer.seconds, 1e-9), LEAST_STEPS, episodes.steps))

    def play(at_every_step: bool) -> tuple[Playback, Images]:
        observer.keeps_draws = at_every_step
        played = episodes.play(SEED, lambda: at_every_step and observer.images(0))
        return played, {} if played.error else observer.images(0)

    def same(first: tuple[Playback, Images], second: tuple[Playback, Images]) -> bool:
        return episodes.same([first[0]], [second[0]]) and _same_images(first[1], second[1])

    skipping = play(False)
    repeats = same(play(False), skipping)  # otherwise a difference would be by chance
    return repeats and not same(play(True), skipping)
