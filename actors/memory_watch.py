"""Sees when an actor's process has grown so much that it should be replaced, before memory runs out."""

import contextlib

import psutil

from rollcast.actors.messages import SampleReport
from rollcast.runtime.machine import Memory

RESERVE = 0.1  # of the machine's memory. Ray ends processes at 5%
LEAST_GROWTH, SAFETY_FACTOR = 64 * 2**20, 6
SHORTEST_CALL, FIRST_CALL = 0.01, 0.1  # seconds of sampling


class MemoryWatch:
    """A process leaks once it has grown by more than is now left.

    That counts from when its slots are built and an episode has ended, so a replacement always gets somewhere.
    """

    def __init__(self) -> None:
        self._process, self._memory, self._children = psutil.Process(), Memory(), list[psutil.Process]()
        self._first: int | None = None
        self._last, self._builds, self._pace = self._size(), 0, 0.0  # the last in bytes a second
        self.safe_seconds = FIRST_CALL  # too few to use up what is left, at the latest pace
        self.leaked = 0  # in bytes, once it is too much

    def look(self, report: SampleReport, width: int) -> None:
        """After each call that sampled."""
        if report.builds:
            self._children = self._process.children(recursive=True)  # such as the interpreter of --python
        size, room, self._builds = self._size(), self._room(), self._builds + report.builds
        pace = (size - self._last) / max(SHORTEST_CALL, report.elapsed - report.build_seconds)
        self._last, self._pace = size, max(1, pace, self._pace * 0.25**report.elapsed)  # an idle call shows no pace
        self.safe_seconds = max(SHORTEST_CALL, max(room, LEAST_GROWTH) / self._pace / SAFETY_FACTOR)
        if self._first is None or (report.builds and self._builds <= width):
            self._first = size if report.rows else None
        elif size - self._first > max(LEAST_GROWTH, room):
            self.leaked = size - self._first

    def _size(self) -> int:
        size = 0
        for process in (self._process, *self._children):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                size += memory.rss - getattr(memory, "shared", 0)  # without Ray's store
        return size

    def _room(self) -> int:
        own, room = self._process.memory_info(), self._memory.free() - int(RESERVE * self._memory.total)
        for kind, used in (("RLIMIT_DATA", getattr(own, "data", 0)), ("RLIMIT_AS", own.vms)):
            if hasattr(psutil, kind) and (limit := self._process.rlimit(getattr(psutil, kind))[0]) > 0:
                room = min(room, limit - used)
        return room
