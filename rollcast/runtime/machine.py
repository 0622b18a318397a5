"""What this machine allows: how many cores, how much memory, and where sockets fit."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
LONGEST_SOCKET_FOLDER = 30  # a Unix socket's path has at most 103 bytes, of which Ray needs about 70


def available_cores(whole_node: bool = False) -> int:
    """The cores that this process may use, within its affinity, its cgroups' quotas and its SLURM allocation."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    slurm = (not whole_node and os.environ.get("SLURM_CPUS_PER_TASK")) or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if slurm.isdecimal():
        limits.append(int(slurm))
    if sys.platform == "linux":
        limits += cgroup_quotas()
    return max(1, min(limits))


def _cgroups(membership: Path, root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of the process's cgroup and of those above it, each with whether it is of version 1."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from ((root / controllers / each, bool(controllers)) for each in (group, *group.parents))


def cgroup_quotas(membership: Path = MEMBERSHIP, root: Path = CGROUPS) -> Iterator[int]:
    """In whole cores."""
    for folder, is_first_version in _cgroups(membership, root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_first_version else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            if quota > 0:
                yield quota // period


class Memory:
    """The memory that this machine's processes may use, within this one's cgroups, in bytes."""

    def __init__(self, membership: Path = MEMBERSHIP, root: Path = CGROUPS) -> None:
        self.total, self._statistics = psutil.virtual_memory().total, None
        for folder, is_first_version in _cgroups(membership, root, "memory"):
            with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
                limit = int((folder / ("memory.limit_in_bytes" if is_first_version else "memory.max")).read_text())
                if limit < self.total:
                    self.total, self._statistics = limit, folder / "memory.stat"

    def free(self) -> int:
        """Cached files count as free."""
        free = psutil.virtual_memory().available
        if self._statistics:
            counts = dict(line.split() for line in self._statistics.read_text().splitlines())
            used = sum(int(counts.get(name, 0)) for name in ("anon", "shmem", "total_rss", "total_shmem"))
            free = min(free, self.total - used)
        return int(free)


def out_of_memory_kills() -> int:
    """How many processes Linux has ended for that reason since it started."""
    with contextlib.suppress(OSError, KeyError):
        return int(dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())["oom_kill"])
    return 0


def folder_for_sockets(wanted: str | None = None) -> str:
    """The temporary folder, unless its path is too long, as a batch job's often is."""
    folder = wanted or tempfile.gettempdir()
    return "/tmp" if os.name == "posix" and len(os.fsencode(folder)) > LONGEST_SOCKET_FOLDER else folder
