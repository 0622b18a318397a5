"""The lifetime of a run in this process. `run`, `Rollout` and `make_vec` all open and close theirs here."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol, Self

from rollcast.actors.scoring import success_kind
from rollcast.analysis.results import Summary
from rollcast.data.arrays import LONGEST_VECTOR, Selector
from rollcast.data.layout import Spaces
from rollcast.data.warnings import warn
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError
from rollcast.options.settings import Settings
from rollcast.plan.preflight import Preflight
from rollcast.plan.spec import as_mixed
from rollcast.recording import run_folder as files
from rollcast.recording.ledger import Ledger
from rollcast.recording.recorder import Recorder
from rollcast.recording.trust import Trust
from rollcast.rollout import progress
from rollcast.rollout.audit import Auditor
from rollcast.rollout.curriculum import Curriculum, why_no_mixing
from rollcast.rollout.inference import InferenceClient
from rollcast.rollout.ingest import Ingest
from rollcast.rollout.node_check import NodeCheck
from rollcast.rollout.pool import ActorPool, WeightStore
from rollcast.rollout.probing import ProbeScheduler
from rollcast.rollout.progress import RunStats, StatusFile
from rollcast.rollout.recorder_client import Findings, RecorderClient
from rollcast.rollout.registry import EpisodeNumbers, GroupRegistry
from rollcast.rollout.reporting import PAUSE_FACTOR, Reporting, prepare_first_page
from rollcast.rollout.runner import Runner
from rollcast.rollout.sinks import UserSinks
from rollcast.rollout.tracking import trackings
from rollcast.rollout.videos import VideoScheduler
from rollcast.runtime.choice import open_backend
from rollcast.runtime.local import LocalBackend
from rollcast.runtime.output import logging_to_stderr
from rollcast.runtime.store import with_urls
from rollcast.runtime.tasks import CallerThread, LoopThread, TaskOwner

log = logging.getLogger("rollcast")
WATCH_SECONDS = 0.5


def warn_of_unused_options(summary: Summary, settings: Settings, stats: RunStats) -> None:
    lacks_signal = stats.new_episodes and not stats.has_success and summary["success_rate"] is None
    if settings.videos.failed and lacks_signal:
        warn("--failed found no success signal in info['is_success'] or info['success']. Set --success.")
    if success_kind(settings.scoring.success) == "key" and lacks_signal:
        warn(f"--success found no {settings.scoring.success!r} in any episode's info. Check its spelling.")
    is_new = stats.new_episodes == stats.episodes  # a resumed run inherits the option, perhaps as its release's default
    if settings.scoring.success_when != "auto" and settings.scoring.success is None and lacks_signal and is_new:
        warn("--success-when found no success signal in info['is_success'] or info['success']. Set --success.")
    if stats.new_episodes:
        for path in settings.scoring.record:
            selector = Selector.parse(path)
            if not any(name.startswith(selector.name) for name in stats.recorded):
                other = "" if selector.at_start or selector.summed else f", or try start:{path}"
                kinds = (
                    f"finite numbers{'' if selector.summed else ' and texts'}, and vectors of up to {LONGEST_VECTOR}"
                )
                warn(f"--record found nothing at {path!r}. Check its spelling{other}. It takes {kinds}.")
    ranked = summary["videos"] or summary["missing_videos"]
    if (settings.videos.best or settings.videos.worst) and summary["episodes"] and not ranked:
        warn(f"No episode was ranked: --rank-by {settings.plain().scoring.rank_by} gave no number at an episode's end.")


class SideWork(Protocol):
    """Work that goes on beside a session's streams, and must end before its summary is written."""

    async def wait(self) -> None: ...
    async def close(self, error: BaseException | None) -> None: ...


