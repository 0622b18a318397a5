"""Hooks: what a player tells of each step. The one for --keep-observations is here, and that for frames apart."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from gymnasium import spaces

from rollcast.actors.actions import ActionSource
from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.observer import Images, Observer
from rollcast.core.episode_arrays import EpisodeArrays
from rollcast.core.errors import InputError
from rollcast.core.jobs import Job
from rollcast.core.records import Array, Rows


class Hook:
    """It reads observations, infos and frames from the batch when it is called, since the next step overwrites them."""

    def begin(self, jobs: Mapping[int, Job]) -> None:
        """These slots have been reset for their episodes."""

    def before_step(self, slots: Collection[int], actions: Array, source: ActionSource) -> None:
        """These slots are about to step."""

    def after_step(self, slots: Collection[int], rewards: Array, ended: Collection[int]) -> None:
        """These slots have stepped. One whose step failed is not among them: it has been dropped."""

    def drop(self, slot: int) -> None:
        """The slot's episode, if it has one, will not be finished."""

    def attach_to(self, rows: Rows) -> Rows:
        """The rows of the finished episodes, with what this hook has of them."""
        return rows


@dataclass
class _Steps:
    """An episode in play."""

    episode: int
    observations: list[Array] = field(default_factory=list)
    actions: list[Array] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


class ObservationHook(Hook):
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

    def begin(self, jobs: Mapping[int, Job]) -> None:
        self._playing |= {slot: _Steps(episode) for slot, (episode, _, _) in jobs.items()}

    def before_step(self, slots: Collection[int], actions: Array, source: ActionSource) -> None:
        for slot in slots:
            self._add_observation(slot, source.images.get(slot, {}))
            self._playing[slot].actions.append(actions[slot : slot + 1].copy())

    def _add_observation(self, slot: int, images: Images) -> None:
        self._playing[slot].observations.append(self._observer.as_batch(slot, images, self._layout))

    def after_step(self, slots: Collection[int], rewards: Array, ended: Collection[int]) -> None:
        for slot in slots:
            self._playing[slot].rewards.append(rewards[slot])
        for slot in ended:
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
