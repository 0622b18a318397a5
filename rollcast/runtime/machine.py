"""What this machine allows: how many cores, and where sockets fit."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

LONGEST_SOCKET_FOLDER = 30  # a Unix socket's path has at most 103 bytes, of which Ray needs about 70


def available_cores() -> int:
    """The cores that this process may use, within its affinity, its cgroups' quotas and its SLURM allocation."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    slurm = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if slurm.isdecimal():
        limits.append(int(slurm))
    if sys.platform == "linux":
        limits += cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return max(1, min(limits))


def cgroup_quotas(membership: Path, root: Path) -> Iterator[int]:
    """In whole cores, for the process's cgroup and those above it, in version 1 or 2."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for folder in (root / controllers / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota // period


def folder_for_sockets(wanted: str | None = None) -> str:
    """The temporary folder, unless its path is too long, as a batch job's often is."""
    folder = wanted or tempfile.gettempdir()
    return "/tmp" if os.name == "posix" and len(os.fsencode(folder)) > LONGEST_SOCKET_FOLDER else folder
