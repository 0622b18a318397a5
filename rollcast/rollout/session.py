"""One process's hold on a run: it owns the folder, the pool and the recorder from start to summary."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcast.actors.messages import ActorConfig
from rollcast.core.errors import InputError
from rollcast.core.jobs import Group, first_episodes
from rollcast.core.layout import Spaces
from rollcast.core.settings import MOST_EPISODES, Settings, check_amount
from rollcast.policies.source import PolicySource
from rollcast.recording import run_folder as files
from rollcast.recording.summary import Summary
from rollcast.rollout import progress
from rollcast.rollout.crew import Crew
from rollcast.rollout.description import check_keeps_live_videos, check_same_run, describe, inherited
from rollcast.rollout.episode_work import EpisodeWork
from rollcast.rollout.feed import EpisodeFeed
from rollcast.rollout.fragment_work import FragmentWork
from rollcast.rollout.goals import Goal, StepGoal
from rollcast.rollout.groups import GroupRegistry
from rollcast.rollout.inference_client import InferenceClient
from rollcast.rollout.pool import ActorPool, Worker
from rollcast.rollout.preflight import Preflight
from rollcast.rollout.recorder_client import RecorderClient
from rollcast.rollout.reporting import Reporting
from rollcast.rollout.sinks import UserSinks
from rollcast.rollout.spec import CALLER, Entry, RunSpec
from rollcast.rollout.stats import RunStats
from rollcast.rollout.status import Status
from rollcast.rollout.tasks import cancel
from rollcast.rollout.unused_options import warn_of_unused_options
from rollcast.rollout.videos import VideoScheduler
from rollcast.rollout.weights import WeightStore
from rollcast.runtime.choice import open_backend
from rollcast.runtime.threads import CallerThread

DEFAULT_EPISODES = 100


class Session:
    """The constructor checks what needs no actor, in the caller's thread. The rest runs on one event loop."""

    def __init__(self, env: Any, policy: Any, options: Mapping[str, Any], alone: bool = False) -> None:
        """`alone` says that the caller runs none of its own code until the session is closed."""
        settings = Settings.from_keywords(options)
        self.folder = Path(settings.output.out).expanduser().absolute() if settings.output.out is not None else None
        self._resuming = bool(self.folder and settings.output.resume and files.holds_run(self.folder))
        stored = files.read_description(self.folder) if self.folder and self._resuming else None
        if stored:
            settings = Settings.from_keywords(inherited(stored) | dict(options))
        elif self.folder:
            files.check_unused(self.folder)
        self.settings = settings
        self.spec = RunSpec(env, policy, settings, may_reseed=alone or settings.actors.workers != 0)
        self.config = self._pool_terms = ActorConfig.from_settings(settings)
        if policy is CALLER:  # other actors do the stepping: the pool only probes and replays
            self._pool_terms = replace(
                self.config,
                settings=replace(self.config.settings, actors=replace(settings.actors, workers=1, cpus_per_worker=0)),
            )
        self._description = describe(self.spec.describe(), settings, self.spec.wrappers)
        if stored and self.folder:
            check_keeps_live_videos(self.folder, stored, settings)
            check_same_run(stored, self._description)
            self._description = stored | {
                "settings": self._description["settings"],
                "resumed_by": self._description["command"],
            }
        self.stats = RunStats()
        self.caller_thread = CallerThread.if_free() if alone and settings.actors.workers == 0 else None
        self.summary: Summary | None = None
        self._crew: Crew | None = None
        self._stack = contextlib.AsyncExitStack()
        self.workers: list[Worker] = []  # those that step the environments
        self._upkeep: list[asyncio.Task[None]] = []
        self._work: set[asyncio.Task[Any]] = set()

    @property
    def crew(self) -> Crew:
        assert self._crew, "the session is not open"
        return self._crew

    async def open(self) -> None:
        with self._owned():
            settings, stack = self.settings, self._stack
            lock = stack.enter_context(contextlib.ExitStack())  # released last
            if self.folder and self._resuming:
                lock.callback(files.lock(self.folder).release)
            if settings.output.progress:
                stack.enter_context(progress.logging_to_stderr())
                stack.push_async_callback(cancel, [asyncio.create_task(progress.show(self.stats))])
            backend = await open_backend(settings, self.spec.named_files(), self.caller_thread)
            pool = ActorPool(backend, self._pool_terms)
            stack.push_async_callback(pool.close)
            await pool.grow()
            recorder = RecorderClient(backend)
            stack.push_async_callback(recorder.close)
            self._survey = Preflight(pool, settings, self.stats)
            policies = self.spec.policies
            if settings.policy.shared_inference:
                inference = InferenceClient(backend, settings, policies[""])
                stack.push_async_callback(inference.close)
                policies = {"": await inference.open()}
            entries = await self._examine(self.spec.entries(policies, self._episodes_each))
            self._claim_folder(lock)
            assert self.folder
            recorder.open(self.folder, settings)
            self._roster = GroupRegistry(pool, recorder, settings)
            await self._roster.register(entries)
            self._reporting = Reporting(backend, self.folder, self.stats)
            stack.push_async_callback(self._reporting.close)
            self.workers, self._status = pool.workers, Status(backend, self.folder, self.stats)
            sinks = UserSinks(settings.output.sinks)
            stack.callback(sinks.close)
            filming, publisher = (
                VideoScheduler(pool, recorder, self._roster, self.stats, self.folder, settings),
                WeightStore(),
            )
            publisher.edition = publisher.edition._replace(version=await recorder.ask("read", "latest_version"))
            self._crew = Crew(settings, self._roster.groups, pool, recorder, filming, self.stats, publisher, sinks)
            await self._recount()
            (self.folder / files.SUMMARY).unlink(missing_ok=True)  # it would be out of date
            self._upkeep.append(asyncio.create_task(self._keep_status()))
            self._upkeep.append(asyncio.create_task(self._reporting.keep_current(settings.output.plot_interval)))

    async def _keep_status(self) -> None:
        while True:
            await self._status.write(self.workers)
            await asyncio.sleep(1)

    @property
    def _episodes_each(self) -> int:
        return int(self._description.get("goal", {}).get("episodes") or DEFAULT_EPISODES)

    async def _examine(self, entries: list[Entry]) -> list[Entry]:
        specs = await self._survey.examine([entry.spec for entry in entries])
        return [Entry(spec, entry.episodes) for spec, entry in zip(specs, entries, strict=True)]

    async def register_policies(self, policies: dict[str, PolicySource]) -> None:
        with self._owned():
            await self._roster.register(await self._examine(self.spec.entries(policies, self._episodes_each)))

    def _claim_folder(self, lock: contextlib.ExitStack) -> None:
        """Only now, so that bad input leaves nothing behind."""
        try:
            self.folder = self.folder or files.new_folder(self.spec.env.name).absolute()
            if not self._resuming:
                self.folder.mkdir(parents=True, exist_ok=True)
                lock.callback(files.lock(self.folder).release)
                files.check_unused(self.folder)
            files.write_json(self.folder / files.DESCRIPTION, self._description)
        except OSError as error:
            raise InputError(
                f"The run folder cannot be written: {error}. Make room, or choose another --out."
            ) from None

    def aim(self, episodes: int | None, steps: int | None) -> tuple[int | None, int | None]:
        """Note the run's goal, before it is opened. With none given, a resumed run keeps its own."""
        check_amount(episodes, steps)
        if steps and not self.spec.is_plain:
            raise InputError("With cases or checkpoints, give --episodes for each, and not --steps.")
        if episodes or steps or "goal" not in self._description:
            self._description["goal"] = {"episodes": episodes or (None if steps else DEFAULT_EPISODES), "steps": steps}
        goal = self._description["goal"]
        return (goal["episodes"], goal["steps"]) if self.spec.is_plain else (None, None)

    async def play(
        self, episodes: int | None, steps: int | None, feed: EpisodeFeed | None = None, more: bool = False
    ) -> None:
        """Bring the run to so many episodes or steps, or, with `more`, play so many more. With neither, play all."""
        with self._owned():
            recorder, stats = self.crew.recorder, self.stats
            plan = self._roster.spans()
            await self._recount()
            spans = await recorder.ask(
                "read", "missing", plan if more or not episodes else first_episodes(plan, episodes)
            )
            goal = Goal()
            if episodes or not self.spec.is_plain:
                spans = first_episodes(spans, episodes or MOST_EPISODES)
                stats.wanted_episodes = stats.episodes + stats.errors + sum(span.count for span in spans)
            elif steps:
                stats.wanted_steps = steps + more * stats.steps
                floor = await recorder.ask("read", "next_number")
                goal = StepGoal(spans, stats.wanted_steps - stats.steps, self.crew.groups[0].step_limit, floor)
            await EpisodeWork(self.crew, spans, goal, feed).carry_out()

    async def _recount(self) -> None:
        stats = self.stats
        stats.episodes, stats.errors, stats.steps, stats.returns = await self.crew.recorder.ask("read", "totals")

    @property
    def spaces(self) -> Spaces:
        return self._survey.spaces(next(iter(self.crew.groups.values())).construction)

    async def play_fragments(self, length: int, batch: int, count: int | None, feed: EpisodeFeed) -> None:
        with self._owned():
            self.stats.wanted_steps = count and self.stats.steps + count * length * batch
            await FragmentWork(self.crew, await self._roster.unplayed_tail(), length, batch, count, feed).carry_out()

    async def next_generation(self) -> int:
        groups: dict[int, Group] = await self.crew.recorder.ask("read", "groups")
        return sum(group.individual == 0 for group in groups.values())

    async def play_groups(self, entries: list[Entry], feed: EpisodeFeed) -> None:
        """Add groups, play all their episodes, and render their videos."""
        with self._owned():
            specs = await self._examine(entries)
            spans = await self._roster.register(specs)
            await EpisodeWork(self.crew, spans, Goal(), feed).carry_out()
            for (spec, _), span in zip(specs, spans, strict=True):  # replays need no weights
                self._roster.assign(replace(spec, group=self.crew.groups[span.group], weights=None))
            await self.crew.filming.film_all()

    @contextlib.contextmanager
    def _owned(self) -> Iterator[None]:
        """Marks the running task as one that `close` must end first."""
        task = asyncio.current_task()
        assert task
        self._work.add(task)
        try:
            yield
        finally:
            self._work.discard(task)

    async def stop(self) -> None:
        await cancel(self._work)

    async def render(self) -> None:
        await self.stop()
        with self._owned():
            await self.crew.filming.film_all()
            await self._reporting.draw()

    async def close(self, status: str) -> None:
        """End the actors, write the summary, and let the folder go."""
        async with self._stack:
            await self.stop()
            await cancel(self._upkeep)
            if crew := self._crew:
                facts = {"status": status, "workers": len(self.workers) * (self.settings.actors.workers != 0)}
                facts |= {"folder": str(self.folder), **self.stats.facts()}
                await crew.filming.flush_clips()
                await self._status.write(self.workers)
                await crew.pool.close()
                self.summary = await crew.recorder.ask("finish", facts)
                await self._reporting.write_page()
                await crew.sinks.finish(self.summary)
                warn_of_unused_options(self.summary, self.settings, self.stats)
