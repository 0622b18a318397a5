"""The main job with every dependency at its lower bound. It runs in a virtual environment of its own."""

import importlib.metadata
import json
import os
import re
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import command, frames, ledger, rows, run
from namespace_cluster import Cluster

import rollcast

POLICY = "def lean(observation):\n    print('leaning')\n    return int(observation[2] > 0)"
JOB = ("run", "CartPole-v1", "--policy=policy.py:lean", "--episodes=200", "--worst=1", "--success=50", "--caption")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """With that file in its home, no Ray asks cloud metadata addresses, even if its dashboard were to start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    Path("ray_bootstrap_config.yaml").write_text("{}")
    Path("policy.py").write_text(POLICY)


@pytest.fixture
def namespaces():
    if subprocess.run("unshare --net ip link && strace -V", shell=True, capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs strace, and root for namespaces")


def assert_matches_plain_loop(found):
    env = gym.make("CartPole-v1")
    assert len(found) == 200
    for row in found:
        observation, length, ended = env.reset(seed=row["seed"])[0], 0, False
        while not ended:
            observation, _, ended, _, _ = env.step(int(observation[2] > 0))
            length += 1
        assert row["return"] == row["length"] == length


def test_these_are_the_lowest_versions():
    versions = [importlib.metadata.version(name) for name in ("numpy", "gymnasium", "ray")]
    assert versions == ["1.26.0", "1.1.0", "2.44.0"]


def test_the_main_job_on_the_embedded_ray_stays_on_loopback(namespaces):
    trace = ["strace", "-f", "--seccomp-bpf", "-o", "trace", "-e", "trace=connect,sendto,sendmmsg,execve", "-s", "200"]
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    done = subprocess.run([*isolated, *trace, *command(*JOB, "--out=a", "--json")], capture_output=True, text=True)
    assert done.returncode == 0 and "] leaning" in done.stderr, done.stderr
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', traced := Path("trace").read_text())
    assert addresses and set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"} and "dashboard.py" not in traced
    assert_matches_plain_loop(rows("a"))
    summary = json.loads(done.stdout)
    assert [len(frames(Path("a", video["path"]))) - 1 for video in summary["videos"]] == [
        video["length"] for video in summary["videos"]
    ]
    assert len(summary["videos"]) == 4 and summary["plots"] and "<video" in Path("a/index.html").read_text()
    assert "Warning: " not in done.stderr


def test_it_joins_a_cluster_of_the_oldest_ray(namespaces):
    with Cluster(cpus=(0, 1)) as cluster:
        work = cluster.head.outside(cluster.private / "work")
        work.mkdir()
        (work / "policy.py").write_text(POLICY)
        assert cluster.rollcast(*JOB, f"--address={cluster.address}", "--out=a").wait(200) == 0
        listing = cluster.rollcast("episodes", "a", "--json", stdout=subprocess.PIPE).communicate()[0]
        assert_matches_plain_loop(list(map(json.loads, listing.splitlines())))
        assert len(list(work.glob("a/videos/*/*.mp4"))) == 4 and "leaning" in (work / "a/logs/worker-0.log").read_text()


def test_cases_serving_exports_and_vector_environments():
    Path("cases.csv").write_bytes("name;episodes\ncafé;4".encode("cp1252"))
    alone = run("CartPole-v1", "policy.py:lean", cases="cases.csv", out="a")
    assert ledger(run("CartPole-v1", "policy.py:lean", cases="cases.csv", shared_inference=True)) == ledger(alone)
    exported = rollcast.open("a").export("npz", workers=0).glob("*.npz")
    assert sum(len(np.load(path)["rewards"]) for path in exported) == alone.steps and alone.groups[0]["name"] == "café"
    plain = gym.make_vec("CartPole-v1", 2, "sync")
    with rollcast.make_vec("CartPole-v1", 2, workers=0, best=0) as envs:
        assert np.array_equal(envs.reset(seed=0)[0], plain.reset(seed=0)[0])
        for _ in range(30):
            assert np.array_equal(envs.step(np.array([0, 1]))[0], plain.step(np.array([0, 1]))[0])
