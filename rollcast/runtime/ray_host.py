"""The Ray actor that holds one of Rollcast's objects, in surroundings like the caller's."""

import contextlib
import ctypes
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import ray

from rollcast import usercode
from rollcast.runtime import shipping
from rollcast.runtime.socket_channel import ChannelServer
from rollcast.runtime.threads import THREAD_VARIABLES, ThreadLimit

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


@dataclass(frozen=True)
class CallerContext:
    """The caller's, at the time of the run: a warm Ray was started from older ones."""

    node: str
    folder: str
    path: tuple[str, ...]
    variables: dict[str, str]

    @classmethod
    def here(cls) -> "CallerContext":
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "CUDA_VISIBLE"))}
        return cls(node_id(), os.getcwd(), tuple(map(os.path.abspath, sys.path)), variables)

    def enter(self, files: bytes | None) -> None:
        if files is None:
            os.environ.update(self.variables)
            folder, path = Path(self.folder), list(self.path)
        else:
            mirror = shipping.unpack(files)
            usercode.use_mirror(mirror)
            folder, *entries = (mirror / entry.lstrip("/") for entry in (self.folder, *self.path))
            folder.mkdir(parents=True, exist_ok=True)
            path = [str(entry) for entry in entries if entry.exists()]
        os.chdir(folder)
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path)]


def node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def crash_log_file(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"rollcast-{name}.fault")


def take_crash_log(name: str) -> str:
    with contextlib.suppress(OSError):
        text = crash_log_file(name).read_text(errors="replace")
        crash_log_file(name).unlink()
        return text
    return ""


def _keep_freed_memory() -> None:
    """By default glibc gives large blocks back at once, and every batch of pictures then pays for new pages."""
    with contextlib.suppress(OSError, AttributeError):
        set_option = ctypes.CDLL("libc.so.6").mallopt
        set_option(M_MMAP_THRESHOLD, 2**25)
        set_option(M_TRIM_THRESHOLD, 2**28)


class Host:
    """Builds the object once the user's code can be imported, and passes each call on to it."""

    def node(self) -> str:
        return node_id()

    def build(self, name: str, caller_context: CallerContext, threads: int, recipe: bytes, files: bytes | None) -> None:
        caller_context.enter(files)
        _keep_freed_memory()
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
        self._name, self._limit = name, ThreadLimit(threads)
        factory, args = cloudpickle.loads(recipe)  # only now can the user's modules be found
        self._object = factory(*args)
        if hasattr(self._object, "start_watchdog"):
            self._object.start_watchdog(crash_log_file(name))

    def call(self, method: str, *args: Any) -> Any:
        if method == "close":
            take_crash_log(self._name)
            if not hasattr(self._object, method):
                return None
        with self._limit():
            return getattr(self._object, method)(*args)

    def listen(self) -> str:
        self._channel_server = ChannelServer()
        return self._channel_server.path

    def serve(self) -> None:
        with self._limit():
            self._channel_server.serve(self._object)
