import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, ledger, run
from processes import wait_until
from slurm_cluster import Slurm

import rollcast
from rollcast.runtime import slurm as job

# It waits until the test lets it end, and tells on which node it plays.
ENV = """import os, time
from gymnasium.envs.classic_control import CartPoleEnv
class Pole(CartPoleEnv):
    def step(self, action):
        time.sleep(0.002 * os.path.exists({slow!r}))
        return *super().step(action)[:4], dict(node=os.environ.get("SLURMD_NODENAME", ""))
"""
EPISODES = 3000
COMMAND = f"exec rollcast run pole.py:Pole --episodes {EPISODES} --best 0 --record node"
ONE_CPU_OF_EACH = ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=1"]


@pytest.fixture(scope="module")
def slurm(needs):
    needs("namespaces", "sbatch")
    with Slurm() as cluster:
        yield cluster


@pytest.fixture
def slow():
    Path("pole.py").write_text(ENV.format(slow=str(path := Path("slow").absolute())))
    path.touch()
    return path


def nodes_of(folder):
    with contextlib.suppress(rollcast.InputError):
        return {row["info"]["node"] for row in rollcast.open(folder).rows()}


@pytest.mark.slow
def test_two_jobs_share_hosts_each_with_a_token_and_leave_nothing_behind(slurm, slow):
    jobs = {name: slurm.submit(*ONE_CPU_OF_EACH, f"--wrap={COMMAND} --out {name}") for name in "ab"}
    wait_until(lambda: all(nodes_of(name) == {"n1", "n2"} for name in jobs))
    running = slurm.commands()
    assert [line for line in running if "dashboard/dashboard.py" in line] == []
    head = next(filter(None, (re.search(r"rollcast.runtime.slurm (\S+)", line) for line in running)))[1]
    knock = f"import ray._raylet as ray; ray.GcsClient({head!r}).internal_kv_get(b'a', None, 5)"
    stranger = slurm.nodes[0].start(
        sys.executable,
        "-c",
        knock,
        variables={"RAY_AUTH_TOKEN": "0" * 64, "RAY_AUTH_MODE": "token"},
        stderr=subprocess.PIPE,
    )
    assert re.search("(?i)authenticat", stranger.communicate()[1])
    slurm.ask("scancel", "--signal=KILL", "--batch", jobs["b"])
    slow.unlink()
    for each in jobs.values():
        slurm.wait_for_end(each)
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: slurm.commands() == [], 15)
    assert slurm.commands() == []
    assert json.loads(Path("a/summary.json").read_text())["workers"] == 2
    assert ledger("a") == ledger(run("pole.py:Pole", episodes=EPISODES))


@pytest.mark.slow
def test_a_requeued_job_carries_on_with_no_flag(slurm, slow):
    number = slurm.submit(*ONE_CPU_OF_EACH, "--requeue", f"--wrap={COMMAND}")
    folder = wait_until(lambda: next(filter(nodes_of, Path("runs").glob("*")), None))
    first = next(rollcast.open(folder).rows())
    slurm.ask("scontrol", "requeue", number)
    wait_until(lambda: slurm.ask("squeue", "--noheader", "--format=%t", f"--jobs={number}") == "PD")
    slow.unlink()
    slurm.ask("scontrol", "update", f"job={number}", "StartTime=now")
    slurm.wait_for_end(number)
    assert list(Path("runs").iterdir()) == [folder]
    assert rollcast.open(folder).row(first["episode"]) == first
    assert ledger(folder) == ledger(run("pole.py:Pole", episodes=EPISODES))


@pytest.mark.slow
def test_the_example_runs(slurm):
    Path("examples").symlink_to(ROOT / "examples")
    small = ["--nodes=2", "--cpus-per-task=1", "--mem-per-cpu=0", "examples/slurm.sbatch"]
    slurm.wait_for_end(slurm.submit(*small, variables={"EPISODES": "5"}))
    assert rollcast.open("runs/lander").summary.episodes == 5


@pytest.mark.parametrize(
    ("variables", "others"),
    [
        ({"SLURM_JOB_NUM_NODES": "1", "SLURMD_NODENAME": "n1"}, 0),
        ({"SLURM_JOB_NUM_NODES": "3", "SLURMD_NODENAME": "n1"}, 2),
        ({"SLURM_JOB_NUM_NODES": "3"}, 3),
        ({"SLURM_JOB_NUM_NODES": "3", "SLURMD_NODENAME": "n1", "SLURM_STEP_NUM_TASKS": "3"}, 0),
    ],
    ids=["one node", "sbatch", "salloc on a login node", "a copy on each node"],
)
def test_which_nodes_a_program_takes(variables, others, monkeypatch):
    for name, value in (variables | {"SLURM_JOB_ID": "7"}).items():
        monkeypatch.setenv(name, value)
    assert job.other_nodes() == others
