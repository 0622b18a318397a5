"""Finds out whether an environment renders, how fast, and whether rendering changes its episodes."""

from dataclasses import replace

import numpy as np

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.camera import Camera, EpisodeProgress
from rollcast.actors.capture import plan_capture
from rollcast.actors.messages import ActorConfig
from rollcast.actors.playback import Playback
from rollcast.actors.probes.results import ProbeResult
from rollcast.actors.probes.short_episodes import ShortEpisodes
from rollcast.actors.replay import MOST_REPEATED_STEPS
from rollcast.actors.video_capture import VideoCapture
from rollcast.core.errors import brief

SECONDS = 0.2  # of rendering, to see whether it changes an episode
NOT_REPLAYABLE = ("unrepeatable", "copies", "one copy")
RENDERING_CHANGES = "rendering changes the episode"
ACCEPT = "For the results and videos of a loop that renders, give --capture live."


def time_frame(found: ProbeResult, batch: EnvBatch, seed: int, camera: Camera) -> ProbeResult:
    """Adds the seconds that a video takes for each step, or the reason why there will be no frames."""
    try:
        batch.reset(0, seed, 0)
    except Exception:
        return found  # the run's own episodes will tell
    capture = VideoCapture(camera, batch, 0)
    capture.add(lambda: camera.frame(batch, 0, EpisodeProgress()))
    first = capture.seconds
    capture.add(lambda: camera.frame(batch, 0, EpisodeProgress()))
    if problem := capture.finish().problem:
        return _without_videos(found, batch, problem)
    return found.with_traits(frame_seconds=(capture.seconds - first) / camera.options.frame_every)


def _without_videos(found: ProbeResult, batch: EnvBatch, problem: str) -> ProbeResult:
    warning = f"There will be no videos of {batch.group.env} (--best 0 asks for none). {problem}"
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
            rendered = episodes.play(seed, lambda: camera.frame(batch, 0, EpisodeProgress()))
            afterwards = episodes.play(seed)
    except Exception as error:
        return _without_videos(found, batch, brief(error))
    start = expected.first_steps(episodes.steps)
    replays, disturbs = replays and episodes.same([afterwards], [start]), not episodes.same([rendered], [afterwards])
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
