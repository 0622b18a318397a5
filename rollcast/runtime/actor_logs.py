"""What the actors print: kept in the run's `logs/`, and shown on standard error."""

import contextlib
import re
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from rollcast.core.secrets import Scrubber

MOST_LOG_BYTES = 2**21  # then the file becomes NAME.earlier.log, in place of the one before
MOST_LINE_BYTES, MOST_SHOWN_CHARACTERS = 2**16, 1000
PERIOD_SECONDS, LINES_PER_PERIOD, REPEATS_LISTED = 10, 200, 10
RAYS_MARKERS = re.compile(rb":(?:task_name|actor_name|job_id|task_attempt\w*):.*\n")
TERMINAL_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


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
