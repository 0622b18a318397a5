"""Collects what videos need while episodes play: frames for live capture and for clips, and maps for overlays."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Protocol

import numpy as np

from rollcast.actors.actions import ActionSource
from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.camera import EpisodeProgress
from rollcast.actors.hooks import Hook
from rollcast.actors.messages import ActorConfig
from rollcast.actors.scoring import EpisodeScorer
from rollcast.actors.video_capture import VideoCapture
from rollcast.core.jobs import Job
from rollcast.core.ranking import RankingFilter, rankings
from rollcast.core.records import Array, Clip, Rows, Video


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
