from pathlib import Path

import pytest

from rollcast.runtime.machine import available_cores, cgroup_quotas


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "350000 100000", "job/step/cpu.max": "max 100000"}, [3]),
        ("0::/", {"cpu.max": "200000 100000"}, [2]),
        (
            "5:cpuset:/\n4:cpu,cpuacct:/pod",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [4],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_quotas_of_both_versions_and_of_parents_count(membership, files, cores):
    for name, text in (files | {"membership": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert list(cgroup_quotas(Path("membership"), Path())) == cores


@pytest.mark.parametrize("variable", ["SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"])
def test_slurms_allocation_counts(variable, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr("rollcast.runtime.machine.cgroup_quotas", lambda *paths: [])
    monkeypatch.setenv(variable, "6")
    assert available_cores() == 6


def test_another_system_needs_no_linux_call(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.delattr("os.sched_getaffinity")
    monkeypatch.setattr("os.cpu_count", lambda: 12)
    assert available_cores() == 12
