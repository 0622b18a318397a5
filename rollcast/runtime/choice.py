"""Picks the back end that the settings ask for."""

import asyncio
import os
from collections.abc import Iterable
from pathlib import Path

from rollcast.errors import InputError
from rollcast.options.settings import Settings
from rollcast.runtime import ray_start
from rollcast.runtime.backend import Backend
from rollcast.runtime.local import LocalBackend
from rollcast.runtime.machine import Memory, available_cores
from rollcast.runtime.tasks import CallerThread

WORKER_BYTES = 150 * 2**20  # for one with a tiny environment


async def open_backend(
    settings: Settings, named_files: Iterable[Path] = (), caller_thread: CallerThread | None = None
) -> Backend:
    """`caller_thread` runs the environments, if they are in this process."""
    actors = settings.actors
    address = settings.actors.address or os.environ.get("RAY_ADDRESS")
    for name in actors.send_env:
        if name not in os.environ:
            raise InputError(
                f"--send-env names the variable {name}, which is not set here. Export it, or leave it out."
            )
    if actors.workers == 0:
        return LocalBackend(caller_thread)
    if actors.workers and ray_start.is_on_this_machine(address):
        _check_workers_fit(actors.workers)
    embedded = await asyncio.wrap_future(ray_start.connect(address))
    from rollcast.runtime.ray_backend import RayBackend  # imports Ray, which the start had to do first

    sent_variables = {name: os.environ[name] for name in actors.send_env}
    return RayBackend(embedded, list(named_files), actors.hang_timeout, sent_variables)


def _check_workers_fit(workers: int) -> None:
    if workers > (most := max(1, (memory := Memory().total) // WORKER_BYTES)):
        raise InputError(
            f"--workers {workers} would use up this machine's {memory / 2**30:.0f} GB of memory, which holds {most} at "
            f"most. It has {available_cores()} core(s): leave --workers out, or join a cluster with --address."
        )
