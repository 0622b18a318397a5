"""Shows Rollcast's log on standard error."""

import contextlib
import logging
import sys
from collections.abc import Iterator

log = logging.getLogger("rollcast")


class _Stderr(logging.Handler):
    """Writes to the current `sys.stderr`, which the progress bar replaces in order to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):  # a closed terminal must not stop the run
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Shows Rollcast's notes as well as its warnings."""
    handler, level, propagate = _Stderr(), log.level, log.propagate
    if not any(isinstance(other, _Stderr) for other in log.handlers):
        log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
