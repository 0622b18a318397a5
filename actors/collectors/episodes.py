"""Collects steps into whole episodes: rows for the recorder, and transitions for a consumer."""

from collections.abc import Collection
from typing import Any

import numpy as np

from rollcast.actors.batches.interface import EnvBatch, EpisodeEnd
from rollcast.actors.collectors.interface import PolicyOutput
from rollcast.actors.collectors.interim_fingerprints import InterimFingerprints
from rollcast.actors.collectors.step_buffer import EpisodeBatch, StepBuffer
from rollcast.actors.messages import ActorConfig
from rollcast.actors.scoring import EpisodeScorer
from rollcast.core.jobs import Job
from rollcast.core.records import Array, Fault, Rows, Traces
from rollcast.core.transitions import Transitions

EXTRA = "extra:"  # keeps the policy's columns apart from the rest


class EpisodeCollector:
    """Always keeps actions and rewards, for replay. It keeps observations only if someone will read them."""

    def __init__(self, batch: EnvBatch, config: ActorConfig, for_consumer: bool) -> None:
        self._batch, self._config = batch, config
        self.keeps_observations = for_consumer or config.scoring.needs_whole_episodes
        self.buffer, self._scorer = StepBuffer(batch.group.width), EpisodeScorer(config.scoring, batch)
        # By episode, for those that may have no seed: the state of `np_random` before the reset.
        self.generator_states: dict[int, list[int]] = {}
        self._interim = InterimFingerprints(batch) if batch.group.seeded else None
        self._version = 0
        self._waiting: Collection[int] = ()

    def begin(self, slot: int, job: Job, version: int) -> None:
        self.buffer.begin(slot, job, version)
        if self._interim:
            self._interim.begin(slot, job, self.buffer.batch_steps)
        if self._scorer.reads_every_episode:
            self._scorer.begin(slot)

    def before_step(self, slots: Collection[int], output: PolicyOutput) -> None:
        buffer, self._version, self._waiting = self.buffer, output.version, output.waiting
        buffer.write("actions", output.actions)
        if self.generator_states:  # the caller acts, and may give float64 at some steps only
            buffer.write("narrow_steps", output.actions.dtype == self._batch.action_layout.dtype)
        if self.keeps_observations:
            buffer.write("observations", self._batch.observation_layout.boxed(self._batch.observations))
            buffer.write("versions", output.version)
            for name, values in output.extras.items():
                buffer.write(EXTRA + name, values)

    def after_step(self, slots: Collection[int], rewards: list[float], ends: list[EpisodeEnd]) -> None:
        buffer, batch, scorer = self.buffer, self._batch, self._scorer
        buffer.write("rewards", rewards)
        buffer.advance(self._waiting)
        if interim := self._interim:
            if self._waiting:
                interim.postpone(self._waiting)
            if buffer.batch_steps in interim.slots_by_time:
                interim.take_due(slots, buffer.batch_steps)
        if scorer.reads_every_episode:
            scorer.after_step(slots)
        for slot, terminated, truncated, _ in ends:
            if scorer.reads_every_episode or batch.infos[slot] or batch.reward_sums:
                scorer.end(slot, buffer.episode(slot))
            buffer.end(slot, terminated, truncated, self._version, batch.observations[slot : slot + 1].copy())

    def success_of(self, episode: int) -> bool | None:
        """Of one that has just ended, if its `info` decides it."""
        return self._scorer.success_of(episode)

    def drop(self, slot: int) -> None:
        self._forget(np.array([self.buffer.episode(slot)]))
        self.buffer.drop(slot)

    def drop_finished(self) -> list[tuple[int, int]]:
        """Forgets the episodes that have not been flushed, and gives their numbers and indices."""
        if not (finished := self.buffer.take_finished()):
            return []
        self._forget(finished.table["episode"])
        return list(finished.table[["episode", "index"]].tolist())

    def _forget(self, episodes: Array) -> None:
        if self._interim:
            self._interim.remove(episodes)

    def flush(self) -> tuple[Rows | None, Transitions | None, list[Fault]]:
        """The episodes that finished since the last call. One on which the user's scoring raised is a fault."""
        if not (finished := self.buffer.take_finished()):
            return None, None, []
        table, rewards = finished.table, finished.steps("rewards")
        info = self._scorer.score(table, rewards)
        transitions = self._transitions(finished, info) if self.keeps_observations else None
        faults = self._scorer.apply_functions(transitions) if transitions else []
        rows = Rows(self._batch.group.number, self._config.worker, table, self._traces(finished, rewards), info)
        return rows.select(~np.isin(table["episode"], [fault.episode for fault in faults])), transitions, faults

    def _transitions(self, finished: EpisodeBatch, info: dict[int, dict[str, Any]]) -> Transitions:
        group, observed, acted = self._batch.group, self._batch.observation_layout, self._batch.action_layout
        finished.columns["observations"][finished.ends] = observed.boxed(finished.finals)
        columns = {name: finished.columns[name] for name in ("observations", "actions", "rewards", "versions")}
        extras = {name.removeprefix(EXTRA): each for name, each in finished.columns.items() if name.startswith(EXTRA)}
        return Transitions(
            group.name, group.individual, finished.table, info, observed, acted, **columns, extras=extras
        )

    def _traces(self, finished: EpisodeBatch, rewards: Array) -> Traces | None:
        episodes, states = finished.table["episode"].copy(), None
        if self.generator_states:
            states = np.array([self.generator_states.pop(episode) for episode in episodes.tolist()], np.uint64)
        elif not self._batch.group.seeded:
            return None
        actions, fingerprints = finished.steps("actions"), self._batch.observation_layout.fingerprints(finished.finals)
        is_wide = actions.dtype != self._batch.action_layout.dtype  # the replay needs the type that each step had
        actions, narrow_steps = (actions, finished.steps("narrow_steps")) if is_wide else (_narrowed(actions), None)
        lengths, interim = finished.table["length"].copy(), {}
        if self._interim:
            self._interim.take_finals(episodes, lengths, finished.finals)
            interim = self._interim.remove(episodes)
        return Traces(episodes, lengths, actions, _narrowed(rewards), fingerprints, states, narrow_steps, **interim)


def _narrowed(column: Array) -> Array:
    """The column in a smaller type if that loses nothing: most rewards and discrete actions fit in a byte."""
    if column.dtype.kind in "if":
        with np.errstate(all="ignore"):
            for dtype in (np.int8, np.float32):
                if ((narrow := column.astype(dtype)).astype(column.dtype).view("u1") == column.view("u1")).all():
                    return narrow
    return column
