"""Tries the lowest and the highest value of each varied key: can they be played, and do they change anything?"""

import contextlib
from dataclasses import replace
from typing import NamedTuple

from rollcast.actors.batches.kinds import open_batch
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.playback import Playback
from rollcast.actors.probes.short_episodes import ShortEpisodes, two_slots
from rollcast.core.errors import InputError
from rollcast.core.layout import Layout
from rollcast.core.paths import plain_values
from rollcast.core.variation import shown_value

ENDS = (0.001, 0.999)  # of a range. Its very ends are never played, and an environment may refuse them
QUICK_STEPS, LONG_STEPS = 10, 300
WHOLE_NUMBERS = "\nA range gives floats. If a key needs whole numbers, give a list, as in KEY=5,10,20."


class _Trial(NamedTuple):
    """One episode with fixed random actions."""

    episode: Playback
    last_info: str


def find_ignored_keys(spec: GroupSpec) -> tuple[str, ...]:
    """Raises InputError for a value that the environment refuses, or that changes its spaces."""
    variation, ignored = spec.group.variation, []
    for key in variation.by_key:
        count = len(variation.lists.get(key, ()))
        positions = [(place + 0.5) / count for place in (0, count // 2, count - 1)] if count else ENDS
        values = [variation.value(key, position) for position in dict.fromkeys(positions)]
        if all(_play_alike(spec, key, values, steps) for steps in (QUICK_STEPS, LONG_STEPS)):
            ignored.append(key)
    return tuple(ignored)


def _play_alike(spec: GroupSpec, key: str, values: list[object], steps: int) -> bool:
    first, *others = (_play(spec, key, value, steps) for value in values)
    return not first.episode.error and all(
        other.last_info == first.last_info and other.episode.repeats(first.episode) for other in others
    )


def _play(spec: GroupSpec, key: str, value: object, steps: int) -> _Trial:
    fixed, where = two_slots(spec.with_values_of(0, {key: value})), f"With {key}={shown_value(value)} from --vary"
    try:
        with contextlib.closing(open_batch(replace(fixed, spaces=None))) as batch, batch.global_generators.watching():
            episode = ShortEpisodes(batch, steps).play(1)
    except InputError as error:
        hint = WHOLE_NUMBERS if key in spec.group.variation.ranges else ""
        raise InputError(f"{where}: {error}{hint}") from None
    assert spec.spaces
    observed, expected = batch.observation_layout, Layout(spec.spaces[0])
    if (observed.shape, observed.dtype) != (expected.shape, expected.dtype) or batch.spaces[1] != spec.spaces[1]:
        raise InputError(
            f"{where}, the spaces are {batch.spaces}, and with other values {spec.spaces}. Varied episodes share one "
            "policy, so they need the same actions and shape of observations. Give such values as --cases."
        )
    return _Trial(episode, repr(list(plain_values(batch.infos[0], ""))))
