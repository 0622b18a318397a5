"""The episodes of a data set: read from what the run kept, or else replayed, with the images that were asked for."""

import contextlib
import heapq
import logging
import re
from collections.abc import Generator
from typing import Any

from rollcast.actors.image_sources import ImageSource, portable_source
from rollcast.core.episode_arrays import EpisodeArrays
from rollcast.core.errors import InputError, RunError
from rollcast.core.image_edits import split_edits
from rollcast.options.readers import IMAGE_NAME
from rollcast.options.settings import Settings
from rollcast.recording.ledger import Ledger
from rollcast.workflows.export.replays import replays
from rollcast.workflows.replayable import ReplayableRun

log = logging.getLogger("rollcast")
MOST_LISTED = 10
ADVICE = (
    "If the environment is unchanged, it does not repeat from a seed. --skip-diverged leaves such episodes out, and a "
    "run with --keep-observations needs no replay, except for images that its --observe did not give."
)


def named_images(picture: Any, may_import: bool) -> dict[str, Any] | None:
    """The sources of --picture by the images' names, or None if none was given."""
    choices = list(picture) if isinstance(picture, list | tuple) else [] if picture is None else [picture]
    if choices == ["none"]:
        return {}
    images: dict[str, Any] = {}
    for choice in choices:
        named = re.fullmatch(f"({IMAGE_NAME})=(.*)", choice, re.DOTALL) if isinstance(choice, str) else None
        name, source = named.groups() if named else (_default_name(choice), choice)
        ImageSource.parse(source, "--picture", may_import)
        if name in images:
            raise InputError(f"Two images would be called {name!r}. Name each one, as in --picture wrist=SOURCE.")
        images[name] = portable_source(source)
    return images or None


def _default_name(choice: Any) -> str:
    """That of the camera or the function. Not "image", which would replace a part of many observations."""
    source = split_edits(choice)[0]
    is_named = isinstance(source, str) and ":" in source and not source.startswith(("obs:", "{"))
    name = source.rpartition(":")[2] if is_named else getattr(source, "__name__", "")
    return name if name.isidentifier() else "render"


def read_episodes(
    run: ReplayableRun,
    ledger: Ledger,
    episodes: list[int],
    settings: Settings,
    images: dict[str, Any] | None,
    diverged: list[int] | None,
) -> Generator[tuple[dict[str, Any], EpisodeArrays], None, None]:
    """In order. Those that do not replay are added to `diverged`; without that list, the first is an error."""
    kept = set() if images is not None else set(filter(run.has_observations, episodes))
    stored = ((episode, run.kept_arrays(episode)) for episode in sorted(kept))
    to_replay = [episode for episode in episodes if episode not in kept]
    with contextlib.closing(replays(run, ledger, to_replay, settings, images)) as replayed:
        for episode, arrays in heapq.merge(stored, replayed, key=lambda pair: pair[0]):
            if isinstance(arrays, EpisodeArrays):
                yield ledger.row(episode) or {}, arrays
            elif diverged is None:
                raise RunError(f"Episode {episode} cannot be rebuilt. {arrays} {ADVICE}")
            else:
                diverged.append(episode)
    if diverged and len(diverged) == len(episodes):
        raise RunError(f"None of the {len(episodes):,} episodes replays. Run again with --keep-observations.")
    if diverged:
        listed = ", ".join(map(str, diverged[:MOST_LISTED])) + (" and more" if len(diverged) > MOST_LISTED else "")
        log.warning(f"Skipped {len(diverged):,} of {len(episodes):,} episodes, whose replays differ: {listed}.")
