"""Episodes rendered on request, each by `rollcast replay` in a process of its own, which a simulator may crash."""

import asyncio
import contextlib
import itertools
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollcast.core.errors import RunError
from rollcast.recording.report.command import flags_for
from rollcast.runtime.tasks import cancel

MOST_WAITING, MOST_KEPT, LONGEST_SECONDS = 4, 32, 900
Key = tuple[Path, int, float]  # the run, the episode, and when it was played


class BusyError(RunError):
    """Too many episodes are waiting to be rendered."""


class Renderer:
    """Renders one episode at a time, into a scratch folder and never into the run's.

    A request beyond MOST_WAITING is refused. A video that no request waits for any more is cancelled.
    """

    def __init__(self, opening: Mapping[str, Any]) -> None:
        """`opening` are keywords of `rollcast.open`."""
        self._flags = [word for name, value in opening.items() for word in flags_for(name, value)]
        self._scratch = tempfile.TemporaryDirectory(prefix="rollcast-view-")
        self._turn, self._numbers = asyncio.Lock(), itertools.count()
        self._rendered: dict[Key, Path] = {}  # oldest first
        self._jobs: dict[Key, asyncio.Task[Path]] = {}  # those that a request waits for
        self._waiting: Counter[Key] = Counter()
        self._tasks: set[asyncio.Task[Path]] = set()  # also those that were given up, until their processes end

    @property
    def folder(self) -> Path:
        return Path(self._scratch.name).resolve()

    async def render(self, run: Path, episode: int, played: float) -> Path:
        """`played` tells apart the episodes of two runs that had the same folder in turn."""
        key = run, episode, played
        if key in self._rendered:
            return self._rendered[key]
        if key not in self._jobs:
            if len(self._jobs) >= MOST_WAITING:
                raise BusyError(f"{MOST_WAITING} episodes are being rendered already. Try again in a moment.")
            self._jobs[key] = task = asyncio.create_task(self._render(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._waiting[key] += 1
        try:
            return await asyncio.shield(self._jobs[key])
        finally:
            self._waiting[key] -= 1
            if not self._waiting[key]:
                del self._waiting[key]
                self._jobs.pop(key).cancel()

    async def _render(self, key: Key) -> Path:
        out = self.folder / f"{next(self._numbers)}.mp4"
        async with self._turn:
            await self._replay(str(key[0]), str(key[1]), f"--out={out}", *self._flags)
        self._rendered[key] = out
        for old in list(self._rendered)[:-MOST_KEPT]:
            self._rendered.pop(old).unlink()
        return out

    async def _replay(self, *arguments: str) -> None:
        # -P keeps the working folder, which may be the sent one, off the import path.
        command = (sys.executable, "-P", "-m", "rollcast", "replay", *arguments)
        pipes = asyncio.subprocess
        process = await asyncio.create_subprocess_exec(*command, stdout=pipes.DEVNULL, stderr=pipes.PIPE)
        try:
            _, told = await asyncio.wait_for(process.communicate(), LONGEST_SECONDS)
        except TimeoutError:
            raise RunError(
                f"Rendering took over {LONGEST_SECONDS} s. Use `rollcast replay` for this episode."
            ) from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if process.returncode:
            reason = ("\n" + told.decode(errors="replace")).rpartition("\nError: ")[2][-2000:].strip()
            raise RunError(reason or f"The simulator ended its process, with status {process.returncode}.")

    async def close(self) -> None:
        await cancel(self._tasks)
        self._scratch.cleanup()
