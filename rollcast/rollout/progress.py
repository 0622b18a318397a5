"""How a run is going: its running totals, on the terminal and in status.json."""

import asyncio
import contextlib
import datetime
import logging
import math
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from rollcast.actors.messages import SampleReport
from rollcast.analysis.results import Summary
from rollcast.data.records import Rows
from rollcast.recording.formats import Status, WorkerStatus
from rollcast.recording.ledger import Totals
from rollcast.recording.recorder import Recorder
from rollcast.recording.run_folder import STATUS, json_bytes
from rollcast.rollout.recorder_client import RecorderClient
from rollcast.runtime.backend import Backend
from rollcast.runtime.supervisor import SupervisedActor

DOMINANT, WORTH_A_HINT = 0.45, 5  # a share of the workers' time, and its seconds in all
MOST_PATHS = 10_000
HINTS = {
    "environment": None,
    "reset": "Resets dominate. If seeding is their cost, as in Atari, --seeding worker saves it, but will not repeat.",
    "policy": "The policy takes most of the time. Try a batched policy class, or a larger --envs-per-worker.",
    "cameras": "The images of --observe take most of the time. Longer chunks of actions need fewer of them.",
    "rendering": "Rendering takes most of the time. Ask for fewer videos, or none with --best 0.",
    "consumer": "The workers mostly wait for the consumer, so more of them will not help.",
}
BUILDS_HINT = "Building environments takes most of the time. Where they are reused, a smaller --envs-per-worker helps."
SERVER_HINT = "The workers mostly wait for the policy server. Add replicas, or more slots if the server batches."
SERVER_CHUNK_HINT = " For a vla-eval server, give its chunk_size as --policy-arg server_chunk=N."
ENDLESS_HINT = "The environment has no step limit, and an episode may never end. Set one with --max-steps."
log = logging.getLogger("rollcast")
REFRESH_SECONDS, LOG_SECONDS = 0.25, 10
LONGEST_ESTIMATE = 9999 * 86_400  # seconds
SLOW_START_SECONDS, BUILDING_SECONDS = 4, 30
MOST_POINTS, QUIET_SECONDS = 160, 5


@dataclass
class RunStats:
    """The whole run's totals, and what it is busy with. Times are those of `time.monotonic`."""

    episodes: int = 0
    errors: int = 0
    steps: int = 0
    estimates: Summary = field(default_factory=Summary)  # so far, as the page last showed them
    dropped: int = 0
    recorded: set[str] = field(default_factory=set)  # the paths that have had a value
    has_success: bool = False
    wanted_episodes: int | None = None
    wanted_steps: int | None = None
    videos: int = 0
    wanted_videos: int = 0
    checked: int = 0  # environments that the probe is done with
    wanted_checks: int = 0
    builds: int = 0  # of environments that play
    build_seconds: float = 0.0
    built: float = -math.inf  # when slow builds were last reported
    longest: int = 0  # the steps of the longest recorded episode
    seems_endless: bool = False
    is_served: bool = False  # whether the policy is behind an address
    # Of this process alone, where the above include a resumed run's past:
    new_episodes: int = 0
    new_steps: int = 0
    began: float | None = None  # the first step
    last: float | None = None  # the last recorded episode
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    # By worker:
    worker_episodes: Counter[int] = field(default_factory=Counter)
    worker_steps: Counter[int] = field(default_factory=Counter)  # recorded or not
    last_stepped: dict[int, float] = field(default_factory=dict)

    def set_totals(self, totals: Totals) -> None:
        self.episodes, self.errors, self.steps = totals

    def add_report(self, worker: int, report: SampleReport) -> None:
        if report.steps:
            self.worker_steps[worker] += report.steps
            self.last_stepped[worker] = time.monotonic()
        if self.began is None:
            self.began = time.monotonic() - report.elapsed
        self.builds += report.builds
        self.build_seconds += report.build_seconds
        if report.build_seconds > report.elapsed / 2:
            self.built = time.monotonic()
        for activity, seconds in report.seconds.items():
            self.seconds[activity] += seconds

    def add_rows(self, rows: Rows) -> None:
        steps = int(rows.table["length"].sum())
        self.episodes += len(rows)
        self.new_episodes += len(rows)
        self.worker_episodes[rows.worker] += len(rows)
        self.steps += steps
        self.new_steps += steps
        self.longest = max(self.longest, int(rows.table["length"].max(initial=0)))
        if len(self.recorded) < MOST_PATHS:
            self.recorded.update(*rows.info.values())
        self.has_success |= bool((rows.table["success"] >= 0).any())
        self.last = time.monotonic()

    def add_dropped(self, count: int) -> None:
        self.dropped += count

    def running_estimates(self) -> Status:
        """A mean of all that has ended would favour short episodes, so these are the page's."""
        known, mean = self.estimates, self.estimates.get("return", {}).get("mean")
        return Status(mean_return=mean, mean_episodes=known.mean_episodes, success_rate=known.success_rate)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began if self.began else 0.0

    @property
    def playing_seconds(self) -> float:
        """From the first step to the latest that was reported."""
        return max(self.last_stepped.values(), default=self.began) - self.began if self.began else 0.0

    def facts(self) -> Status:
        seconds = self.last - self.began if self.last and self.began else 0.0
        total = sum(self.seconds.values()) or 1.0
        shares = {activity: self.seconds.get(activity, 0.0) / total for activity in HINTS}
        activity = max((name for name in HINTS if HINTS[name]), key=lambda name: shares[name])
        hint = HINTS[activity] if shares[activity] > DOMINANT and total > WORTH_A_HINT else None
        if activity == "reset" and hint and self.build_seconds > self.seconds["reset"] / 2:
            hint = BUILDS_HINT
        elif activity == "policy" and hint and self.is_served:
            hint = SERVER_HINT
        elif activity == "cameras" and hint and self.is_served:
            hint += SERVER_CHUNK_HINT
        return {
            "steps_per_second": self.new_steps / seconds if seconds else 0.0,
            "seconds": seconds,
            "dropped": self.dropped,
            "time_shares": shares,
            "hint": ENDLESS_HINT if self.seems_endless else hint,
        }


