"""The Ray actor that holds one of Rollcast's objects, in surroundings like the caller's."""

import contextlib
import ctypes
import logging
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import ray

from rollcast import usercode
from rollcast.errors import explain
from rollcast.runtime import process_monitor, shipping
from rollcast.runtime.backend import ChannelServer
from rollcast.runtime.output import crash_log_file, note_memory_kills, redirect_output
from rollcast.runtime.tasks import THREAD_VARIABLES, ThreadLimit

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
ACTORS_OWN = ("RAY_", "CUDA_VISIBLE", process_monitor.ACTOR_VARIABLE)  # how the names of such variables begin
LINE_BUFFERED = 1  # _IOLBF in stdio.h


@dataclass(frozen=True)
class CallerContext:
    """The caller's folder, import path and variables as they are now. They may have changed since Ray started."""

    node: str
    folder: str
    path: tuple[str, ...]
    variables: dict[str, str]
    log_levels: dict[str, int]  # by logger
    deleted_variables: frozenset[str]

    @classmethod
    def here(cls, deleted_variables: frozenset[str]) -> "CallerContext":
        variables = {name: value for name, value in os.environ.items() if not name.startswith(ACTORS_OWN)}
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        levels = {
            name: logger.level
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger) and logger.level and name.partition(".")[0] not in ("ray", "rollcast")
        }
        return cls(node_id(), os.getcwd(), tuple(map(os.path.abspath, sys.path)), variables, levels, deleted_variables)

    def enter(self, files: bytes | None) -> None:
        for name in self.deleted_variables:
            if not name.startswith(ACTORS_OWN):
                os.environ.pop(name, None)
        os.environ.update(self.variables)
        if files is None:
            folder, path = Path(self.folder), list(self.path)
        else:
            usercode.use_mirror(root := shipping.unpack(files))
            folder, *entries = (root / entry.lstrip("/") for entry in (self.folder, *self.path))
            folder.mkdir(parents=True, exist_ok=True)
            path = [str(entry) for entry in entries if entry.exists()]
        os.chdir(folder)
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path)]
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        logging.lastResort = logging.StreamHandler()  # the caller's handlers are not here, and this has no level


def node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def _set_up_glibc() -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError, ValueError):
            glibc = ctypes.CDLL("libc.so.6")
            # By default it gives large blocks back at once, and every batch of images then pays for new pages.
            glibc.mallopt(M_MMAP_THRESHOLD, 2**25)
            glibc.mallopt(M_TRIM_THRESHOLD, 2**28)
            glibc.setvbuf(ctypes.c_void_p.in_dll(glibc, "stdout"), None, LINE_BUFFERED, 0)  # for `printf`


class Host:
    """Builds the object once the user's code can be imported, and passes each call on to it."""

    def __init__(self, name: str, frozen_seconds: float) -> None:
        self._name = name
        redirect_output(name)
        note_memory_kills(name)
        _set_up_glibc()
        process_monitor.start(name, frozen_seconds)

    def place(self) -> tuple[str, tuple[int, float]]:
        """Its node, and its process's id and start."""
        return node_id(), (os.getpid(), psutil.Process().create_time())

    def build(self, caller_context: CallerContext, threads: int, pickled_factory: bytes, files: bytes | None) -> None:
        caller_context.enter(files)
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
        self._limit = ThreadLimit(threads)
        factory, args = cloudpickle.loads(pickled_factory)  # only now can the user's modules be found
        self._object = factory(*args)
        if hasattr(self._object, "start_watchdog"):
            self._object.start_watchdog(crash_log_file(self._name))

    def call(self, method: str, *args: object) -> Any:
        if method == "close":
            return self._close()
        try:
            with self._limit():
                return getattr(self._object, method)(*args)
        except SystemExit as error:  # Ray would end the actor without a word
            *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
            if not innermost.f_globals.get("__name__", "").startswith("ray."):  # its own way to stop on SIGTERM
                crash_log_file(self._name).write_text(explain(error))
            raise

    def _close(self) -> None:
        try:
            getattr(self._object, "close", object)()
        finally:
            shipping.leave()

    def listen(self) -> str:
        self._channel_server = ChannelServer()
        return self._channel_server.path

    def serve(self) -> None:
        with self._limit():
            self._channel_server.serve(self._object)
