"""One process's hold on a run: it owns the folder, the pool and the recorder from start to summary."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcast.actors.messages import Terms
from rollcast.core.errors import InputError
from rollcast.core.jobs import Group, first_episodes
from rollcast.core.layout import Spaces
from rollcast.core.settings import MOST_EPISODES, Settings, check_amount
from rollcast.policies.source import PolicySource
from rollcast.recording import folder as files
from rollcast.recording.summary import Summary
from rollcast.rollout import progress
from rollcast.rollout.crew import Crew
from rollcast.rollout.description import check_keeps_live_videos, check_same_run, describe, inherited
from rollcast.rollout.feed import Feed
from rollcast.rollout.filming import Filming
from rollcast.rollout.fragment_request import FragmentRequest
from rollcast.rollout.gaps import warn_of_gaps
from rollcast.rollout.goals import Goal, StepGoal
from rollcast.rollout.inference_link import InferenceLink
from rollcast.rollout.lineup import CALLER, Entry, Lineup
from rollcast.rollout.pool import Pool, Worker
from rollcast.rollout.publisher import Publisher
from rollcast.rollout.recorder_link import RecorderLink
from rollcast.rollout.reporting import Reporting
from rollcast.rollout.request import Request
from rollcast.rollout.roster import Roster
from rollcast.rollout.sinks import UserSinks
from rollcast.rollout.status import Status
from rollcast.rollout.survey import Survey
from rollcast.rollout.tally import Tally
from rollcast.rollout.tasks import cancel
from rollcast.runtime.choice import open_backend
from rollcast.runtime.threads import CallerThread

DEFAULT_EPISODES = 100


class Session:
    """The constructor checks what needs no actor, in the caller's thread. The rest runs on one event loop."""

    def __init__(self, env: Any, policy: Any, options: Mapping[str, Any], alone: bool = False) -> None:
        """`alone` says that the caller runs none of its own code until the session is closed."""
        settings = Settings.from_keywords(options)
        self.folder = Path(settings.out).expanduser().absolute() if settings.out is not None else None
        self._resuming = bool(self.folder and settings.resume and files.holds_run(self.folder))
        stored = files.read_description(self.folder) if self.folder and self._resuming else None
        if stored:
            settings = Settings.from_keywords(inherited(stored) | dict(options))
        elif self.folder:
            files.check_unused(self.folder)
        self.settings = settings
        self.lineup = Lineup(env, policy, settings, may_reseed=alone or settings.workers != 0)
        self.terms = self._pool_terms = Terms.from_settings(settings)
        if policy is CALLER:  # other actors do the stepping: the pool only probes and replays
            self._pool_terms = replace(self.terms, settings=replace(self.terms.settings, workers=1, cpus_per_worker=0))
        self._description = describe(self.lineup.describe(), settings, self.lineup.wrappers)
        if stored and self.folder:
            check_keeps_live_videos(self.folder, stored, settings)
            check_same_run(stored, self._description)
            self._description = stored | {
                "settings": self._description["settings"],
                "resumed_by": self._description["command"],
            }
        self.tally = Tally()
        self.caller_thread = CallerThread.if_free() if alone and settings.workers == 0 else None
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
            if settings.progress:
                stack.enter_context(progress.speaking())
                stack.push_async_callback(cancel, [asyncio.create_task(progress.show(self.tally))])
            backend = await open_backend(settings, self.lineup.named_files(), self.caller_thread)
            pool = Pool(backend, self._pool_terms)
            stack.push_async_callback(pool.close)
            await pool.grow()
            recorder = RecorderLink(backend)
            stack.push_async_callback(recorder.close)
            self._survey = Survey(pool, settings, self.tally)
            policies = self.lineup.policies
            if settings.shared_inference:
                inference = InferenceLink(backend, settings, policies[""])
                stack.push_async_callback(inference.close)
                policies = {"": await inference.open()}
            entries = await self._examine(self.lineup.entries(policies, self._episodes_each))
            self._claim_folder(lock)
            assert self.folder
            recorder.open(self.folder, settings)
            self._roster = Roster(pool, recorder, settings)
            await self._roster.enrol(entries)
            self._reporting = Reporting(backend, self.folder, self.tally)
            stack.push_async_callback(self._reporting.close)
            self.workers, self._status = pool.workers, Status(backend, self.folder, self.tally)
            sinks = UserSinks(settings.sinks)
            stack.callback(sinks.close)
            filming, publisher = Filming(pool, recorder, self._roster, self.tally, self.folder, settings), Publisher()
            publisher.edition = publisher.edition._replace(version=await recorder.ask("read", "latest_version"))
            self._crew = Crew(settings, self._roster.groups, pool, recorder, filming, self.tally, publisher, sinks)
            await self._recount()
            (self.folder / files.SUMMARY).unlink(missing_ok=True)  # it would be out of date
            self._upkeep.append(asyncio.create_task(self._keep_status()))
            self._upkeep.append(asyncio.create_task(self._reporting.keep_current(settings.plot_interval)))

    async def _keep_status(self) -> None:
        while True:
            await self._status.write(self.workers)
            await asyncio.sleep(1)

    @property
    def _episodes_each(self) -> int:
        return int(self._description.get("goal", {}).get("episodes") or DEFAULT_EPISODES)

    async def _examine(self, entries: list[Entry]) -> list[Entry]:
        assignments = await self._survey.examine([entry.assignment for entry in entries])
        return [Entry(assignment, entry.episodes) for assignment, entry in zip(assignments, entries, strict=True)]

    async def enrol_policies(self, policies: dict[str, PolicySource]) -> None:
        with self._owned():
            await self._roster.enrol(await self._examine(self.lineup.entries(policies, self._episodes_each)))

    def _claim_folder(self, lock: contextlib.ExitStack) -> None:
        """Only now, so that bad input leaves nothing behind."""
        try:
            self.folder = self.folder or files.new_folder(self.lineup.env.name).absolute()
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
        if steps and not self.lineup.is_plain:
            raise InputError("With cases or checkpoints, give --episodes for each, and not --steps.")
        if episodes or steps or "goal" not in self._description:
            self._description["goal"] = {"episodes": episodes or (None if steps else DEFAULT_EPISODES), "steps": steps}
        goal = self._description["goal"]
        return (goal["episodes"], goal["steps"]) if self.lineup.is_plain else (None, None)

    async def play(self, episodes: int | None, steps: int | None, feed: Feed | None = None, more: bool = False) -> None:
        """Bring the run to so many episodes or steps, or, with `more`, play so many more. With neither, play all."""
        with self._owned():
            recorder, tally = self.crew.recorder, self.tally
            plan = self._roster.spans()
            await self._recount()
            spans = await recorder.ask(
                "read", "missing", plan if more or not episodes else first_episodes(plan, episodes)
            )
            goal = Goal()
            if episodes or not self.lineup.is_plain:
                spans = first_episodes(spans, episodes or MOST_EPISODES)
                tally.wanted_episodes = tally.episodes + tally.errors + sum(span.count for span in spans)
            elif steps:
                tally.wanted_steps = steps + more * tally.steps
                floor = await recorder.ask("read", "next_number")
                goal = StepGoal(spans, tally.wanted_steps - tally.steps, self.crew.groups[0].step_limit, floor)
            await Request(self.crew, spans, goal, feed).carry_out()

    async def _recount(self) -> None:
        tally = self.tally
        tally.episodes, tally.errors, tally.steps, tally.returns = await self.crew.recorder.ask("read", "totals")

    @property
    def spaces(self) -> Spaces:
        return self._survey.spaces(next(iter(self.crew.groups.values())).construction)

    async def play_fragments(self, length: int, batch: int, count: int | None, feed: Feed) -> None:
        with self._owned():
            self.tally.wanted_steps = count and self.tally.steps + count * length * batch
            await FragmentRequest(self.crew, await self._roster.unplayed_tail(), length, batch, count, feed).carry_out()

    async def next_generation(self) -> int:
        groups: dict[int, Group] = await self.crew.recorder.ask("read", "groups")
        return sum(group.individual == 0 for group in groups.values())

    async def play_groups(self, entries: list[Entry], feed: Feed) -> None:
        """Add groups, play all their episodes, and render their videos."""
        with self._owned():
            assignments = await self._examine(entries)
            spans = await self._roster.enrol(assignments)
            await Request(self.crew, spans, Goal(), feed).carry_out()
            for (assignment, _), span in zip(assignments, spans, strict=True):  # replays need no weights
                self._roster.assign(replace(assignment, group=self.crew.groups[span.group], weights=None))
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
                facts = {"status": status, "workers": len(self.workers) * (self.settings.workers != 0)}
                facts |= {"folder": str(self.folder), **self.tally.facts()}
                await crew.filming.flush_clips()
                await self._status.write(self.workers)
                await crew.pool.close()
                self.summary = await crew.recorder.ask("finish", facts)
                await self._reporting.write_page()
                await crew.sinks.finish(self.summary)
                warn_of_gaps(self.summary, self.settings, self.tally)
