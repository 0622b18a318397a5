"""Has the actors replay the episodes whose videos the recorder wants, and stores their clips."""

import asyncio
import contextlib
import logging
import math
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from rollcast.actors.actor import Actor
from rollcast.actors.camera import may_draw_from_states, plan_capture
from rollcast.data.records import ALL_STEPS, Clip, Video
from rollcast.data.warnings import Warnings
from rollcast.envs.installed import blank_frames_advice
from rollcast.errors import RollcastError
from rollcast.media.video import JOINED_FORMATS
from rollcast.options.settings import Settings
from rollcast.recording.ledger import Ledger
from rollcast.recording.recorder import Recorder, VideoRequest
from rollcast.recording.videos import clip_files, outdated_grids
from rollcast.rollout.audit import Auditor
from rollcast.rollout.pool import ActorPool, Worker
from rollcast.rollout.progress import RunStats
from rollcast.rollout.recorder_client import RecorderClient
from rollcast.rollout.registry import GroupRegistry
from rollcast.rollout.video_parts import Cost, cut_into_parts, joined
from rollcast.runtime.supervisor import ActorDiedError

log = logging.getLogger("rollcast")
SHARE = 0.04  # of the workers' time, while episodes are still being played
QUIET_SECONDS = 5  # a shorter run would only see its videos displaced
CHECK_GROWTH = 1.5  # a ranked episode is checked at once if it is this much longer than any that has been
LEAST_PART_SECONDS = 0.5  # of drawing. Each part costs a first frame, and perhaps a build
OF_AN_EARLIER_GROUP = "It is of an earlier generation or checkpoint. `rollcast replay` renders it."
FLUSH_SECONDS = 10  # that a busy actor is waited for, to finish its clip


