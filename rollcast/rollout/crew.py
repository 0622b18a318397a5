"""The parts of a run that outlive a request, and the way from an actor's report to the records."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rollcast.actors.messages import SampleReport
from rollcast.core.jobs import Group
from rollcast.core.records import ErrorRow, Fault, Rows
from rollcast.core.settings import Settings
from rollcast.rollout.pool import ActorPool
from rollcast.rollout.recorder_client import RecorderClient
from rollcast.rollout.sinks import UserSinks
from rollcast.rollout.stats import RunStats
from rollcast.rollout.videos import VideoScheduler
from rollcast.rollout.weights import WeightStore

log = logging.getLogger("rollcast")


@dataclass(frozen=True)
class Crew:
    settings: Settings
    groups: Mapping[int, Group]
    pool: ActorPool
    recorder: RecorderClient
    filming: VideoScheduler
    stats: RunStats
    publisher: WeightStore
    sinks: UserSinks
    _warned: set[str] = field(default_factory=set)

    async def update(self, worker: int, report: SampleReport) -> None:
        self.stats.update(worker, report)
        for warning in set(report.warnings) - self._warned:
            self._warned.add(warning)
            log.warning(warning)
        for clip in report.clips:
            await self.filming.keep_clip(clip)

    async def record(self, rows: Rows) -> None:
        self.filming.video_requests = await self.recorder.ask("record", rows)
        self.stats.count(rows)
        await self.sinks.add(rows, self.groups[rows.group].name)
        for video in rows.videos.values():
            self.filming.announce(video)

    async def record_for_good(self, worker: int, report: SampleReport, group: int, shift: int = 0) -> None:
        """Where nothing is played again, because the caller has had its steps. `shift` takes an index to a number."""
        if report.rows:
            await self.record(report.rows)
        if errors := [self.error_row(worker, fault, group, fault.episode - shift) for fault in report.faults]:
            await self.recorder.ask("record_errors", errors)
            log.log(logging.DEBUG if self.stats.errors else logging.WARNING, errors[0].error)
            self.stats.errors += len(errors)

    def error_row(self, worker: int, fault: Fault, number: int, index: int) -> ErrorRow:
        group = self.groups[number]
        seed = int(group.seeds(self.settings.env.seed, np.array([index]))[0]) if group.seeded else None
        where = "" if fault.step is None else f" at step {fault.step}"
        text = f"Episode {fault.episode} (seed {seed}) failed{where}:\n{fault.text.rstrip()}"
        return ErrorRow(fault.episode, number, index, seed, worker, text)
