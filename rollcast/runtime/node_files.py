"""The files that an actor writes on its own node: its output, and the traceback of its crash."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from rollcast.runtime.machine import out_of_memory_kills

MOST_READ_BYTES = 2**20  # of more output than this between two reads, the middle is left out
MOST_FILE_BYTES = 2**23
OUT_OF_MEMORY = "Out of memory"  # in place of a crash log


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
