"""Finds the shapes of the images of --observe, and whether frames can be left out without changing anything."""

import numpy as np

from rollcast.actors.observer import Images, Observer
from rollcast.actors.probes.rendering import NOT_REPLAYABLE
from rollcast.actors.probes.results import ProbeResult
from rollcast.actors.probes.short_episodes import ProbeEpisode, ShortEpisodes
from rollcast.core.errors import InputError, RunError, explain
from rollcast.core.layout import PIXEL_NOISE
from rollcast.media.frames import is_blank

SEED, LEAST_STEPS, SECONDS = 1, 3, 0.3
EVERY_STEP = (
    "In {env}, rendering changes the episode or the next frames. So that leaving frames out changes nothing, the "
    "images of --observe are rendered at every step, which is slower."
)
BLANK = "In {env}, the image {name!r} of --observe is blank. Look at it in a video, with the same source as --picture."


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
            if thorough and can_repeat and _skipping_matters(episodes, observer):
                return found.with_traits(observes_every_step=True).with_warning(EVERY_STEP.format(env=batch.group.env))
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


def _skipping_matters(episodes: ShortEpisodes, observer: Observer) -> bool:
    observer.seconds = 0
    observer.images(0)  # the first frame was slower
    episodes.steps = int(np.clip(SECONDS / max(observer.seconds, 1e-9), LEAST_STEPS, episodes.steps))

    def play(at_every_step: bool) -> tuple[ProbeEpisode, Images]:
        observer.keeps_draws = at_every_step
        played = episodes.play(SEED, (lambda: observer.images(0)) if at_every_step else None)
        return played, {} if played.errors else observer.images(0)

    def same(first: tuple[ProbeEpisode, Images], second: tuple[ProbeEpisode, Images]) -> bool:
        differences = (np.abs(image.astype(int) - second[1].get(name, 0)) for name, image in first[1].items())
        return episodes.same([first[0]], [second[0]]) and all(each.max() <= 2 * PIXEL_NOISE for each in differences)

    skipping = play(False)
    repeats = same(play(False), skipping)  # otherwise a difference would be by chance
    return repeats and not same(play(True), skipping)
