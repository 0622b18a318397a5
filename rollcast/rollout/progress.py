"""A live bar on a terminal, and plain lines in a log. Both go to standard error."""

import asyncio
import contextlib
import datetime
import logging
import sys
import time

from rollcast.rollout.stats import RunStats

log = logging.getLogger("rollcast")
REFRESH_SECONDS, LOG_SECONDS = 0.25, 10
LONGEST_ESTIMATE = 9999 * 86_400  # seconds
SLOW_START_SECONDS, BUILDING_SECONDS = 4, 30


def describe(stats: RunStats) -> tuple[str, float | None]:
    """A line of text, and the share that is done."""
    if stats.wanted_videos:
        return f"Rendering videos: {stats.videos} of {stats.wanted_videos}", stats.videos / stats.wanted_videos
    if stats.wanted_checks:
        return f"Building and checking environments: {stats.checked} of {stats.wanted_checks} done", None
    if stats.began is None:
        return "Building environments" if stats.checked else "Starting", None
    done, new, wanted = stats.episodes + stats.errors, stats.new_episodes, stats.wanted_episodes
    parts = [
        f"{done:,}{f'/{wanted:,}' if wanted else ''} episodes",
        f"{stats.worker_steps.total() / stats.elapsed:,.0f} steps/s",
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
