"""The files of --keep-observations. Short episodes share one."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces

from rollcast.actors.actions import ActionSource
from rollcast.actors.hooks import Hook
from rollcast.actors.observer import Images, Observer, with_images
from rollcast.data.records import Array, Job, ObservationFile
from rollcast.data.transitions import EpisodeArrays, KeptEpisodes, Transitions
from rollcast.envs.batch import EnvBatch
from rollcast.errors import InputError

FILE_BYTES = 2**22  # of observations, since a reader of one episode unpacks its whole file


@dataclass
class _Own:
    """What an episode has that the sampler's columns lack."""

    episode: int
    frame_rate: float | None
    images: list[Images] = field(default_factory=list)


class ObservationKeeper(Hook):
    """Makes the files from the sampler's columns.

    It is needed as a hook only for the images of --observe, and where each episode has an environment of its own.
    """

    def __init__(self, batch: EnvBatch) -> None:
        self._batch, self._observer = batch, Observer(batch)
        self._layout = self._observer.layout()
        for _, leaf in self._layout.leaves.values():
            if isinstance(leaf, spaces.Graph | spaces.Sequence | spaces.OneOf):
                raise InputError(
                    f"--keep-observations stores arrays of a fixed shape and text, not {leaf}. Leave the option out."
                )
        self.is_needed = bool(batch.group.observe or getattr(batch, "built_by_index", False))
        self._playing: dict[int, _Own] = {}  # by slot
        self._ended: dict[int, _Own] = {}  # by episode

    def begin(self, jobs: Mapping[int, Job]) -> None:
        self._playing |= {slot: _Own(episode, self._batch.frame_rate(slot)) for slot, (episode, _, _) in jobs.items()}

    def before_step(self, slots: Collection[int], actions: Array, source: ActionSource) -> None:
        for slot in slots:
            self._playing[slot].images.append(source.images.get(slot, {}))

    def after_step(self, slots: Collection[int], rewards: Array, ended: Collection[int]) -> None:
        for slot in ended:
            own = self._playing.pop(slot)
            own.images.append(self._observer.images(slot, final=True))
            self._ended[own.episode] = own

    def drop(self, slot: int) -> None:
        self._playing.pop(slot, None)

    def files(self, transitions: Transitions) -> Iterator[ObservationFile]:
        batch, table, layout = self._batch, transitions.table, self._batch.observation_layout
        ended, self._ended = self._ended, {}
        starts = np.concatenate([[0], np.cumsum(table["length"])])
        files = np.arange(len(table)) if self.is_needed else starts[1:] * layout.row_bytes // FILE_BYTES
        for rows in np.split(np.arange(len(table)), np.flatnonzero(np.diff(files)) + 1):
            first, stop = rows[0], rows[-1] + 1
            steps = slice(starts[first], starts[stop])
            own = ended.get(table["episode"][first])
            observations = layout.unboxed(transitions.observations[steps.start + first : steps.stop + stop])
            columns = self._with_images(observations, own), transitions.actions[steps], transitions.rewards[steps]
            rate = own.frame_rate if own else batch.frame_rate(next(filter(batch.is_built, table["slot"]), 0))
            successes = None if transitions.successes is None else transitions.successes[steps]
            arrays = EpisodeArrays(self._layout, batch.action_layout, *columns, rate, successes)
            episodes = table["episode"][rows]
            yield ObservationFile(episodes, KeptEpisodes(episodes, table["length"][rows], arrays).to_npz())

    def _with_images(self, observations: Array, own: _Own | None) -> Array:
        if not (own and own.images[0]):
            return observations
        layout = self._batch.observation_layout
        combined = self._layout.blank(len(observations))
        images = {name: np.stack([each[name] for each in own.images]) for name in own.images[0]}
        self._layout.put_all(combined, with_images(layout, layout.tree(observations), images))
        return combined
