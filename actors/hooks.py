"""What is kept of each step as it is played: fingerprints of observations, and frames or states for videos."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Protocol

import numpy as np

from rollcast import usercode
from rollcast.actors.actions import ActionSource
from rollcast.actors.camera import CapturePlan, EpisodeProgress, VideoCapture
from rollcast.actors.messages import ActorConfig
from rollcast.actors.scoring import EpisodeScorer
from rollcast.actors.states import StateRecording
from rollcast.data.ranking import RankingFilter, rankings
from rollcast.data.records import Array, Clip, Job, Rows, Video
from rollcast.envs.batch import EnvBatch
from rollcast.errors import RunError, explain

FIRST_STEPS = 64  # with fewer, short episodes of a cheap environment would lose over 2% of their speed
LEAST_GAP, GAP_DIVISOR = 32, 3  # the gap grows with the steps so far, so that a long episode has few
MOST_HELD_BYTES = 2**22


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


class FrameSink(Protocol):
    """Takes frames at each batch step, whatever their episode. Clips and the window of `watch` are such sinks."""

    def tick(self) -> None:
        """A batch step begins."""

    def offer(self, batch: EnvBatch, slot: int, frame: Callable[[], Array]) -> None:
        """Nothing is rendered unless `frame` is called."""

    def take_clips(self) -> list[Clip]: ...


class VideoHook(Hook):
    """The Hook for frames. It renders a state after the policy has seen it, so that overlays can be drawn."""

    def __init__(
        self,
        batch: EnvBatch,
        config: ActorConfig,
        sink: FrameSink | None,
        full_width: int,
        scorer: EpisodeScorer,
    ) -> None:
        """`full_width` is the group's width, of which this batch may be a shard."""
        self._batch, self._camera, self._selection = batch, config.camera, config.settings.videos
        self.sink, self._full_width, self._scorer = sink, full_width, scorer
        self.seconds = 0.0
        self._saves_states = self._checks_states = False
        self._records_live = False
        self._has_overlay = bool(config.settings.frames.overlay)
        self._ranks = bool(rankings(self._selection))
        # By group, since each case has rankings of its own.
        self._ranking_filters, self._filters_at_end = (
            defaultdict[int, list[RankingFilter]](lambda: list(map(RankingFilter, rankings(self._selection))))
            for _ in range(2)
        )
        # By slot, for episodes in play:
        self._progress: dict[int, EpisodeProgress] = {}
        self._captures: dict[int, VideoCapture] = {}
        self._states: dict[int, StateRecording] = {}
        self._maps: dict[int, list[Array]] = {}
        # By episode, for finished ones:
        self._finished_videos: dict[int, Video] = {}
        self._finished_states: dict[int, StateRecording] = {}
        self._finished_maps: dict[int, Array] = {}

    def capture_as(self, plan: CapturePlan) -> None:
        """It holds for the episodes that begin from now on."""
        self._records_live, self._saves_states = plan.records_live, plan.saves_states
        self._checks_states = plan.checks_states
        if plan.renders_episodes:
            self._batch.start_rendering()

    @property
    def is_needed(self) -> bool:
        return bool(self._records_live or self._saves_states or self._has_overlay or self.sink)

    def begin(self, jobs: Mapping[int, Job]) -> None:
        for slot, (episode, index, _) in jobs.items():
            self._begin(slot, episode, index)

    def _begin(self, slot: int, episode: int, index: int) -> None:
        selection = self._selection
        self._progress[slot] = EpisodeProgress(episode, index)
        is_ranked = self._ranks and episode % selection.rank_every == 0
        if is_ranked or (selection.every and selection.picks(episode, index, self._full_width)):
            if self._records_live:
                self._captures[slot] = VideoCapture(self._camera, self._batch, slot)
            elif self._has_overlay:
                self._maps[slot] = []
            if self._saves_states:
                self._states[slot] = StateRecording(self._batch, slot)

    def before_step(self, slots: Collection[int], actions: Array, source: ActionSource) -> None:
        if self.sink:
            self.sink.tick()
        for slot in slots:
            if progress := self._progress.get(slot):
                if source.maps is not None:
                    progress.map = source.maps[slot]
                    if slot in self._maps:
                        self._maps[slot].append(progress.map)
                self._capture(slot, progress, final=False)

    def after_step(self, slots: Collection[int], rewards: Array, ended: Collection[int]) -> None:
        infos, as_floats = self._batch.infos, rewards.tolist()
        for slot in slots:
            if progress := self._progress.get(slot):
                progress.advance(as_floats[slot], infos[slot])
        for slot in ended:
            if slot in self._progress:
                self._end(slot)

    def _end(self, slot: int) -> None:
        progress = self._progress[slot]
        progress.success = self._scorer.success_of(progress.episode, progress.total)
        if not self._batch.shows_next_episode(slot):
            self._capture(slot, progress, final=True)
        began = perf_counter()
        del self._progress[slot]
        if slot in self._captures:
            self._finished_videos[progress.episode] = self._captures.pop(slot).finish(progress.episode, progress.blank)
        if slot in self._states:
            if self._checks_states and self._batch.has_final_state(slot) and self._may_get_a_video(slot, progress):
                self._states[slot].add_last_image(self._camera)
            self._finished_states[progress.episode] = self._states.pop(slot)
        if slot in self._maps:
            self._finished_maps[progress.episode] = np.array(self._maps.pop(slot))
        self.seconds += perf_counter() - began

    def _may_get_a_video(self, slot: int, progress: EpisodeProgress) -> bool:
        if (table := self._scorer.preview(progress.episode, progress.total, progress.step)) is None:
            return True
        table["index"] = progress.index
        return bool(self._wanted(table, self._filters_at_end[self._batch.group_of(slot).number]))

    def _wanted(self, table: Array, filters: list[RankingFilter]) -> set[int]:
        wanted = set[int]().union(*(each.select(table) for each in filters))
        episodes = table["episode"]
        if self._selection.every:
            wanted.update(episodes[self._selection.picks(episodes, table["index"], self._full_width)].tolist())
        return wanted

    def _capture(self, slot: int, progress: EpisodeProgress, final: bool) -> None:
        is_due = final or progress.step % self._camera.options.frame_every == 0
        if is_due and slot in self._states:
            self._states[slot].add(progress, final)
        if self.sink or (is_due and slot in self._captures):
            self._render(slot, progress, final, is_due)

    def _render(self, slot: int, progress: EpisodeProgress, final: bool, is_due: bool) -> None:
        began, rendered = perf_counter(), list[Array]()
        render = functools.partial(self._camera.frame, self._batch, slot, progress, final)

        def frame() -> Array:
            if not rendered:  # only once, though a video and a clip may both want it
                rendered.append(render())
            return rendered[0]

        if is_due and slot in self._captures:
            self._captures[slot].add(frame)
        if self.sink:
            self.sink.offer(self._batch, slot, frame)
        self.seconds += perf_counter() - began

    def drop(self, slot: int) -> None:
        self._progress.pop(slot, None)
        self._maps.pop(slot, None)
        for recordings in (self._captures, self._states):
            if slot in recordings:
                recordings.pop(slot).discard()

    def attach_to(self, rows: Rows) -> Rows:
        """The rows, with the videos, states and maps of the episodes that may still get a place among the videos."""
        videos, maps, self._finished_videos, self._finished_maps = self._finished_videos, self._finished_maps, {}, {}
        states, self._finished_states = self._finished_states, {}
        if not (videos or states or maps):
            return rows
        wanted = set[int]()
        for group in np.unique(rows.groups).tolist():
            wanted |= self._wanted(rows.table[rows.groups == group], self._ranking_filters[group])
        videos |= {episode: Video(episode, problem=each.problem) for episode, each in states.items() if each.problem}
        packed = {episode: states[episode].packed() for episode in wanted & states.keys() - videos.keys()}
        for recording in states.values():
            recording.discard()
        return replace(
            rows,
            videos={episode: videos[episode] for episode in wanted & videos.keys()},
            states=packed,
            maps={episode: maps[episode] for episode in wanted & maps.keys()},
        )


