"""What is printed: Rollcast's own log, and the actors' output, from their nodes to the terminal and to `logs/`."""

import contextlib
import logging
import os
import re
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rollcast.options.secrets import Scrubber
from rollcast.runtime.machine import out_of_memory_kills

MOST_READ_BYTES = 2**20  # of more output than this between two reads, the middle is left out
MOST_FILE_BYTES = 2**23
OUT_OF_MEMORY = "Out of memory"  # in place of a crash log
MOST_LOG_BYTES = 2**21  # then the file becomes NAME.earlier.log, in place of the one before
MOST_LINE_BYTES, MOST_SHOWN_CHARACTERS = 2**16, 1000
PERIOD_SECONDS, LINES_PER_PERIOD, REPEATS_LISTED = 10, 200, 10
RAYS_MARKERS = re.compile(rb":(?:task_name|actor_name|job_id|task_attempt\w*):.*\n")
TERMINAL_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
log = logging.getLogger("rollcast")


class Output(NamedTuple):
    """What an actor has printed since the last read."""

    data: bytes
    offset: int  # where the next read begins


def output_file(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"rollcast-{name}.output")


def crash_log_file(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"rollcast-{name}.fault")


def _kills_file(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"rollcast-{name}.kills")


def note_memory_kills(name: str) -> None:
    """At an actor's start. If the count has risen when it dies with no word, the system has likely ended it."""
    _kills_file(name).write_text(str(out_of_memory_kills()))


def redirect_output(name: str) -> None:
    """Of this process and its children, native code included."""
    descriptor = os.open(output_file(name), os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_EXCL, 0o600)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.close(descriptor)


def remove_files(name: str) -> None:
    for path in (output_file(name), crash_log_file(name), _kills_file(name)):
        with contextlib.suppress(OSError):
            path.unlink()


class NodeFiles:
    """Reads those files: in the caller for its own node, and as an actor on each other node. It keeps no state."""

    def read_output(self, offsets: dict[str, int]) -> dict[str, Output]:
        """By the actors' names."""
        return {name: _read_output(name, offset) for name, offset in offsets.items()}

    def take(self, name: str, offset: int) -> tuple[Output, str]:
        """The last output and the crash log of an actor that has ended. Its files are removed."""
        output, crash_log = _read_output(name, offset), ""
        with contextlib.suppress(OSError):
            crash_log = crash_log_file(name).read_text(errors="replace")
        with contextlib.suppress(OSError, ValueError):
            if not crash_log and out_of_memory_kills() > int(_kills_file(name).read_text()):
                crash_log = OUT_OF_MEMORY
        remove_files(name)
        return output, crash_log


def _read_output(name: str, offset: int) -> Output:
    with contextlib.suppress(OSError), output_file(name).open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        offset = file.seek(offset if offset <= size else 0)
        if size - offset <= MOST_READ_BYTES:
            data = file.read(size - offset)
        else:
            first = file.read(MOST_READ_BYTES // 2)
            skipped = file.seek(size - MOST_READ_BYTES // 2) - offset - len(first)
            data = first + f"\n({skipped:,} bytes are left out)\n".encode() + file.read(MOST_READ_BYTES // 2)
        if size > MOST_FILE_BYTES:
            data, size = data + file.read(MOST_READ_BYTES), file.truncate(0)
        return Output(data, size)
    return Output(b"", offset)


class ActorLogs:
    """Takes each actor's output in pieces. A label, such as "worker 3", stays the same when the actor is replaced."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._unwritten: dict[str, bytes] = defaultdict(bytes)  # until there is a folder
        self._unfinished_lines: dict[str, bytes] = {}
        self._console = _Console()

    def write_to(self, folder: Path, scrubber: Scrubber) -> None:
        self._folder, self._scrubber = folder, scrubber
        while self._unwritten:
            self.keep(*self._unwritten.popitem())

    def add(self, label: str, data: bytes, is_last: bool = False) -> None:
        """A line is held until it is whole, or until a read brings no more of it."""
        held = self._unfinished_lines.pop(label, b"")
        text = RAYS_MARKERS.sub(b"", held + data)
        whole, newline, rest = text.rpartition(b"\n")
        if rest and data and not is_last and len(rest) < MOST_LINE_BYTES:
            text, self._unfinished_lines[label] = whole + newline, rest
        elif rest:
            text += b"\n"
        if text:
            self.keep(label, text)
        self._console.show(label, text.decode(errors="replace"), has_logs=self._folder is not None)

    def keep(self, label: str, text: bytes) -> None:
        if self._folder is None:
            self._unwritten[label] = (self._unwritten[label] + text)[-MOST_LOG_BYTES:]
            return
        path = self._folder / f"{label.replace(' ', '-')}.log"
        with contextlib.suppress(OSError):  # the recorder tells of a full disk
            self._folder.mkdir(exist_ok=True)
            if path.exists() and path.stat().st_size + len(text) > MOST_LOG_BYTES:
                path.replace(path.with_suffix(".earlier.log"))
            with path.open("a", encoding="utf-8", newline="") as file:
                file.write(self._scrubber(text.decode(errors="replace")))

    def close(self) -> None:
        self._console.end_period(has_logs=self._folder is not None)


class _Console:
    """Prints the actors' lines: a limited number in each period, each once, and then how many were left out."""

    def __init__(self) -> None:
        self._shown: dict[str, str] = {}  # the label of the first actor that printed each line
        self._repeats: Counter[str] = Counter()
        self._new_lines = self._left_out = 0
        self._began = time.monotonic()

    def show(self, label: str, text: str, has_logs: bool) -> None:
        if time.monotonic() - self._began > PERIOD_SECONDS:
            self.end_period(has_logs)
        for line, count in Counter(filter(str.strip, text.splitlines())).items():
            if line in self._shown:
                self._repeats[line] += count
            elif self._new_lines < LINES_PER_PERIOD:
                self._shown[line], self._new_lines = label, self._new_lines + 1
                self._repeats[line] += count - 1
                _print(f"[{label}] {line[:MOST_SHOWN_CHARACTERS]}")
            else:
                self._left_out += count

    def end_period(self, has_logs: bool) -> None:
        repeats = +self._repeats
        for line, count in repeats.most_common(REPEATS_LISTED):
            times = "once more" if count == 1 else f"{count:,} more times"
            _print(f"[{self._shown[line]}] {line[:MOST_SHOWN_CHARACTERS]} (repeated {times}, by any actor)")
        if self._left_out:
            _print(f"{self._left_out:,} more lines from the actors are not shown.{' See logs/.' if has_logs else ''}")
        self._shown = {line: self._shown[line] for line in list(repeats)[:LINES_PER_PERIOD]}  # these stay folded
        self._repeats.clear()
        self._new_lines, self._left_out, self._began = 0, 0, time.monotonic()


def _print(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed terminal must not stop the run
        print(TERMINAL_CONTROLS.sub("", line), file=sys.stderr, flush=True)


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
