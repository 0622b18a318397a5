"""Warnings about a run's results. Unlike messages about its progress, they also reach the summary and the page."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from rollcast.options.secrets import Scrubber

log = logging.getLogger("rollcast")
MOST_KEPT = 50


class Warnings:
    """One run's warnings. Each is logged once, and kept for the run's description."""

    def __init__(self, stored: Iterable[str] = ()) -> None:
        self._kept, self._logged = dict.fromkeys(stored), set[str]()
        self.scrubber = Scrubber()

    def add(self, text: str) -> None:
        if text not in self._logged:
            log.warning(text)
            self._logged.add(text)
            self._kept[text] = None

    def withdraw(self, beginning: str) -> None:
        self._kept = {text: None for text in self._kept if not text.startswith(beginning)}

    def kept(self) -> list[str]:
        return list(map(self.scrubber, self._kept))[:MOST_KEPT]

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Meanwhile, `warn` adds to these."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Warnings | None] = ContextVar("rollcast_warnings", default=None)


def warn(text: str) -> None:
    """For code that also runs outside a run, such as what loads a policy."""
    (_current.get() or Warnings()).add(text)