class ClipRecorder:
    """A `FrameSink` that makes clips. The trigger is not asked while a clip is being recorded."""

    def __init__(self, config: ActorConfig, first_slot: int = 0, first_step: int = 0) -> None:
        """A shard of a vector environment says where its slots lie in the whole, and how many steps that has taken."""
        self._videos, self._camera, self._first_slot = config.settings.videos, config.camera, first_slot
        self._frame_every = config.settings.frames.frame_every
        period, code = self._videos.clip_when, config.scoring.clip_function
        self._trigger = usercode.resolve(code) if code else lambda step: step % period == 0
        self._step = first_step - 1
        self._began: int | None = None  # the step at which the current clip began
        self._captures: dict[int, VideoCapture] = {}  # by slot
        self._finished: list[Clip] = []

    def tick(self) -> None:
        self._step += 1
        if self._began is not None and self._step >= self._began + self._videos.clip_length * self._frame_every:
            self.finish()
        try:
            if self._began is None and self._trigger(self._step):
                self._began = self._step
        except Exception as error:
            raise RunError(f"--clip-when failed at step {self._step}:\n{explain(error)}") from None

    def offer(self, batch: EnvBatch, slot: int, frame: Callable[[], Array]) -> None:
        slot_in_run = self._first_slot + slot
        is_due = self._began is not None and (self._step - self._began) % self._frame_every == 0
        if is_due and self._videos.slot in (None, slot_in_run):
            if slot_in_run not in self._captures:
                self._captures[slot_in_run] = VideoCapture(self._camera, batch, slot)
            if self._captures[slot_in_run].frames < self._videos.clip_length:
                self._captures[slot_in_run].add(frame)

    def finish(self) -> None:
        if self._began is not None:
            self._finished.append(Clip(self._began, {slot: each.finish() for slot, each in self._captures.items()}))
        self._began, self._captures = None, {}

    def take_clips(self) -> list[Clip]:
        finished, self._finished = self._finished, []
        return finished


