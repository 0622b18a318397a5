"""Ends Ray's two agents after a `kill -9` of their node. They would linger for a minute, calling a lost server."""

import contextlib
import subprocess
from typing import Any

AGENTS = 2
_reapers: list[subprocess.Popen[bytes]] = []


def below(pid: int) -> list[int]:
    import psutil

    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "agent" in " ".join(child.cmdline()[:3]).lower():
                found.append(child.pid)
    return found


def reap_on_death(agents: list[int]) -> None:
    # Its input closes when this process ends. It looks first, in case a number has passed to another process.
    script = 'read -r _; for id; do grep -qai "ray.*agent" "/proc/$id/cmdline" && kill -9 "$id"; done'
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _reapers.append(
        subprocess.Popen(["sh", "-c", script, "reaper", *map(str, agents)], start_new_session=True, **pipes)
    )


def reap_now() -> None:
    for reaper in _reapers:
        reaper.communicate(b"\n")
