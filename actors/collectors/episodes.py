"""Collects steps into whole episodes."""

from collections.abc import Collection, Mapping

import numpy as np

from rollcast.actors.batches.interface import EnvBatch, EpisodeEnd
from rollcast.actors.collectors.interface import PolicyOutput
from rollcast.actors.collectors.reports import EXTRA, EpisodeReporter
from rollcast.actors.collectors.step_buffer import StepBuffer
from rollcast.actors.messages import ActorConfig
from rollcast.core.jobs import Job
from rollcast.core.records import Fault, Rows
from rollcast.core.transitions import Transitions


class EpisodeCollector(EpisodeReporter):
    """The Collector of whole episodes. It keeps each step in a StepBuffer until its episode is over."""

    def __init__(self, batch: EnvBatch, config: ActorConfig, for_consumer: bool) -> None:
        super().__init__(batch, config, for_consumer)
        self.buffer = StepBuffer(batch.group.width)

    def begin(self, jobs: Mapping[int, Job], version: int) -> None:
        self.buffer.begin(jobs, version)
        if self._interim:
            self._interim.begin(jobs, self.buffer.batch_steps)
        for slot in jobs if self.scorer.reads_every_episode else ():
            self.scorer.begin(slot)

    def before_step(self, slots: Collection[int], output: PolicyOutput) -> None:
        columns, self._output = self.buffer.columns, output
        columns.write("actions", output.actions)
        if self.generator_states:  # the caller acts, and may give float64 at some steps only
            columns.write("narrow_steps", output.actions.dtype == self._batch.action_layout.dtype)
        if self.keeps_observations:
            columns.write("observations", self._batch.observation_layout.boxed(self._batch.observations, slots))
            columns.write("versions", output.version)
            for name, values in output.extras.items():
                columns.write(EXTRA + name, values)

    def after_step(self, slots: Collection[int], rewards: list[float], ends: list[EpisodeEnd]) -> None:
        buffer, batch, scorer, waiting = self.buffer, self._batch, self.scorer, self._output.waiting
        scorer.after_step(slots)
        if interim := self._interim:
            if waiting:
                interim.postpone(waiting)
            if buffer.batch_steps in interim.due_at:
                interim.take_due(slots, buffer)
        finals = batch.observations
        if ends:
            ended, reads_all = [], scorer.reads_every_episode or scorer.success_flags or batch.reward_sums
            for slot, _, _, _ in ends:
                ended.append(slot)
                if reads_all or batch.infos[slot]:
                    scorer.end(slot, buffer.episode(slot), batch.infos[slot])
            finals = finals.take(ended, 0)
        buffer.columns.write("rewards", rewards)
        buffer.advance(ends, finals, self._output.version, waiting)

    def success_of(self, episode: int) -> bool | None:
        """Whether an episode that has just ended succeeded, or None if its `info` does not decide that."""
        return self.scorer.success_of(episode)

    def drop(self, slot: int) -> None:
        self._forget(np.array([self.buffer.episode(slot)]))
        self.buffer.drop(slot)
        self.scorer.drop(slot)

    def drop_finished(self) -> list[tuple[int, int]]:
        """Forgets the episodes that have not been flushed, and gives their numbers and indices."""
        if not (finished := self.buffer.take_finished()):
            return []
        self._forget(finished.table["episode"])
        return list(finished.table[["episode", "index"]].tolist())

    def flush(self) -> tuple[Rows | None, Transitions | None, list[Fault]]:
        """The episodes that finished since the last call."""
        finished = self.buffer.take_finished()
        return self._report(finished) if finished else (None, None, [])