class InterimFingerprints:
    """Takes the fingerprints of a batch's episodes while they play.

    Each episode's first is at step `index mod FIRST_STEPS`, so that a few dozen episodes cover every step.

    Slots are looked at only when they are due, and observations become fingerprints many at a time.
    """

    def __init__(self, batch: EnvBatch) -> None:
        self._batch = batch
        self.due_at = [-1] * batch.group.width  # by slot: the batch step in which it is next looked at
        self._due_steps = [0] * batch.group.width  # and which step of its episode that is
        self._places: list[int] = []  # the episode and the step of each, in the order of taking
        self._fingerprints = batch.observation_layout.fingerprints(batch.observations[:1])[:0]  # of the first places
        self._observations: list[Array] = []  # of the rest
        self._most_held = MOST_HELD_BYTES // max(1, batch.observation_layout.row_bytes) + 1

    def begin(self, jobs: Mapping[int, Job], now: int) -> None:
        """`now` counts the batch steps so far."""
        for slot, (_, index, _) in jobs.items():
            self._due_steps[slot] = step = index % FIRST_STEPS
            self.due_at[slot] = now + step

    def take_due(self, now: int, stepped: Array, waiting: Collection[int], episodes: Sequence[int]) -> None:
        """Called after a batch step. `episodes` has the number of each slot's."""
        for slot in waiting:
            self.due_at[slot] += 1
        slot = -1
        for _ in range(self.due_at.count(now)):
            slot = self.due_at.index(now, slot + 1)
            if stepped[slot]:
                step = self._due_steps[slot]
                self._places += episodes[slot], step
                self._observations.append(self._batch.observations[slot : slot + 1].copy())
                self.due_at[slot] += (gap := LEAST_GAP + step // GAP_DIVISOR)
                self._due_steps[slot] += gap
                if len(self._observations) >= self._most_held:
                    self._convert()

    def take_from_block(self, observations: Array, stretches: Array) -> None:
        """`observations` are those after each step of a block. `stretches` are its episodes, over or not, as ROW.

        Their `batch_steps` count from the block's start.
        """
        episodes, slots, lengths = stretches["episode"], stretches["slot"], stretches["length"]
        first_rows = stretches["batch_steps"] - lengths
        steps = stretches["index"] % FIRST_STEPS
        due = np.flatnonzero(steps < lengths)
        while len(due):
            here = due[first_rows[due] + steps[due] >= 0]
            self._add(episodes[here], steps[here], observations[first_rows[here] + steps[here], slots[here]])
            steps[due] += LEAST_GAP + steps[due] // GAP_DIVISOR
            due = due[steps[due] < lengths[due]]
        self._convert()

    def _add(self, episodes: Array, steps: Array, observations: Array) -> None:
        if len(episodes):
            self._places += np.stack([episodes, steps], axis=1).ravel().tolist()
            self._observations.append(observations)

    def _convert(self) -> None:
        if self._observations:
            new = self._batch.observation_layout.fingerprints(np.concatenate(self._observations), weighted=True)
            self._fingerprints = np.concatenate([self._fingerprints, new])
            self._observations = []

    def take_finals(self, episodes: Array, lengths: Array, finals: Array) -> None:
        """Adds each final observation if it is large, so that a short episode has a weighted fingerprint too."""
        if self._batch.observation_layout.has_large_leaves:
            self._add(episodes, lengths - 1, finals)

    def remove(self, episodes: Array) -> dict[str, Array]:
        """Removes these episodes' fingerprints, and gives them as the `interim_` fields of Traces."""
        self._convert()
        places = np.array(self._places, np.int64).reshape(-1, 2)
        is_removed = np.isin(places[:, 0], episodes)
        order = np.argsort(episodes)
        owners = order[np.searchsorted(episodes, places[is_removed, 0], sorter=order)]
        rows = np.flatnonzero(is_removed)[np.argsort(owners, kind="stable")]
        removed = {
            "interim_counts": np.bincount(owners, minlength=len(episodes)).astype(np.uint8),
            "interim_steps": places[rows, 1],
            "interim_fingerprints": self._fingerprints[rows],
        }
        self._places, self._fingerprints = places[~is_removed].ravel().tolist(), self._fingerprints[~is_removed]
        return removed
