"""The way from an actor's report to the recorder, the running totals and the user's sinks."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rollcast.actors.messages import SampleReport
from rollcast.data.records import Clip, Earlier, ErrorRow, Fault, Rows, Video
from rollcast.data.success import has_lost_its_start
from rollcast.data.variation import shown_values
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import printable
from rollcast.recording.ledger import Ledger
from rollcast.recording.recorder import Recorder
from rollcast.rollout.audit import Auditor
from rollcast.rollout.curriculum import Curriculum
from rollcast.rollout.progress import RunStats
from rollcast.rollout.recorder_client import Findings, RecorderClient
from rollcast.rollout.sinks import UserSinks
from rollcast.rollout.videos import VideoScheduler

log = logging.getLogger("rollcast")
TRACEBACKS_SHOWN = 3
FIRST_SUCCESS_CHECK = 32  # episodes, before which "nearly all" says too little


def _of_last_case(rows: Rows) -> Rows:
    return replace(rows.select(rows.groups == rows.groups[-1]), group=int(rows.groups[-1]))


class Ingest:
    """Takes in reports. Which of their episodes count is decided before, by whoever asked for them."""

    def __init__(
        self,
        recorder: RecorderClient,
        videos: VideoScheduler,
        sinks: UserSinks,
        stats: RunStats,
        specs: Mapping[int, GroupSpec],
        run_seed: int,
        findings: Findings,
        auditor: Auditor,
        curriculum: Curriculum,
    ) -> None:
        self._recorder, self._videos, self._sinks, self.stats = recorder, videos, sinks, stats
        self._specs, self._run_seed = specs, run_seed
        self.findings, self._auditor, self.curriculum = findings, auditor, curriculum
        self._next_success_check = FIRST_SUCCESS_CHECK

    async def note_progress(self, reports: Mapping[int, SampleReport]) -> None:
        """Takes all but the episodes from some workers' reports. Their clips of the same steps become one."""
        clips: dict[int, dict[int, Video]] = defaultdict(dict)
        for worker, report in reports.items():
            self.stats.add_report(worker, report)
            for warning in report.warnings:
                await self.findings.warn(warning)
            for clip in report.clips:
                clips[clip.step].update(clip.videos)
        for step, videos in clips.items():
            await self._videos.store_clip(Clip(step, videos))

    async def record(self, rows: Rows) -> None:
        self._videos.wanted = await self._recorder.record(rows)
        self.stats.add_rows(rows)
        await self._sinks.add(rows.table["episode"])
        for video in rows.videos.values():
            self._videos.announce(video)
        self._auditor.note(rows if rows.drawn is None or not len(rows) else _of_last_case(rows))
        if self.stats.episodes >= self._next_success_check and has_lost_its_start(rows.table):
            self._next_success_check = 2 * self.stats.episodes
            await self.findings.check_success_rule(FIRST_SUCCESS_CHECK)

    async def refuse_misfits(self, worker: int, group: int, faults: list[Fault]) -> None:
        for fault in sorted(faults, key=lambda fault: not fault.certain):
            if fault.fatal:
                await self.findings.refuse(self.error_row(worker, group, fault).error)

    async def earlier_episodes(self, group: int, index: int) -> Earlier:
        return await self._recorder.read(Ledger.earlier_episodes, group, index)

    async def record_errors(self, errors: list[ErrorRow]) -> None:
        if errors:
            await self._recorder.call(Recorder.record_errors, errors)
            await self._sinks.add([error.episode for error in errors])
        for error in errors:
            self.stats.errors += 1
            # While no episode has finished, the run may be about to stop with the same traceback.
            if self.stats.errors <= (TRACEBACKS_SHOWN if self.stats.episodes else 1):
                log.warning("\n".join(map(printable, error.error.splitlines())))

    async def record_without_retries(self, worker: int, group: int, report: SampleReport) -> None:
        """Records episodes that cannot be played again, because their steps have already reached the caller."""
        if report.rows:
            await self.record(report.rows)
        await self.refuse_misfits(worker, group, report.faults)
        await self.record_errors([self.error_row(worker, group, fault) for fault in report.faults])

    def error_row(self, worker: int, group_number: int, fault: Fault) -> ErrorRow:
        if self._specs[group_number].group.is_mixed:
            group_number = self.curriculum.group_at(fault.index) if fault.drawn is None else fault.drawn
        group = self._specs[group_number].group
        seed = int(group.seeds(self._run_seed, np.array([fault.index]))[0]) if group.seeded else None
        where = "" if fault.step is None else f" at step {fault.step}"
        group_name = f" of {'the case ' if group.name == group.case else ''}{group.name!r}" if group.name else ""
        values = f", {shown_values(group.variation.values_at(fault.index))}" if group.varied else ""
        text = f"Episode {fault.episode} (seed {seed}{values}){group_name} failed{where}:\n{fault.text.rstrip()}"
        return ErrorRow(fault.episode, group_number, fault.index, seed, worker, self.findings.warnings.scrubber(text))