def describe(stats: RunStats) -> tuple[str, float | None]:
    """A line of text, and the share that is done."""
    if stats.wanted_videos:
        return f"Rendering videos: {stats.videos} of {stats.wanted_videos}", stats.videos / stats.wanted_videos
    if stats.wanted_checks:
        return f"Building and checking environments: {stats.checked} of {stats.wanted_checks} done", None
    if stats.began is None:
        return "Building environments" if stats.checked else "Starting", None
    done = stats.episodes + stats.errors
    new = stats.new_episodes
    wanted = stats.wanted_episodes
    parts = [
        f"{done:,}{f'/{wanted:,}' if wanted else ''} episodes",
        f"{stats.worker_steps.total() / (stats.playing_seconds or stats.elapsed):,.0f} steps/s",
    ]
    if stats.wanted_steps:
        done, new, wanted = stats.steps, stats.new_steps, stats.wanted_steps
        parts.insert(0, f"{done:,}/{wanted:,} steps")
    if (running := stats.running_estimates())["mean_return"] is not None:
        parts.append("mean return {mean_return:,.2f} over {mean_episodes:,}".format(**running))
    if time.monotonic() - stats.built < BUILDING_SECONDS:
        parts.append(f"{stats.builds:,} environment{'' if stats.builds == 1 else 's'} built")
    if stats.errors:
        parts.append(f"{stats.errors:,} error{'' if stats.errors == 1 else 's'}")
    if wanted and new:
        seconds_left = min(max(0, wanted - done) * stats.elapsed / new, LONGEST_ESTIMATE)
        parts.append(f"{datetime.timedelta(seconds=round(seconds_left))} left")
    return ", ".join(parts), min(1.0, done / wanted) if wanted else None


async def show(stats: RunStats) -> None:
    """Until cancelled."""
    with contextlib.suppress(OSError):  # a closed terminal must not stop the run
        await (_show_bar if sys.stderr.isatty() else _show_lines)(stats)


async def _show_lines(stats: RunStats) -> None:
    due, stage = time.monotonic() + SLOW_START_SECONDS, "starting"
    while True:
        await asyncio.sleep(REFRESH_SECONDS)
        now = "rendering" if stats.wanted_videos else "playing" if stats.began else "starting"
        if not (stats.began or stats.wanted_checks or stats.checked):
            due = time.monotonic() + SLOW_START_SECONDS
        elif time.monotonic() >= due or now != stage:
            log.info(describe(stats)[0])
            due, stage = time.monotonic() + LOG_SECONDS, now


async def _show_bar(stats: RunStats) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

    columns = SpinnerColumn(), BarColumn(16), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Starting", total=None)
        while True:
            text, share = describe(stats)
            bar.update(task, description=text, completed=(share or 0) * 0.999, total=None if share is None else 1)
            bar.refresh()
            await asyncio.sleep(REFRESH_SECONDS)


class StatusFile:
    """Writes the run's totals, its history of steps and each worker's state."""

    def __init__(
        self, backend: Backend, recorder: RecorderClient, stats: RunStats, workers: list[SupervisedActor[Any]]
    ) -> None:
        self._backend, self._recorder, self._stats, self.workers = backend, recorder, stats, workers
        self._history: list[tuple[float, int]] = [(0.0, 0)]  # seconds and steps, thinned as it grows
        self._spacing = 2.0
        self._addresses: dict[str | None, str] = {None: ""}

    async def keep_current(self) -> None:
        while True:
            await self.write()
            await asyncio.sleep(1)

    async def write(self) -> None:
        stats = self._stats
        nodes = {worker.handle.node for worker in self.workers}
        if self._backend.elastic and nodes - self._addresses.keys():
            self._addresses |= dict.fromkeys(nodes, "") | await asyncio.to_thread(self._backend.nodes)
        if (seconds := stats.playing_seconds) - self._history[-1][0] >= self._spacing:
            self._history.append((round(seconds, 3), stats.worker_steps.total()))
        if len(self._history) > MOST_POINTS:
            self._history, self._spacing = self._history[::2], 2 * self._spacing
        status = Status(episodes=stats.episodes, errors=stats.errors, steps=stats.steps)
        status |= {"wanted_episodes": stats.wanted_episodes, "wanted_steps": stats.wanted_steps}
        status |= stats.facts() | stats.running_estimates()
        status |= {"time": time.time(), "history": self._history, "actors": list(map(self._actor, self.workers))}
        status["videos_to_come"] = await self._recorder.call(Recorder.videos_to_come)
        await self._recorder.call(Recorder.store_derived, {STATUS: json_bytes(status)})

    def _actor(self, worker: SupervisedActor[Any]) -> WorkerStatus:
        stats, number = self._stats, worker.number
        state = "playing" if time.monotonic() - stats.last_stepped.get(number, -math.inf) < QUIET_SECONDS else "waiting"
        return {
            "worker": number,
            "state": "starting" if not worker.is_up else "rendering" if stats.wanted_videos else state,
            "node": self._addresses.get(worker.handle.node, "") if self._backend.elastic else "local",
            "episodes": stats.worker_episodes[number],
            "steps": stats.worker_steps[number],
            "deaths": worker.deaths,
        }
