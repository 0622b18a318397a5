"""Turns finished episodes into rows for the recorder, and into transitions for a consumer."""

from typing import Any

import numpy as np

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.collectors.interim_fingerprints import InterimFingerprints
from rollcast.actors.collectors.splitting import EpisodeBatch
from rollcast.actors.messages import ActorConfig
from rollcast.actors.scoring import EpisodeScorer
from rollcast.core.records import UNKNOWN, Array, Fault, Rows, Traces
from rollcast.core.transitions import Transitions

EXTRA = "extra:"  # keeps the policy's columns apart from the rest


class EpisodeReporter:
    """The base of the collectors of episodes. Actions and rewards are always kept, for replay.

    Observations are kept only if someone will read them.
    """

    def __init__(self, batch: EnvBatch, config: ActorConfig, for_consumer: bool) -> None:
        self._batch, self._worker = batch, config.worker
        self.keeps_observations = for_consumer or config.scoring.needs_whole_episodes
        self.scorer = EpisodeScorer(config.scoring, batch)
        # By episode, for those that may have no seed: the state of `np_random` before the reset.
        self.generator_states: dict[int, list[int]] = {}
        self._interim = InterimFingerprints(batch) if batch.group.seeded else None

    def _forget(self, episodes: Array) -> None:
        if self._interim:
            self._interim.remove(episodes)

    def _report(self, finished: EpisodeBatch) -> tuple[Rows, Transitions | None, list[Fault]]:
        """An episode on which the user's scoring raised is a fault."""
        if not (self._batch.group.seeded or self.generator_states):
            finished.table["seed"] = UNKNOWN  # only the policy has had it
        info = self.scorer.score(finished.table, finished.columns["rewards"])
        transitions = self._transitions(finished, info) if self.keeps_observations else None
        faults = self.scorer.apply_functions(transitions) if transitions else []
        rows = Rows(self._batch.group.number, self._worker, finished.table, self._traces(finished), info)
        return rows.without([fault.episode for fault in faults]), transitions, faults

    def _transitions(self, finished: EpisodeBatch, info: dict[int, dict[str, Any]]) -> Transitions:
        batch, observed, columns = self._batch, self._batch.observation_layout, finished.columns
        ends = np.cumsum(finished.table["length"])
        return Transitions(
            batch.group.name,
            batch.group.individual,
            finished.table,
            info,
            observed,
            batch.action_layout,
            observations=np.insert(columns["observations"], ends, observed.boxed(finished.finals), axis=0),
            actions=columns["actions"],
            rewards=columns["rewards"].astype(np.float64, copy=False),
            versions=columns["versions"],
            extras={name.removeprefix(EXTRA): column for name, column in columns.items() if name.startswith(EXTRA)},
        )

    def _traces(self, finished: EpisodeBatch) -> Traces | None:
        episodes, lengths, states = finished.table["episode"].copy(), finished.table["length"].copy(), None
        if self.generator_states:
            states = np.array([self.generator_states.pop(episode) for episode in episodes.tolist()], np.uint64)
        elif not self._batch.group.seeded:
            return None
        actions, rewards = finished.columns["actions"], _narrowed(finished.columns["rewards"])
        is_wide = actions.dtype != self._batch.action_layout.dtype  # the replay needs the type that each step had
        actions, narrow_steps = (actions, finished.columns["narrow_steps"]) if is_wide else (_narrowed(actions), None)
        fingerprints, interim = self._batch.observation_layout.fingerprints(finished.finals), {}
        if self._interim:
            self._interim.take_finals(episodes, lengths, finished.finals)
            interim = self._interim.remove(episodes)
        return Traces(episodes, lengths, actions, rewards, fingerprints, states, narrow_steps, **interim)


def _narrowed(column: Array) -> Array:
    """The column in a smaller type if that loses nothing: most rewards and discrete actions fit in a byte."""
    if column.dtype.kind in "if":
        bits = f"u{column.itemsize}"
        with np.errstate(all="ignore"):
            for dtype in (np.int8, np.float32):
                if ((narrow := column.astype(dtype)).astype(column.dtype).view(bits) == column.view(bits)).all():
                    return narrow
    return column
