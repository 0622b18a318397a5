"""Cuts blocks of steps into whole episodes, with no Python work for each, and makes rows and transitions of them."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rollcast.actors.hooks import InterimFingerprints
from rollcast.actors.messages import ActorConfig
from rollcast.actors.mixing import Mixer
from rollcast.actors.players import EXTRA, Failure, StepBlock, fault_of
from rollcast.actors.scoring import EpisodeScorer
from rollcast.actors.slot_jobs import JOB, SlotJobs, ranks_within
from rollcast.data.arrays import joined
from rollcast.data.layout import MisfitError
from rollcast.data.records import UNKNOWN, Array, Fault, Jobs, Requests, Rows, Traces, blank_table, join_tables
from rollcast.data.transitions import Transitions
from rollcast.envs.batch import EnvBatch, bad_reward, has_bad_reward

REPLAYED = ("actions", "rewards", "narrow_steps")  # the columns that a replay needs


@dataclass(frozen=True)
class EpisodeBatch:
    """Finished episodes. Each column has their steps end to end."""

    table: Array  # (n,) of ROW
    finals: Array  # (n, ...): the final observations
    columns: dict[str, Array]

    def select(self, keep: Array) -> "EpisodeBatch":
        if keep.all():
            return self
        steps = np.repeat(keep, self.table["length"])
        columns = {name: column[steps] for name, column in self.columns.items()}
        return EpisodeBatch(self.table[keep], self.finals[keep], columns)


def join_batches(batches: Sequence[EpisodeBatch]) -> EpisodeBatch:
    if len(batches) == 1:
        return batches[0]
    columns = {name: joined([batch.columns[name] for batch in batches]) for name in batches[-1].columns}
    table = join_tables([batch.table for batch in batches])
    finals = joined([batch.finals for batch in batches])
    return EpisodeBatch(table, finals, columns)


class EpisodeSplitter:
    """Holds the steps of each slot's unfinished episode from one block to the next."""

    def __init__(self, width: int) -> None:
        self._held: dict[str, list[list[Array]]] = defaultdict(lambda: [[] for _ in range(width)])  # by column and slot
        self.held_steps = np.zeros(width, np.int64)

    def drop(self, slot: int) -> None:
        """Forgets the steps that the slot has from earlier blocks."""
        self.held_steps[slot] = 0
        for by_slot in self._held.values():
            by_slot[slot].clear()

    def split(self, block: Mapping[str, Array], stepped: Array, table: Array) -> dict[str, Array]:
        """Gives the steps of the table's episodes, which ended in this block and are in order of slot, then of time.

        The block's columns are (time, slot, ...), and `stepped` says which of their places hold a step.
        """
        stepped = np.ascontiguousarray(stepped.T)
        new_steps = stepped.sum(axis=1)
        wanted = np.bincount(table["slot"], table["length"], len(new_steps)).astype(np.int64)
        stops = np.cumsum(new_steps)
        starts = stops - new_steps
        cuts = starts + np.maximum(0, wanted - self.held_steps)  # where each slot's unfinished episode begins
        self.held_steps += new_steps - wanted
        bounds = list(zip(wanted.tolist(), starts.tolist(), cuts.tolist(), stops.tolist(), strict=True))
        columns = {}
        for name, column in block.items():
            by_slot = column.swapaxes(0, 1).reshape(stepped.size, *column.shape[2:])
            pieces = list[Array]()
            by_slot = by_slot if stops[-1] == stepped.size else by_slot.compress(stepped.ravel(), axis=0)
            for held, (has_ended, start, cut, stop) in zip(self._held[name], bounds, strict=True):
                if has_ended:
                    pieces += (*held, by_slot[start:cut])
                    held.clear()
                if cut < stop:
                    held.append(by_slot[cut:stop].copy())
            columns[name] = joined([*pieces, by_slot[:0]])
        return columns