class VideoScheduler:
    """Schedules replays. They get a small share of the workers' time during the run, and the rest come at its end.

    It also has some episodes replayed early with no rendering, to learn in time whether replays work at all.
    """

    def __init__(
        self,
        pool: ActorPool,
        recorder: RecorderClient,
        registry: GroupRegistry,
        stats: RunStats,
        folder: Path,
        settings: Settings,
        auditor: Auditor,
        warnings: Warnings,
    ) -> None:
        self._auditor, self._warnings = auditor, warnings
        self._pool, self._recorder, self._registry, self._stats = pool, recorder, registry, stats
        self._folder, self._settings = folder, settings
        self.wanted: list[VideoRequest] = []  # from the recorder's latest answer
        self._claimed: set[int] = set()
        self._drawn_whole: set[int] = set()  # the groups whose frames depend on earlier frames, or on the node
        self._to_check: set[VideoRequest] = set()
        self._seconds_spent, self._longest_checked, self._has_warned_of_blank = 0.0, 0, False

    def claim(self) -> VideoRequest | None:
        """A replay that can be afforded now, in the middle of the run."""
        longest = max(self.wanted, key=lambda request: request.length, default=None)
        if (
            longest
            and longest.length > CHECK_GROWTH * self._longest_checked
            and self._may_switch_to_live(longest.group)
        ):
            self._longest_checked = longest.length
            self._to_check.add(longest)
            return longest
        if self._stats.elapsed > QUIET_SECONDS:
            for request in self.wanted:
                affordable = self._seconds_spent + request.seconds <= SHARE * self._stats.elapsed * self._pool.size
                if affordable and request.episode not in self._claimed and not self._waits_for_the_end(request.group):
                    self._claimed.add(request.episode)
                    self._seconds_spent += request.seconds
                    return request
        return None

    def _waits_for_the_end(self, group: int) -> bool:
        """A copy that does not repeat must not be closed for a video, while it has episodes to play."""
        spec = self._pool.specs.get(group)
        return bool(spec and spec.group.capture == "states" and spec.group.holds_one_copy)

    def _may_switch_to_live(self, group: int) -> bool:
        spec = self._pool.specs.get(group)
        replays = spec and not spec.group.captures_as_it_plays
        return bool(spec and replays and plan_capture(spec.group, self._settings.videos).may_switch_to_live)

    async def replay_claimed(self, worker: Worker, request: VideoRequest, work: int | None = None) -> None:
        """`work` is the number of the work that the worker is sampling for."""
        if request not in self._to_check:
            began = time.monotonic()
            await self._finish(worker, await self._render(worker, request, ALL_STEPS, work), request.group, work)
            self._seconds_spent += time.monotonic() - began - request.seconds  # `claim` counted the estimate
            return
        self._to_check.remove(request)
        if job := await self._recorder.read(Ledger.replay_job, request.episode):
            self._pool.assign(worker, job.group)
            video = await worker.call(Actor.check_replay, job, work)
            if video and video.diverged:
                await self._store(worker, video, job.group, work)

    async def render_remaining(self, grids_within: str = "") -> None:
        """Renders all the videos that are still wanted, on all workers. Grids can be limited to one subfolder."""
        wanted = await self._recorder.call(Recorder.video_requests)
        if hopeless := [Video(each.episode, problem=each.problem) for each in wanted if each.problem]:
            await self._recorder.call(Recorder.store_videos, *hopeless)
        requests = [each for each in wanted if not each.problem]
        self._stats.videos, self._stats.wanted_videos = 0, len(requests)
        cuts = cut_into_parts(list(map(self._cost_of, requests)), self._pool.size)
        if misfits := await self._render_in_parts(dict(zip(requests, cuts, strict=True))):
            await self._render_in_parts({request: [ALL_STEPS] for request in misfits})
        if self._settings.videos.grid:
            grids = outdated_grids(self._folder, self._settings, grids_within)
            while grid := await asyncio.to_thread(next, grids, None):
                await self._recorder.call(Recorder.store_grid, *grid)
        self._stats.wanted_videos = 0

    def _cost_of(self, request: VideoRequest) -> Cost:
        spec = self._pool.specs.get(request.group)
        stats = self._stats
        frames = self._settings.frames
        cost = Cost(request.seconds, math.inf, request.length, frames.frame_every)
        if (
            not spec
            or spec.group.in_order
            or request.group in self._drawn_whole
            or frames.video_format not in JOINED_FORMATS
        ):
            return cost
        replay = stats.seconds["environment"] / max(1, stats.worker_steps.total()) * request.length
        return cost._replace(least_seconds=max(LEAST_PART_SECONDS, replay / 2))

    async def _render_in_parts(self, cuts: dict[VideoRequest, list[range]]) -> list[VideoRequest]:
        """The longest parts come first. Gives the videos whose parts did not fit together."""
        drawn = defaultdict[VideoRequest, dict[range, Video]](dict)
        misfits = list[VideoRequest]()

        async def render(worker: Worker, task: tuple[VideoRequest, range]) -> None:
            request, part = task
            own = await self._render(worker, request, part)
            drawn[request][part] = own
            if len(drawn[request]) == len(cuts[request]):
                parts = list(map(drawn.pop(request).__getitem__, cuts[request]))
                if video := await asyncio.to_thread(joined, parts, self._settings.frames.video_format):
                    await self._finish(worker, video, request.group)
                else:
                    misfits.append(request)
                    self._drawn_whole.add(request.group)

        def seconds(task: tuple[VideoRequest, range]) -> float:
            request, part = task
            return request.seconds * len(range(request.length + 1)[part.start : part.stop]) / (request.length + 1)

        tasks = sorted(((request, part) for request in cuts for part in cuts[request]), key=seconds, reverse=True)
        for (request, _), result in zip(tasks, await self._pool.map(render, tasks), strict=True):
            if isinstance(result, ActorDiedError):
                await self._recorder.call(Recorder.store_videos, Video(request.episode, problem=str(result)))
        return misfits

    async def _render(self, worker: Worker, request: VideoRequest, part: range, work: int | None = None) -> Video:
        if not (job := await self._recorder.read(Ledger.video_job, request.episode)):
            return Video(request.episode, problem="Its actions were not kept.")
        if job.group not in self._pool.specs:
            return Video(request.episode, problem=OF_AN_EARLIER_GROUP)
        self._pool.assign(worker, job.group)
        return await worker.call(Actor.render_replay, job, work, part)

    async def _finish(self, worker: Worker, video: Video, group: int, work: int | None = None) -> None:
        await self._store(worker, video, group, work)
        self._stats.seconds["rendering"] += video.seconds
        self._stats.videos += 1
        self.announce(video)

    async def _store(self, worker: Worker, video: Video, group: int, work: int | None) -> None:
        if video.diverged and await self._auditor.is_from_before_a_change(video.episode):
            video = Video(video.episode, problem="It was played before the change that --allow-changes let pass.")
        await self._recorder.call(Recorder.store_videos, video)
        if not video.diverged:
            return
        spec = self._pool.specs[group]
        switches = self._may_switch_to_live(group)
        if spec.group.seeded and (switches or spec.group.traits.caveat != "unrepeatable"):
            await self._auditor.suspect(video.episode, group)
            log.warning(
                f"This run does not repeat: a replay of episode {video.episode} of {spec.group.env} went differently, "
                "at a later step than the check before the run "
                f"reached.{' Videos are captured as episodes play from now on.' if switches else ''}"
            )
            await self._registry.mark_unrepeatable(spec.env_family, capture_live=switches)
            if switches and may_draw_from_states(spec.group, self._settings.videos):
                trial = self._pool.backend.put(replace(spec, weights=None))
                if use := await worker.call(Actor.probe_states, trial, work):
                    for each in [each for each in self._pool.specs.values() if each.scene_key == spec.scene_key]:
                        own = each.group.with_traits(draws_from_states=use)
                        await self._registry.replace_group(replace(own, capture="states"))

    def announce(self, video: Video) -> None:
        if not video.problem:
            log.info(f"Video of episode {video.episode}: {video.pace}")
        if video.blank and not self._has_warned_of_blank:
            self._has_warned_of_blank = True
            self._warnings.add(f"Every frame of episode {video.episode}'s video is blank. {blank_frames_advice()}")

    async def store_clip(self, clip: Clip) -> None:
        """The actor that sent it gets no more work until it is stored."""
        videos = clip.videos.values()
        for problem in {video.problem for video in videos} - {""}:
            self._warnings.add(f"The clip from step {clip.step} lacks a slot. {problem}")
        if by_stem := await asyncio.to_thread(clip_files, clip, self._settings):
            await self._recorder.call(Recorder.store_clips, by_stem)
            whole = Video(0, frames=sum(video.frames for video in videos), seconds=sum(each.seconds for each in videos))
            log.info(f"Clip from step {clip.step}, over {len(videos)} slot(s): {whole.pace}")

    async def store_unfinished_clips(self) -> None:
        """Errors are passed over: the run is ending, perhaps because of one."""
        if not self._settings.videos.clip_when:
            return
        for worker in self._pool.workers:
            with contextlib.suppress(ActorDiedError, RollcastError, TimeoutError):
                async with asyncio.timeout(FLUSH_SECONDS if worker.is_up else 0):
                    clips = await worker.call(Actor.finish_clips)
                for clip in clips:
                    await self.store_clip(clip)
