"""Collects blocks of steps into whole episodes."""

import time
from dataclasses import replace

import numpy as np

from rollcast.actors.batches.interface import LARGEST_REWARD, EnvBatch, bad_reward
from rollcast.actors.blocks.interface import Failure, StepBlock
from rollcast.actors.blocks.slot_jobs import JOB, SlotJobs, ranks_within
from rollcast.actors.collectors.reports import EpisodeReporter
from rollcast.actors.collectors.splitting import EpisodeBatch, EpisodeSplitter, join_batches
from rollcast.actors.faults import fault_of
from rollcast.actors.messages import ActorConfig
from rollcast.core.actions import MisfitError
from rollcast.core.jobs import Jobs
from rollcast.core.records import Array, Fault, Requests, Rows, blank_table
from rollcast.core.transitions import Transitions


class BlockCollector(EpisodeReporter):
    """Cuts blocks into episodes. The k-th episode that ends in a slot is matched with the slot's k-th job."""

    def __init__(self, batch: EnvBatch, config: ActorConfig, for_consumer: bool) -> None:
        super().__init__(batch, config, for_consumer)
        self.batch_steps = self.finished_steps = 0
        self._splitter = EpisodeSplitter(batch.group.width)
        self._first_versions = np.zeros(batch.group.width, np.int64)  # of the episodes that go on in the next block
        self._finished: list[EpisodeBatch] = []
        self._faults: list[Fault] = []
        self._requests: dict[int, Requests] = {}

    @property
    def longest(self) -> int:
        """The steps of the longest episode in play."""
        return int(self._splitter.held_steps.max())

    def add(self, block: StepBlock, jobs: SlotJobs, version: int) -> None:
        """Takes the episodes that are over out of `jobs`."""
        if steps := len(block.active):
            times, slots = np.divmod(np.flatnonzero(block.terminated | block.truncated), block.active.shape[1])
            order = np.argsort(slots.astype(np.uint16), kind="stable")
            table = self._table(block, jobs, times[order], slots[order], version)
            table["time"] = block.times[times[order]] + (time.time() - time.perf_counter())
            versions = {"versions": np.full(block.active.shape, version)} if self.keeps_observations else {}
            columns = self._splitter.split(block.columns | versions, block.active, table)
            self._take_fingerprints(block, jobs, table)
            if block.infos:
                self._tell_scorer(block, times[order], table)
            table["batch_steps"] += self.batch_steps
            self.batch_steps += steps
            if len(table):
                self._finished.append(EpisodeBatch(table, block.finals[order], columns))
                self.finished_steps += len(columns["rewards"])
        jobs.in_play = block.in_play
        self._requests |= block.requests
        for failure in block.failures:
            self._fail(jobs, failure)

    def _table(self, block: StepBlock, jobs: SlotJobs, times: Array, slots: Array, version: int) -> Array:
        """The rows of the episodes that ended at these places. Their `batch_steps` count from the block's start."""
        counts, held = np.bincount(slots, minlength=len(jobs.counts)), self._splitter.held_steps
        table, ranks = blank_table(len(slots)), ranks_within(counts)
        table[list(JOB.names or ())] = jobs.at(slots, ranks)
        jobs.remove(counts)
        has_gaps = not block.active.all()
        steps_so_far = held[slots] + (block.active.cumsum(0, np.int32)[times, slots] if has_gaps else times + 1)
        table["length"] = np.where(ranks == 0, steps_so_far, np.diff(steps_so_far, prepend=0))
        table["slot"], table["batch_steps"], table["last_version"] = slots, times + 1, version
        table["terminated"], table["truncated"] = block.terminated[times, slots], block.truncated[times, slots]
        self._first_versions[held == 0] = version
        table["first_version"] = np.where(ranks == 0, self._first_versions[slots], version)
        self._first_versions[counts > 0] = version
        return table

    def _tell_scorer(self, block: StepBlock, times: Array, table: Array) -> None:
        """`times` are those at which the table's episodes ended."""
        places = zip(times.tolist(), table["slot"].tolist(), strict=True)
        ended = dict(zip(places, table["episode"].tolist(), strict=True))
        for place, info in block.infos.items():
            if place in ended:
                self.scorer.end(place[1], ended[place], info)
            else:
                self.scorer.note_signal(place[1], info)

    def _take_fingerprints(self, block: StepBlock, jobs: SlotJobs, table: Array) -> None:
        if self._interim and block.next_observations is not None:
            slots = np.flatnonzero(block.in_play)
            in_play = blank_table(len(slots))
            in_play[list(JOB.names or ())], in_play["slot"] = jobs.at(slots, 0), slots
            in_play["length"], in_play["batch_steps"] = self._splitter.held_steps[slots], len(block.active)
            for stretches in (table, in_play):
                self._interim.take_from_block(block.next_observations, stretches)

    def _fail(self, jobs: SlotJobs, failure: Failure) -> None:
        slot, job = failure.slot, jobs.of_slot(failure.slot, 0, 1)
        episode, index, _ = job.item()
        step = int(self._splitter.held_steps[slot])
        self._faults.append(fault_of(episode, index, failure.error, step, failure.certain))
        self._splitter.drop(slot)
        self._forget(job["episode"])
        jobs.remove(np.arange(len(jobs.counts)) == slot)

    def drop_unreported(self, jobs: SlotJobs) -> Jobs:
        """Forgets the episodes that are in play or have not been flushed. Gives them, with all that have not begun."""
        unfinished, tables = jobs.unfinished(), [batch.table for batch in self._finished]
        episodes = np.concatenate([unfinished.episodes, *(table["episode"] for table in tables)])
        indices = np.concatenate([unfinished.indices, *(table["index"] for table in tables)])
        self._forget(episodes)
        self.scorer.success_flags.clear()
        self._splitter, self._finished, self.finished_steps = EpisodeSplitter(len(jobs.counts)), [], 0
        order = np.argsort(episodes)
        return replace(unfinished, episodes=episodes[order], indices=indices[order])

    def flush(self) -> tuple[Rows | None, Transitions | None, list[Fault]]:
        """The episodes that finished since the last call."""
        finished = self._without_bad_steps(join_batches(self._finished)) if self._finished else None
        faults, self._faults, self._finished, self.finished_steps = self._faults, [], [], 0
        requests, self._requests = self._requests, {}
        if not (finished and len(finished.table)):
            return None, None, faults
        finished.columns["actions"] = finished.columns["actions"].astype(self._batch.action_layout.dtype, copy=False)
        rows, transitions, scoring_faults = self._report(finished)
        return rows.with_requests(requests), transitions, faults + scoring_faults

    def _without_bad_steps(self, finished: EpisodeBatch) -> EpisodeBatch:
        """A compiled step cannot raise, so it gives the reward NaN for an action that does not fit."""
        table, places = finished.table, np.flatnonzero(has_bad_reward(finished.columns["rewards"]))
        if not len(places):
            return finished
        stops = np.cumsum(table["length"])
        rows, firsts = np.unique(np.searchsorted(stops, places, "right"), return_index=True)
        for row, place in zip(rows.tolist(), places[firsts].tolist(), strict=True):
            episode, index, length = table[["episode", "index", "length"]][row].tolist()
            self._faults.append(
                fault_of(episode, index, self._error_at(finished, place), place - int(stops[row]) + length)
            )
        self._forget(table["episode"][rows])
        return finished.select(~np.isin(np.arange(len(table)), rows))

    def _error_at(self, finished: EpisodeBatch, place: int) -> Exception:
        layout = self._batch.action_layout
        try:
            layout.pack(layout.tree(finished.columns["actions"][place : place + 1]), np.ones(1, bool))
        except MisfitError as error:
            return error
        return bad_reward(float(finished.columns["rewards"][place]))


def has_bad_reward(rewards: Array) -> Array:
    is_bad: Array = ~np.isfinite(rewards) if rewards.itemsize < 8 else ~(abs(rewards) < LARGEST_REWARD)
    return is_bad
