"""Ends an actor's process when one step, reset or policy call takes too long, and logs where it was."""

import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO


class Watchdog:
    """A timer that each heartbeat restarts. It is faulthandler's, which fires even while a simulator holds the GIL."""

    def __init__(self) -> None:
        self.beats = 0  # a heartbeat: whoever makes progress adds 1
        self.idle = False  # true between calls. It is cheaper than `watching` for calls that take microseconds
        self._timeout = 0.0
        self._file: IO[str] | None = None
        self._watching = False
        self._lock = threading.Lock()

    def start(self, timeout: float, crash_log: Path) -> None:
        self._file = crash_log.open("w")
        faulthandler.enable(self._file, all_threads=False)
        if timeout:
            poll = min(1.0, timeout / 4)
            self._timeout = timeout + poll
            threading.Thread(target=self._follow_beats, args=(poll,), daemon=True).start()

    def crash(self, traceback: str) -> None:
        """Ends the process as if it had crashed there."""
        assert self._file
        self._file.write(traceback)
        self._file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    @contextlib.contextmanager
    def watching(self, on: bool = True) -> Iterator[None]:
        before = self._watching
        self.switch(on)
        try:
            yield
        finally:
            self.switch(before)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Marks the length of one call, in an actor that is otherwise `idle`."""
        self.idle = False
        try:
            yield
        finally:
            self.idle = True

    def switch(self, on: bool) -> None:
        if self._timeout:
            with self._lock:
                self._watching = on
                self._set_timer()

    def _set_timer(self) -> None:
        if self._watching and self._file:
            faulthandler.dump_traceback_later(self._timeout, file=self._file, exit=True)
        else:
            faulthandler.cancel_dump_traceback_later()

    def _follow_beats(self, poll: float) -> None:
        while True:  # until the process ends
            seen = self.beats
            time.sleep(poll)
            with self._lock:
                if self.beats != seen or self.idle:
                    self._set_timer()


watchdog = Watchdog()  # faulthandler has one timer for the whole process
