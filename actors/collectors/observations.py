"""Collects each episode's observations as a file, for --keep-observations."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from gymnasium import spaces

from rollcast.actors.batches.interface import EnvBatch, EpisodeEnd
from rollcast.actors.collectors.interface import PolicyOutput
from rollcast.actors.observer import Images, Observer
from rollcast.core.episode_arrays import EpisodeArrays
from rollcast.core.errors import InputError
from rollcast.core.jobs import Job
from rollcast.core.records import Array, Rows


@dataclass
class _Steps:
    """An episode in play."""

    episode: int
    observations: list[Array] = field(default_factory=list)
    actions: list[Array] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


class ObservationCollector:
    """Holds each episode in memory until it ends. It stores what the policy sees, with the images of --observe."""

    def __init__(self, batch: EnvBatch) -> None:
        self._batch, self._observer = batch, Observer(batch)
        self._layout = self._observer.layout()
        for _, leaf in self._layout.leaves.values():
            if isinstance(leaf, spaces.Graph | spaces.Sequence | spaces.OneOf):
                raise InputError(
                    f"--keep-observations stores arrays of a fixed shape and text, not {leaf}. Leave the option out."
                )
        self._playing: dict[int, _Steps] = {}  # by slot
        self._files: dict[int, bytes] = {}  # by episode

    def begin(self, jobs: Mapping[int, Job], version: int) -> None:
        self._playing |= {slot: _Steps(job.episode) for slot, job in jobs.items()}

    def before_step(self, slots: Collection[int], output: PolicyOutput) -> None:
        for slot in slots:
            self._add_observation(slot, output.images.get(slot, {}))
            self._playing[slot].actions.append(output.actions[slot : slot + 1].copy())

    def _add_observation(self, slot: int, images: Images) -> None:
        self._playing[slot].observations.append(self._observer.as_batch(slot, images, self._layout))

    def after_step(self, slots: Collection[int], rewards: list[float], ends: list[EpisodeEnd]) -> None:
        for slot in slots:
            if slot in self._playing:
                self._playing[slot].rewards.append(rewards[slot])
        for slot, *_ in ends:
            self._add_observation(slot, self._observer.images(slot, final=True))
            steps, batch = self._playing.pop(slot), self._batch
            columns = np.concatenate(steps.observations), np.concatenate(steps.actions), np.array(steps.rewards)
            arrays = EpisodeArrays(self._layout, batch.action_layout, *columns, batch.frame_rate(slot))
            self._files[steps.episode] = arrays.to_npz()

    def drop(self, slot: int) -> None:
        self._playing.pop(slot, None)

    def attach_to(self, rows: Rows) -> Rows:
        files, self._files = self._files, {}
        return replace(rows, observations={episode: files[episode] for episode in rows.table["episode"].tolist()})
