"""A live bar on a terminal, and plain lines in a log. Both go to standard error."""

import asyncio
import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Iterator

from rollcast.rollout.tally import Tally

log = logging.getLogger("rollcast")
REFRESH_SECONDS, LOG_SECONDS = 0.25, 10
SLOW_START_SECONDS, BUILDING_SECONDS = 4, 30


class _Stderr(logging.Handler):
    """Looks the stream up for each message, since the live bar swaps it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage(), file=sys.stderr, flush=True)


@contextlib.contextmanager
def speaking() -> Iterator[None]:
    """Show Rollcast's notes as well as its warnings."""
    handler, level, propagate = _Stderr(), log.level, log.propagate
    if not any(isinstance(other, _Stderr) for other in log.handlers):
        log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def describe(tally: Tally) -> tuple[str, float | None]:
    """A line of text, and the share that is done."""
    if tally.wanted_videos:
        return f"Rendering videos: {tally.videos} of {tally.wanted_videos}", tally.videos / tally.wanted_videos
    if tally.wanted_checks:
        return f"Building and checking environments: {tally.checked} of {tally.wanted_checks} done", None
    if tally.began is None:
        return "Building environments" if tally.checked else "Starting", None
    done, new, wanted = tally.episodes + tally.errors, tally.new_episodes, tally.wanted_episodes
    parts = [
        f"{done:,}{f'/{wanted:,}' if wanted else ''} episodes",
        f"{tally.played_steps / tally.elapsed:,.0f} steps/s",
    ]
    if tally.wanted_steps:
        done, new, wanted = tally.steps, tally.new_steps, tally.wanted_steps
        parts.insert(0, f"{done:,}/{wanted:,} steps")
    if tally.episodes:
        parts.append(f"mean return {tally.returns / tally.episodes:,.2f}")
    if time.monotonic() - tally.built < BUILDING_SECONDS:
        parts.append(f"{tally.builds:,} environment{'s' * (tally.builds != 1)} built")
    if tally.errors:
        parts.append(f"{tally.errors:,} errors")
    if wanted and new:
        parts.append(f"{datetime.timedelta(seconds=round(max(0, wanted - done) * tally.elapsed / new))} left")
    return ", ".join(parts), min(1.0, done / wanted) if wanted else None


async def show(tally: Tally) -> None:
    """Until cancelled."""
    await (_show_bar if sys.stderr.isatty() else _show_lines)(tally)


async def _show_lines(tally: Tally) -> None:
    due, stage = time.monotonic() + SLOW_START_SECONDS, "starting"
    while True:
        await asyncio.sleep(REFRESH_SECONDS)
        now = "rendering" if tally.wanted_videos else "playing" if tally.began else "starting"
        if not (tally.began or tally.wanted_checks or tally.checked):
            due = time.monotonic() + SLOW_START_SECONDS
        elif time.monotonic() >= due or now != stage:
            log.info(describe(tally)[0])
            due, stage = time.monotonic() + LOG_SECONDS, now


async def _show_bar(tally: Tally) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

    columns = SpinnerColumn(), BarColumn(16), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Starting", total=None)
        while True:
            text, share = describe(tally)
            bar.update(task, description=text, completed=(share or 0) * 0.999, total=None if share is None else 1)
            bar.refresh()
            await asyncio.sleep(REFRESH_SECONDS)
