"""Has the actors replay the episodes whose videos the recorder wants, and stores their clips."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path

from rollcast.core.errors import RollcastError
from rollcast.core.records import Clip, ReplayJob, Video
from rollcast.core.settings import Settings
from rollcast.envs.headless import blank_frames_advice
from rollcast.recording.montage import write_clip, write_grids
from rollcast.recording.recorder import VideoRequest, writes
from rollcast.rollout.groups import GroupRegistry
from rollcast.rollout.pool import ActorDiedError, ActorPool, Worker
from rollcast.rollout.recorder_client import RecorderClient
from rollcast.rollout.stats import RunStats
from rollcast.runtime.backend import LostError

log = logging.getLogger("rollcast")
SHARE = 0.04  # of the workers' time, while episodes are still being played
QUIET_SECONDS = 5  # a shorter run would only see its videos displaced
CHECK_GROWTH = 1.5  # a ranked episode is checked at once if it is this much longer than any that has been
FLUSH_SECONDS = 10  # that a busy actor is waited for, to finish its clip


class VideoScheduler:
    def __init__(
        self,
        pool: ActorPool,
        recorder: RecorderClient,
        roster: GroupRegistry,
        stats: RunStats,
        folder: Path,
        settings: Settings,
    ) -> None:
        self._folder, self._settings = folder, settings
        self._pool, self._recorder, self._stats = pool, recorder, stats
        self.video_requests: list[VideoRequest] = []  # from the latest receipt
        self._begun: set[int] = set()
        self._spent = 0.0
        self._roster = roster
        self._to_check: set[VideoRequest] = (
            set()
        )  # replayed at once, without drawing, to see whether replays work at all
        self._longest_checked = 0
        self._warned_of_blank = False

    def claim(self) -> VideoRequest | None:
        """A video that can be afforded now, in mid-run."""
        longest = max(self.video_requests, key=lambda video_request: video_request.length, default=None)
        if longest and longest.length > CHECK_GROWTH * self._longest_checked and self._may_switch:
            self._longest_checked = longest.length
            self._to_check.add(longest)
            return longest
        if self._stats.elapsed > QUIET_SECONDS:
            for video_request in self.video_requests:
                affordable = self._spent + video_request.seconds <= SHARE * self._stats.elapsed * self._pool.size
                if affordable and video_request.episode not in self._begun:
                    self._begun.add(video_request.episode)
                    self._spent += video_request.seconds
                    return video_request
        return None

    @property
    def _may_switch(self) -> bool:
        """Whether a run whose replays diverge can go over to live capture."""
        return self._settings.videos.capture == "auto" and all(group.seeded for group in self._roster.groups.values())

    async def film_claimed(self, worker: Worker, video_request: VideoRequest, request: int | None = None) -> None:
        """`request` is the one that the worker is playing."""
        if video_request in self._to_check:
            self._to_check.remove(video_request)
            await self._check(worker, video_request, request)
            return
        began = time.monotonic()
        await self._film(worker, video_request, request)
        self._spent += time.monotonic() - began - video_request.seconds

    async def _check(self, worker: Worker, video_request: VideoRequest, request: int | None) -> None:
        replay_job: ReplayJob | None = await self._recorder.ask("replay_job", video_request.episode)
        if replay_job and self._pool.knows(replay_job.group):
            self._pool.brief(worker, replay_job.group)
            video: Video | None = await worker.ask("check_replay", replay_job, request)
            if video and video.diverged:
                await self._keep(video, replay_job)

    async def _keep(self, video: Video, replay_job: ReplayJob) -> None:
        await self._recorder.ask("keep", video)
        group = self._roster.groups[replay_job.group]
        if video.diverged and group.seeded and group.caveat != "unrepeatable":
            going_on = " Videos are captured live from now on." if self._may_switch else ""
            log.warning(
                f"This run does not repeat: a replay of episode {video.episode} of {group.env} went differently, "
                f"later than the probe looked.{going_on}"
            )
            await self._roster.mark_unrepeatable(group.kind, capture_live=self._may_switch)
            for each in self._pool.workers if self._may_switch else ():
                if each.is_up:
                    each.handle.call("capture_live", group.kind)

    async def film_all(self) -> None:
        """The remaining videos in parallel, the longest first."""
        video_requests = sorted(
            await self._recorder.ask("video_requests"), key=lambda video_request: -video_request.seconds
        )
        self._stats.videos, self._stats.wanted_videos = 0, len(video_requests)
        for video_request, result in zip(video_requests, await self._pool.map(self._film, video_requests), strict=True):
            if isinstance(result, ActorDiedError):
                await self._recorder.ask("keep", Video(video_request.episode, problem=str(result)))
        if self._settings.videos.grid:
            await asyncio.to_thread(writes(write_grids), self._folder, self._settings)
        self._stats.wanted_videos = 0

    async def _film(self, worker: Worker, video_request: VideoRequest, request: int | None = None) -> None:
        replay_job: ReplayJob | None = await self._recorder.ask("replay_job", video_request.episode)
        if replay_job and not self._pool.knows(replay_job.group):
            problem = "It is of an earlier generation or checkpoint. `rollcast replay` renders it."
            await self._recorder.ask("keep", Video(video_request.episode, problem=problem))
        elif replay_job:
            self._pool.brief(worker, replay_job.group)
            video: Video = await worker.ask("render", replay_job, request)
            await self._keep(video, replay_job)
            self._stats.seconds["rendering"] += video.seconds
            self.announce(video)
        self._stats.videos += 1

    def announce(self, video: Video) -> None:
        if not video.problem:
            log.info(f"Video of episode {video.episode}: {video.pace}")
        if video.blank and not self._warned_of_blank:
            self._warned_of_blank = True
            log.warning(f"Every frame of episode {video.episode}'s video is blank. {blank_frames_advice()}")

    async def keep_clip(self, clip: Clip) -> None:
        """The actor that sent it gets no more work until it is stored."""
        videos = clip.videos.values()
        for problem in {video.problem for video in videos} - {""}:
            log.warning(f"The clip from step {clip.step} lacks a slot. {problem}")
        if await asyncio.to_thread(writes(write_clip), self._folder, clip, self._settings):
            whole = Video(0, frames=sum(video.frames for video in videos), seconds=sum(each.seconds for each in videos))
            log.info(f"Clip from step {clip.step}, over {len(videos)} slot(s): {whole.pace}")

    async def flush_clips(self) -> None:
        for worker in self._pool.workers if self._settings.videos.clip_when else ():
            with contextlib.suppress(
                LostError, RollcastError, TimeoutError
            ):  # the run is over, perhaps for that reason
                for clip in await asyncio.wait_for(worker.handle.ask("finish_clips"), FLUSH_SECONDS * worker.is_up):
                    await self.keep_clip(clip)
