from pathlib import Path

import pytest
from helpers import run

import rollcast
from rollcast.runtime import output
from rollcast.runtime.machine import Memory, available_cores, cgroup_quotas
from rollcast.runtime.supervisor import ActorDiedError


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


def test_memory_is_counted_within_a_cgroup_and_its_cached_files_are_free():
    Path("root/job").mkdir(parents=True)
    Path("membership").write_text("0::/job\n")
    Path("root/job/memory.max").write_text("1000\n")
    Path("root/job/memory.stat").write_text("anon 300\nfile 600\nshmem 100\n")
    memory = Memory(Path("membership"), Path("root"))
    assert (memory.total, memory.free()) == (1000, 600)


def test_sizes_that_cannot_fit_are_refused_at_once():
    with pytest.raises(rollcast.InputError, match="--workers 10000 would use up"):
        run("CartPole-v1", workers=10_000)
    assert not Path("runs").exists()
    with rollcast.Rollout("CartPole-v1", workers=0, best=0) as rollout:
        for length, batch, text in ((2**20, 2**16, "GB"), (1, 2**20, "as many environments")):
            with pytest.raises(rollcast.InputError, match=text):
                rollout.fragments(length, batch)


def test_memory_is_named_where_the_system_has_ended_a_process_for_it(monkeypatch):
    monkeypatch.setattr(output, "out_of_memory_kills", iter([4, 4, 4, 5]).__next__)
    said = []
    for name in ("first", "second"):
        output.note_memory_kills(name)
        said.append(ActorDiedError(output.NodeFiles().take(name, 0)[1]).in_brief)
    assert said == ["died", "ran out of memory"]
