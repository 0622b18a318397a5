"""Warnings about a run's results. Unlike messages about its progress, they also reach the summary and the page."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

log = logging.getLogger("rollcast")
_kept: ContextVar[list[str] | None] = ContextVar("rollcast_warnings", default=None)


def warn(text: str) -> None:
    log.warning(text)
    if (kept := _kept.get()) is not None:
        kept.append(text)


@contextlib.contextmanager
def warnings_kept_in(kept: list[str]) -> Iterator[None]:
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
