"""Waiting for other processes, and finding Rollcast's among them."""

import contextlib
import os
import time
from pathlib import Path

import psutil


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} did not come true in {seconds} s")
        time.sleep(0.05)
    return result


def holds_ledger(process):
    """Whether this is a recorder."""
    with contextlib.suppress(OSError):
        for link in list(Path(f"/proc/{process.pid}/fd").iterdir()):
            with contextlib.suppress(OSError):  # it has just closed this one
                if os.readlink(link).endswith("episodes.sqlite"):
                    return True
    return False


def hosts_under(process):
    """The Ray actors among a process's descendants."""
    found = []
    with contextlib.suppress(psutil.Error):
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child] * "".join(child.cmdline()).startswith("ray::Host")
    return [host for host in found if not _is_fork(host)]


def _is_fork(host):
    with contextlib.suppress(psutil.Error, AttributeError):
        return "".join(host.parent().cmdline()).startswith("ray::Host")
    return False


def is_watched(host):
    """Whether an actor has started the process that watches it."""
    with contextlib.suppress(OSError, psutil.Error):
        return os.readlink(f"/proc/{host.pid}/fd/1").endswith(".output") and "__init__" not in "".join(host.cmdline())
    return False


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True
