"""Episodes rendered on request, each by `rollcast replay` in a process of its own, which a simulator may crash."""

import asyncio
import contextlib
import itertools
import sys
import tempfile
from pathlib import Path

from rollcast.core.errors import RunError
from rollcast.runtime.tasks import cancel

MOST_WAITING, MOST_KEPT, LONGEST_SECONDS = 4, 32, 900


class BusyError(RunError):
    """Too many episodes are waiting to be rendered."""


class Renderer:
    """One at a time. A request beyond MOST_WAITING is refused. Videos go to a scratch folder, never to the run's."""

    def __init__(self, env: str | None) -> None:
        self._env, self._scratch = env, tempfile.TemporaryDirectory(prefix="rollcast-view-")
        self._turn, self._numbers = asyncio.Lock(), itertools.count()
        self._jobs: dict[tuple[Path, int, float], asyncio.Task[Path]] = {}  # oldest first

    @property
    def folder(self) -> Path:
        return Path(self._scratch.name).resolve()

    async def render(self, run: Path, episode: int, played: float) -> Path:
        """`played` tells apart the episodes of two runs that had the same folder in turn."""
        key = run, episode, played
        if key not in self._jobs:
            if sum(not job.done() for job in self._jobs.values()) >= MOST_WAITING:
                raise BusyError(f"{MOST_WAITING} episodes are being rendered already. Try again in a moment.")
            for old in [each for each, job in self._jobs.items() if job.done()][:-MOST_KEPT]:
                self._jobs.pop(old).result().unlink()
            self._jobs[key] = asyncio.create_task(self._render(key))
        return await asyncio.shield(self._jobs[key])

    async def _render(self, key: tuple[Path, int, float]) -> Path:
        out = self.folder / f"{next(self._numbers)}.mp4"
        try:
            async with self._turn:
                await self._replay(str(key[0]), str(key[1]), f"--out={out}", *[f"--env={self._env}"] * bool(self._env))
        except BaseException:
            del self._jobs[key]
            raise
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
        await cancel(self._jobs.values())
        self._scratch.cleanup()
