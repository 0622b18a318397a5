"""Picks the back end that the settings ask for."""

import asyncio
import os
from collections.abc import Iterable
from pathlib import Path

from rollcast.core.settings import Settings
from rollcast.runtime import ray_start
from rollcast.runtime.backend import Backend
from rollcast.runtime.local import LocalBackend
from rollcast.runtime.threads import CallerThread


async def open_backend(
    settings: Settings, named_files: Iterable[Path] = (), caller_thread: CallerThread | None = None
) -> Backend:
    """`caller_thread` runs the environments, if they are in this process."""
    if settings.actors.workers == 0:
        return LocalBackend(caller_thread)
    embedded = await asyncio.wrap_future(ray_start.connect(settings.actors.address or os.environ.get("RAY_ADDRESS")))
    from rollcast.runtime.ray_backend import RayBackend  # imports Ray, which the start had to do first

    return RayBackend(embedded, list(named_files), settings.actors.hang_timeout)