class Session:
    """Starts a run's parts in order, and ends them. Use it in `with` or in `async with`.

    Leaving by any path ends the actors and writes the summary. Leaving without an error first renders the videos.
    The parts run on an event loop in a thread of its own, `thread`, so actors are served while the caller computes.
    """

    def __init__(self, preflight: Preflight, last_check: Callable[[GroupSpec], Awaitable[None]] | None = None) -> None:
        """`last_check` is awaited with the probed group, before anything is written."""
        self._last_check = last_check
        self.preflight, self.settings, self.spec = preflight, preflight.settings, preflight.spec
        self.folder, self.stats, self.tasks = preflight.folder, RunStats(), TaskOwner()
        self.summary: Summary | None = None
        self.side_work: SideWork | None = None
        self._trackings = trackings(self.settings.output.track)
        self._upload = preflight.place.upload
        self._is_open, self._closing = False, contextlib.AsyncExitStack()
        runs_envs_here = preflight.caller_waits and self.settings.actors.workers == 0
        self._caller_thread = CallerThread.if_free() if runs_envs_here else None

    def __enter__(self) -> Self:
        self.thread = LoopThread(self._caller_thread)
        try:
            self.thread.block(self._open())
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self.thread.block(self.render())
        except BaseException as late_error:
            error = late_error
            raise
        finally:
            try:
                self.thread.block(self._close(error))
            finally:
                self.thread.stop()

    async def __aenter__(self) -> Self:
        self.thread = LoopThread()
        try:
            await self.thread.wait(self._open())
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                await self.thread.wait(self.render())
        except BaseException as late_error:
            error = late_error
            raise
        finally:
            closing = self.thread.submit(self._close(error))
            try:
                await asyncio.shield(asyncio.wrap_future(closing))
            finally:
                closing.exception()  # waits even if this task is cancelled again: nothing may be left running
                self.thread.stop()

    async def _open(self) -> None:
        with self.tasks.foreground():
            settings, closing = self.settings, self._closing
            lock = closing.enter_context(contextlib.ExitStack())  # it is released last
            if self.folder and self.preflight.is_resuming:
                files.check_no_writer(self.folder)
            if settings.output.progress:
                closing.enter_context(logging_to_stderr())
                self.tasks.start_background(functools.partial(progress.show, self.stats))
            backend = await open_backend(settings, self.spec.named_files(), self._caller_thread)
            closing.push_async_callback(backend.close)
            self.tasks.start_background(backend.relay_output)
            self.tasks.start_background(backend.watch_head)
            if not backend.is_in_process:
                self.tasks.start_background(functools.partial(prepare_first_page, bool(settings.env.vary)))
            # Where the caller acts, other actors step the environments. The pool then only probes and replays.
            workers = (
                replace(settings.actors, workers=1, cpus_per_worker=0) if self.spec.caller_acts else settings.actors
            )
            self.pool = ActorPool(backend, self.preflight.actor_config, workers)
            closing.push_async_callback(self.pool.close)
            await self.pool.grow()
            self.recorder = RecorderClient(backend)
            closing.push_async_callback(self.recorder.close)
            policies = self.spec.policies
            if settings.policy.shared_inference:
                inference = InferenceClient(backend, settings.policy, policies[""])
                closing.push_async_callback(inference.close)
                policies = {"": await inference.open()}
                self.tasks.start_background(inference.keep_alive)
            names_slots = (
                settings.actors.envs_per_worker or settings.videos.clip_when or settings.videos.slot is not None
            )
            may_narrow = self.preflight.caller_waits and not names_slots
            self.probes = ProbeScheduler(self.pool, settings.videos, self.stats, may_narrow)
            await self.preflight.check_simulator(self.pool)
            specs = await self.preflight.check_groups(self.preflight.group_specs(policies), self.probes)
            await self.preflight.check_last_episode(specs, self.pool)
            if self._last_check:
                await self._last_check(specs[0])
            with self.preflight.warnings.current():
                self.preflight.note_findings(specs, self.probes.versions)
            folder = self._claim_folder(lock)
            await self._start_upload(lock)
            is_mixed = self._mixes(specs)
            await self._start_recording(folder, is_mixed)
            backend.keep_output_in(folder / files.LOGS, self.preflight.warnings.scrubber)
            if is_mixed:
                await self.curriculum.begin_with(list(map(as_mixed, specs, self.spec.cases)))
            else:
                await self.registry.register(specs)
            await self.nodes.resume(self.recorder, self.auditor)
            await self.recorder.call(Recorder.begin)
            self._is_open = True
            for tracking in self._trackings:
                tracking.open(folder, self.recorder, self.preflight.warnings)
                closing.callback(tracking.close)
                self.tasks.start_background(tracking.keep_current)
            await self.findings.store_warnings()  # a tracker has withdrawn that of an earlier run
            await self._sinks.catch_up()

    async def _start_upload(self, last: contextlib.ExitStack) -> None:
        """It ends with `last`, once all else has written its files."""
        if not (upload := self._upload):
            return

        async def watch() -> None:
            while not upload.failure:  # noqa: ASYNC110 - another thread sets it
                await asyncio.sleep(WATCH_SECONDS)
            raise upload.failure

        last.callback(lambda: upload.finish(is_hurried=not self.summary or self.summary.status != "finished"))
        await asyncio.to_thread(upload.start)
        self.tasks.start_background(watch)

    @property
    def may_mix(self) -> bool:
        """A suite, a run in order and several policies keep to their set counts of episodes."""
        return "" in self.spec.policies and not (
            self.preflight.caller_waits or self.preflight.suite or self.settings.env.in_order
        )

    def _mixes(self, specs: list[GroupSpec]) -> bool:
        if not self.may_mix or self.spec.is_plain:
            return False
        if problem := why_no_mixing(specs[0], specs[1:]):
            log.warning(f"Streams play these cases one after another, and then end: {problem}.")
        return not problem

    def _new_probes(self) -> tuple[ActorPool, ProbeScheduler]:
        workers = replace(self.settings.actors, workers=1, cpus_per_worker=0, gpus_per_worker=0)
        pool = ActorPool(self.pool.backend, self.preflight.actor_config, workers)
        return pool, self.probes.on(pool)

    def _claim_folder(self, lock: contextlib.ExitStack) -> Path:
        """The first write. Every check has been made by now."""
        try:
            folder = self.folder = self.folder or files.new_folder(self.preflight.description["env"]).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            lock.callback(files.lock(folder).release)
            if not self.preflight.is_resuming:
                files.check_unused(folder)  # another run may have taken it meanwhile
            files.write_json(folder / files.DESCRIPTION, self.preflight.description)
            if self.preflight.is_trusted:
                Trust(self.preflight.description).add()
        except OSError as error:
            raise InputError(
                f"The run folder cannot be written: {error}. Make room or allow writing, or choose another --out."
            ) from None
        return folder

    async def _start_recording(self, folder: Path, is_mixed: bool) -> None:
        settings, pool, recorder, stats = self.settings, self.pool, self.recorder, self.stats
        recorder.open(folder, settings)
        stats.set_totals(await recorder.call(Recorder.totals))
        self.weights = WeightStore(await recorder.read(Ledger.latest_version))
        numbers = EpisodeNumbers(await recorder.read(Ledger.spans), self.spec.is_plain or is_mixed)
        description, warnings = self.preflight.description, self.preflight.warnings
        stored = await recorder.read(Ledger.groups)
        self.registry = GroupRegistry(pool, recorder, numbers, stored, Trust(description))
        self.curriculum = Curriculum(self.spec, settings.env.seed, pool, self.registry, self._new_probes, stored)
        self._closing.push_async_callback(self.curriculum.close)
        self.findings = Findings(recorder, warnings)
        self.auditor = Auditor(pool, recorder, self.registry, self.weights, self.findings, stats, settings, description)
        self.nodes = NodeCheck(pool, self.findings, stats)
        self.videos = VideoScheduler(pool, recorder, self.registry, stats, folder, settings, self.auditor, warnings)
        await self.findings.store_warnings()
        self._sinks = UserSinks(settings.output, recorder, folder, warnings.add)
        self._closing.callback(self._sinks.close)
        self.ingest = Ingest(
            recorder,
            self.videos,
            self._sinks,
            stats,
            pool.specs,
            settings.env.seed,
            self.findings,
            self.auditor,
            self.curriculum,
        )
        self.runner = Runner(
            self.preflight,
            self.tasks,
            pool,
            recorder,
            self.registry,
            self.probes,
            self.weights,
            self.ingest,
            self.videos,
            self.auditor,
            self.nodes,
        )
        self._reporting = Reporting(pool.backend, recorder, folder, stats, warnings)
        self._closing.push_async_callback(self._reporting.close)
        self.status_file = StatusFile(pool.backend, recorder, stats, pool.workers)
        self.tasks.start_background(self.status_file.keep_current)
        self.tasks.start_background(self._watch_named_files)
        self.tasks.start_background(functools.partial(self._reporting.keep_current, settings.output.plot_interval))

    async def _watch_named_files(self) -> None:
        """So that a run which is killed has noted the files that it writes."""
        checksums = self.preflight.checksums
        while True:
            began = time.monotonic()
            if await asyncio.to_thread(checksums.drop_written_files):
                await self.recorder.call(Recorder.note, {"checksums": checksums.current})
            await asyncio.sleep(max(WATCH_SECONDS, PAUSE_FACTOR * (time.monotonic() - began)))

    def close_later(self, close: Callable[[], Awaitable[None]]) -> None:
        self._closing.push_async_callback(close)

    @property
    def spaces(self) -> Spaces:
        spaces = next(iter(self.pool.specs.values())).spaces
        assert spaces
        return spaces

    async def render(self) -> None:
        """Stops any sampling, and brings the videos and the plots up to date."""
        await self.tasks.cancel_foreground()
        with self.tasks.foreground():
            if self.side_work:
                await self.side_work.wait()
            if self.stats.has_success or self.preflight.is_resuming:
                await self.findings.check_success_rule()
            await self._sinks.catch_up()
            await self.videos.render_remaining()
            await self.auditor.finish()
            await self._reporting.draw()

    async def _close(self, error: BaseException | None) -> None:
        async with self._closing:
            await self.tasks.cancel_foreground()
            await self.tasks.cancel_background()
            status = "finished" if error is None else "failed" if isinstance(error, Exception) else "interrupted"
            try:
                if self.side_work:
                    await self.side_work.close(error)
            finally:
                if self._is_open:
                    await self._finish(status)
        if error is None:
            self.tasks.raise_failure()

    async def _finish(self, status: str) -> None:
        workers = 0 if self.settings.actors.workers == 0 else len(self.status_file.workers)
        facts = {"status": status, "workers": workers, "folder": with_urls(self.folder), **self.stats.facts()}
        if self.pool.backend.is_lost:
            self.recorder.move_to(LocalBackend())
        else:
            await self.videos.store_unfinished_clips()
        await self.status_file.write()
        await self.pool.close()
        summary = await self.recorder.call(Recorder.summarise, facts)
        with self.preflight.warnings.current():
            warn_of_unused_options(summary, self.settings, self.stats)
        self.preflight.checksums.drop_written(self.pool.backend.is_in_process)
        written = self.preflight.warnings.kept()
        summary = await self._write_summary(summary)
        await self._sinks.finish(summary)
        await asyncio.gather(*(each.finish(summary, self.preflight.warnings) for each in self._trackings))
        if self.preflight.warnings.kept() != written:  # a sink has failed on the summary
            await self._write_summary(summary)

    async def _write_summary(self, summary: Summary) -> Summary:
        found = {"warnings": self.preflight.warnings.kept(), "checksums": self.preflight.checksums.current}
        self.summary = await self.recorder.call(Recorder.finish, summary, found)
        await self._reporting.write_page()
        return self.summary
