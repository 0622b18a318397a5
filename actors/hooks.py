"""What is kept of each step as it is played: observations, their fingerprints, and frames for videos and clips."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Protocol

import numpy as np
from gymnasium import spaces

from rollcast import usercode
from rollcast.actors.actions import ActionSource
from rollcast.actors.camera import EpisodeProgress, VideoCapture
from rollcast.actors.messages import ActorConfig
from rollcast.actors.observer import Images, Observer
from rollcast.actors.scoring import EpisodeScorer
from rollcast.data.ranking import RankingFilter, rankings
from rollcast.data.records import Array, Clip, Job, Rows, Video
from rollcast.data.transitions import EpisodeArrays
from rollcast.envs.batch import EnvBatch
from rollcast.errors import InputError, RunError, explain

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
        self.sink, self._full_width, self._success_of = sink, full_width, scorer.success_of
        self.seconds = 0.0
        self._records_live, self._has_overlay = False, bool(config.settings.frames.overlay)
        self._ranking_filters = [RankingFilter(ranking) for ranking in rankings(self._selection)]
        # By slot, for episodes in play:
        self._progress: dict[int, EpisodeProgress] = {}
        self._captures: dict[int, VideoCapture] = {}
        self._maps: dict[int, list[Array]] = {}
        # By episode, for finished ones:
        self._finished_videos: dict[int, Video] = {}
        self._finished_maps: dict[int, Array] = {}

    def record_live(self) -> None:
        """Records the frames of the episodes that begin from now on."""
        self._batch.start_rendering()
        self._records_live = True

    @property
    def is_needed(self) -> bool:
        return bool(self._records_live or self._has_overlay or self.sink)

    def begin(self, jobs: Mapping[int, Job]) -> None:
        for slot, (episode, index, _) in jobs.items():
            self._begin(slot, episode, index)

    def _begin(self, slot: int, episode: int, index: int) -> None:
        selection, self._progress[slot] = self._selection, EpisodeProgress(episode, index)
        is_ranked = self._ranking_filters and episode % selection.rank_every == 0
        if is_ranked or (selection.every and selection.picks(episode, index, self._full_width)):
            if self._records_live:
                self._captures[slot] = VideoCapture(self._camera, self._batch, slot)
            elif self._has_overlay:
                self._maps[slot] = []

    def before_step(self, slots: Collection[int], actions: Array, source: ActionSource) -> None:
        if self.sink:
            self.sink.tick()
        for slot, progress in self._progress.items():
            if slot in source.waiting:
                continue
            progress.map = None if source.maps is None else source.maps[slot]
            if slot in self._maps and progress.map is not None:
                self._maps[slot].append(progress.map)
            self._render(slot, final=False)

    def after_step(self, slots: Collection[int], rewards: Array, ended: Collection[int]) -> None:
        for slot, progress in self._progress.items():
            if slot in slots:
                progress.advance(float(rewards[slot]), self._batch.infos[slot])
        for slot in ended:
            if slot in self._progress:
                self._end(slot)

    def _end(self, slot: int) -> None:
        self._progress[slot].success = self._success_of(self._progress[slot].episode)
        if not self._batch.shows_next_episode(slot):
            self._render(slot, final=True)
        began, progress = perf_counter(), self._progress.pop(slot)
        if slot in self._captures:
            self._finished_videos[progress.episode] = self._captures.pop(slot).finish(progress.episode, progress.blank)
        if slot in self._maps:
            self._finished_maps[progress.episode] = np.array(self._maps.pop(slot))
        self.seconds += perf_counter() - began

    def _render(self, slot: int, final: bool) -> None:
        began, progress, rendered = perf_counter(), self._progress[slot], list[Array]()
        render = functools.partial(self._camera.frame, self._batch, slot, progress, final)

        def frame() -> Array:
            if not rendered:  # only once, though a video and a clip may both want it
                rendered.append(render())
            return rendered[0]

        if slot in self._captures and (final or progress.step % self._camera.options.frame_every == 0):
            self._captures[slot].add(frame)
        if self.sink:
            self.sink.offer(self._batch, slot, frame)
        self.seconds += perf_counter() - began

    def drop(self, slot: int) -> None:
        self._progress.pop(slot, None)
        self._maps.pop(slot, None)
        if slot in self._captures:
            self._captures.pop(slot).discard()

    def attach_to(self, rows: Rows) -> Rows:
        """The rows, with the videos and maps of those episodes that may still get a place in the videos folder."""
        videos, maps, self._finished_videos, self._finished_maps = self._finished_videos, self._finished_maps, {}, {}
        if not (videos or maps):
            return rows
        table, selection = rows.table, self._selection
        wanted = set[int]().union(*(ranking_filter.select(table) for ranking_filter in self._ranking_filters))
        if selection.every:
            wanted.update(
                table["episode"][selection.picks(table["episode"], table["index"], self._full_width)].tolist()
            )
        return replace(
            rows,
            videos={episode: videos[episode] for episode in wanted & videos.keys()},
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
        first_rows, steps = stretches["batch_steps"] - lengths, stretches["index"] % FIRST_STEPS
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
            self._fingerprints, self._observations = np.concatenate([self._fingerprints, new]), []

    def take_finals(self, episodes: Array, lengths: Array, finals: Array) -> None:
        """Adds each final observation if it is large, so that a short episode has a weighted fingerprint too."""
        if self._batch.observation_layout.has_large_leaves:
            self._add(episodes, lengths - 1, finals)

    def remove(self, episodes: Array) -> dict[str, Array]:
        """Removes these episodes' fingerprints, and gives them as the `interim_` fields of Traces."""
        self._convert()
        places = np.array(self._places, np.int64).reshape(-1, 2)
        is_removed, order = np.isin(places[:, 0], episodes), np.argsort(episodes)
        owners = order[np.searchsorted(episodes, places[is_removed, 0], sorter=order)]
        rows = np.flatnonzero(is_removed)[np.argsort(owners, kind="stable")]
        removed = {
            "interim_counts": np.bincount(owners, minlength=len(episodes)).astype(np.uint8),
            "interim_steps": places[rows, 1],
            "interim_fingerprints": self._fingerprints[rows],
        }
        self._places, self._fingerprints = places[~is_removed].ravel().tolist(), self._fingerprints[~is_removed]
        return removed