class CallersStart(NamedTuple):
    """How the caller of `make_vec` began an episode."""

    seed: int  # or UNKNOWN
    generator_state: list[int]  # of `np_random`, before the reset


class EpisodeCollector:
    """Actions and rewards are always kept, for replay. Observations are kept only if someone will read them."""

    def __init__(self, batch: EnvBatch, config: ActorConfig, for_consumer: bool) -> None:
        self._batch, self._worker = batch, config.worker
        self.keeps_extras = for_consumer or config.scoring.needs_whole_episodes
        self.keeps_observations = self.keeps_extras or config.settings.output.keep_observations
        self.scorer = EpisodeScorer(config.scoring, batch)
        self.fingerprints = InterimFingerprints(batch) if batch.group.seeded else None
        self.mixer: Mixer | None = None
        self.callers_starts: dict[int, CallersStart] = {}  # by episode
        self.batch_steps = self.finished_steps = 0
        self._splitter = EpisodeSplitter(batch.group.width)
        self._first_versions = np.zeros(batch.group.width, np.int64)  # of the episodes that go on in the next block
        self._finished: list[EpisodeBatch] = []
        self._faults: list[Fault] = []
        self._requests: dict[int, Requests] = {}

    @property
    def steps_in_play(self) -> Array:
        """How many steps each slot's episode has taken."""
        return self._splitter.held_steps

    def add(self, block: StepBlock, jobs: SlotJobs, version: int) -> None:
        """Takes the episodes that are over out of `jobs`."""
        if steps := len(block.active):
            times, slots = np.divmod(np.flatnonzero(block.terminated | block.truncated), block.active.shape[1])
            order = np.argsort(slots.astype(np.uint16), kind="stable")
            table = self._table(block, jobs, times[order], slots[order], version)
            table["time"] = block.times[times[order]] + (time.time() - time.perf_counter())
            if self.keeps_observations:
                kept = block.columns | {"versions": np.full(block.active.shape, version)}
            else:
                kept = {name: column for name, column in block.columns.items() if name in REPLAYED}
            columns = self._splitter.split(kept, block.active, table)
            self._take_fingerprints(block, jobs, table)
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
        counts = np.bincount(slots, minlength=len(jobs.counts))
        held = self._splitter.held_steps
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

    def _take_fingerprints(self, block: StepBlock, jobs: SlotJobs, table: Array) -> None:
        if self.fingerprints and block.next_observations is not None:
            slots = np.flatnonzero(block.in_play)
            in_play = blank_table(len(slots))
            in_play[list(JOB.names or ())] = jobs.at(slots, 0)
            in_play["slot"] = slots
            in_play["length"], in_play["batch_steps"] = self._splitter.held_steps[slots], len(block.active)
            for stretches in (table, in_play):
                self.fingerprints.take_from_block(block.next_observations, stretches)

    def _fail(self, jobs: SlotJobs, failure: Failure) -> None:
        slot, (episode, index, _) = failure.slot, jobs.head(failure.slot)
        self._faults.append(fault_of(episode, index, failure.error, int(self.steps_in_play[slot]), failure.certain))
        self.drop(slot, episode)
        jobs.remove(np.arange(len(jobs.counts)) == slot)

    def drop(self, slot: int, episode: int) -> None:
        """Forgets the steps of the slot's episode in play."""
        self._splitter.drop(slot)
        self._forget(np.array([episode]))

    def _forget(self, episodes: Array) -> None:
        self.scorer.forget(episodes.tolist())
        if self.fingerprints:
            self.fingerprints.remove(episodes)

    def drop_unreported(self, jobs: SlotJobs) -> Jobs:
        """Forgets the episodes that are in play or have not been flushed. Gives them, with all that have not begun."""
        unfinished = jobs.unfinished()
        tables = [batch.table for batch in self._finished]
        episodes = np.concatenate([unfinished.episodes, *(table["episode"] for table in tables)])
        indices = np.concatenate([unfinished.indices, *(table["index"] for table in tables)])
        self._forget(episodes)
        self.scorer.success_flags.clear()
        self._splitter = EpisodeSplitter(len(jobs.counts))
        self._finished = []
        self.finished_steps = 0
        order = slice(None) if jobs.stride else np.argsort(episodes)  # a series is by slot
        return replace(unfinished, episodes=episodes[order], indices=indices[order])

    def flush(self) -> tuple[Rows | None, Transitions | None, list[Fault]]:
        """The episodes that finished since the last call."""
        finished = self._without_bad_steps(join_batches(self._finished)) if self._finished else None
        faults, self._faults, self._finished, self.finished_steps = self._faults, [], [], 0
        requests, self._requests = self._requests, {}
        if not (finished and len(finished.table)):
            return None, None, faults
        if "narrow_steps" not in (columns := finished.columns):  # JAX may have given a narrower type
            columns["actions"] = columns["actions"].astype(self._batch.action_layout.dtype, copy=False)
        rows, transitions, scoring_faults = self._report(finished)
        return rows.with_requests(requests), transitions, faults + scoring_faults

    def _without_bad_steps(self, finished: EpisodeBatch) -> EpisodeBatch:
        """A compiled step cannot raise, so it gives the reward NaN for an action that does not fit."""
        table = finished.table
        places = np.flatnonzero(has_bad_reward(finished.columns["rewards"]))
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

    def _report(self, finished: EpisodeBatch) -> tuple[Rows, Transitions | None, list[Fault]]:
        """An episode on which the user's scoring raised is a fault."""
        if self.mixer:
            self.mixer.correct_seeds(finished.table)
        if self.callers_starts:
            finished.table["seed"] = [self.callers_starts[each].seed for each in finished.table["episode"].tolist()]
        elif not self._batch.group.seeded:
            finished.table["seed"] = UNKNOWN  # only the policy has had it
        info = self.scorer.score(finished.table, finished.columns["rewards"])
        transitions = self._transitions(finished, info) if self.keeps_observations else None
        faults = self.scorer.apply_functions(transitions) if transitions else []
        rows = Rows(self._batch.group.number, self._worker, finished.table, self._traces(finished), info)
        if self.mixer:
            drawn = [self.mixer.group_of(each).number for each in finished.table["episode"].tolist()]
            rows = replace(rows, drawn=np.array(drawn))
        return rows.without([fault.episode for fault in faults]), transitions, faults

    def _transitions(self, finished: EpisodeBatch, info: dict[int, dict[str, Any]]) -> Transitions:
        batch, observed, columns = self._batch, self._batch.observation_layout, finished.columns
        ends = np.cumsum(finished.table["length"])
        episodes = finished.table["episode"]
        return Transitions(
            self.mixer.cases_of(episodes).tolist() if self.mixer else [batch.group.name] * len(episodes),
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
            successes=columns.get("successes"),
        )

    def _traces(self, finished: EpisodeBatch) -> Traces | None:
        episodes = finished.table["episode"].copy()
        lengths = finished.table["length"].copy()
        states = None
        if starts := self.callers_starts:
            states = np.array([starts.pop(episode).generator_state for episode in episodes.tolist()], np.uint64)
        elif not self._batch.group.seeded:
            return None
        actions = finished.columns["actions"]
        rewards = _narrowed(finished.columns["rewards"])
        is_wide = actions.dtype != self._batch.action_layout.dtype  # the replay needs the type that each step had
        actions, narrow_steps = (actions, finished.columns["narrow_steps"]) if is_wide else (_narrowed(actions), None)
        fingerprints = self._batch.observation_layout.fingerprints(finished.finals)
        interim = {}
        if self.fingerprints:
            self.fingerprints.take_finals(episodes, lengths, finished.finals)
            interim = self.fingerprints.remove(episodes)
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
