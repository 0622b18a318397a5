"""Finds out whether an environment renders, how fast, and whether rendering changes its episodes."""

from typing import NamedTuple

import numpy as np

from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.camera import Camera, EpisodeProgress
from rollcast.actors.probes.short_episodes import ShortEpisodes, Trace
from rollcast.actors.video_capture import VideoCapture
from rollcast.core.errors import brief

SECONDS = 0.2  # of rendering, to see whether it changes an episode


class Rendering(NamedTuple):
    frame_seconds: float = 0.0  # to render and encode one frame
    problem: str = ""  # what stops frames from being made
    disturbs: bool = False  # drawing a frame changes the rest of the episode
    replays: bool = True  # a copy that renders can still play the episodes of one that does not


def time_frame(slots: SingleEnvBatch, seed: int, camera: Camera) -> Rendering:
    try:
        slots.reset(0, seed, 0)
    except Exception:
        return Rendering()  # the run's own episodes will tell
    take = VideoCapture(camera, slots.env(0))
    take.add(lambda: camera.frame(slots, 0, EpisodeProgress()))
    first = take.seconds
    take.add(lambda: camera.frame(slots, 0, EpisodeProgress()))
    problem = take.finish().problem
    return Rendering(0.0 if problem else take.seconds - first, problem)


def try_rendering(episodes: ShortEpisodes, camera: Camera, seed: int, expected: Trace) -> Rendering:
    """`expected` is the seed's episode in a copy that was not built to render."""
    slots = episodes.slots
    try:
        with slots.global_generators.watching():
            replays = episodes.same([episodes.play(seed)], [expected])
            found = time_frame(slots, seed, camera)
            if not found.frame_seconds:
                return found
            episodes.steps = int(np.clip(SECONDS / found.frame_seconds, 2, episodes.steps))
            rendered = episodes.play(seed, lambda: camera.frame(slots, 0, EpisodeProgress()))
            afterwards = episodes.play(seed)
    except Exception as error:
        return Rendering(problem=brief(error))
    start = Trace(expected.rewards[: episodes.steps], expected.fingerprints[: episodes.steps + 1], [])
    replays = replays and episodes.same([afterwards], [start])
    return found._replace(disturbs=not episodes.same([rendered], [afterwards]), replays=replays)
