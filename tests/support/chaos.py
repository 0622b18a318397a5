"""Seeded faults against one run on a three-node cluster. It must end with an undisturbed run's ledger. Needs root."""

import collections
import contextlib
import json
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import psutil
from helpers import contents
from namespace_cluster import Cluster
from processes import has_ended, holds_ledger, hosts_under, is_watched, wait_until

ENV = """
import os, time
import gymnasium as gym

def make(pause, render_mode=None):
    # Asked to, it forks a simulator that holds all the actor's files and sockets, and never ends by itself.
    def pause_and_fork(reward):
        if os.path.exists(request := os.path.expanduser(f"~/fork-{os.getpid()}")):
            os.remove(request)
            if os.fork() == 0:
                time.sleep(10**6)
        return time.sleep(pause) or reward

    env = gym.make("CartPole-v1", render_mode=render_mode)
    return gym.wrappers.TransformReward(env, pause_and_fork)
"""
FAULTS = {"actor": 10, "recorder": 4, "caller": 2, "node": 1, "partition": 2, "disk": 1}  # with their weights
FAULTS |= {"frozen": 3, "forked": 3, "refused_resume": 2}
OUTCOME = ("episode", "seed", "return", "length", "terminated", "truncated", "success", "error")


class Chaos:
    def __init__(self, cluster, seed):
        self.cluster, self.random = cluster, random.Random(seed)
        work = cluster.private / "work"
        cluster.head.shell(f"mkdir -p {work}/small; mount -t tmpfs -o size=64m tmpfs {work}/small")
        self.work = cluster.head.outside(work)
        (self.work / "env.py").write_text(ENV)
        self.log = (cluster.folder / "caller.log").open("w")
        self.seen = {}  # every row that was ever read back
        self.start(10**9)

    def start(self, episodes, *changes):
        arguments = ["--env-arg=pause=0.001", f"--address={self.cluster.address}", "--out=small/run", "--resume"]
        arguments += [f"--episodes={episodes}", "--hang-timeout=8", *changes]
        self.caller = self.cluster.rollcast("run", "env.py:make", *arguments, stdout=self.log, stderr=self.log)

    def monitored(self):
        with contextlib.suppress(FileNotFoundError):
            return (self.work / "small/run/monitor.csv").read_text().splitlines()[2:]
        return []

    def await_progress(self):
        before = len(self.monitored())
        wait_until(lambda: len(self.monitored()) > before + 20 or self.caller.poll() is not None)
        assert self.caller.poll() is None, "the run ended by itself"

    def read(self, folder):
        out, _ = (reader := self.cluster.rollcast("episodes", folder, "--json", stdout=subprocess.PIPE)).communicate()
        assert reader.wait() == 0
        return [json.loads(line) for line in out.splitlines()]

    def check_nothing_is_lost(self):
        promised = {int(line.rpartition(",")[2]) for line in self.monitored()[:-1]}
        rows = {row["episode"]: row for row in self.read("small/run")}
        assert promised <= rows.keys() and all(rows.get(number) == row for number, row in self.seen.items())
        self.seen = rows

    def kill_host(self, recorder):
        def candidates():
            hosts = [host for node in self.cluster.nodes.values() for host in hosts_under(node.ray)]
            return [host for host in hosts if holds_ledger(host) == recorder]

        with contextlib.suppress(psutil.NoSuchProcess):
            self.random.choice(wait_until(candidates)).kill()

    def actor(self):
        self.kill_host(recorder=False)

    def recorder(self):
        self.kill_host(recorder=True)

    def started_hosts(self):
        """The (node, process) of each Ray actor that has started the process that watches it."""
        found = [(node, host) for node in self.cluster.nodes.values() for host in hosts_under(node.ray)]
        return [(node, host) for node, host in found if is_watched(host)]

    def frozen(self):
        """Suspend a worker or the recorder, and wait until the run has ended that process."""
        with contextlib.suppress(psutil.NoSuchProcess):
            (host := self.random.choice(wait_until(self.started_hosts))[1]).suspend()
            wait_until(lambda: has_ended(host), 60)

    def forked(self):
        """A worker's simulator forks, and the worker is killed. The child must end with it."""
        self.await_progress()
        for node, host in self.started_hosts():
            with contextlib.suppress(OSError):
                inner_pid = re.search(r"NSpid:.*\s(\d+)\n", Path(f"/proc/{host.pid}/status").read_text())[1]
                node.outside(self.cluster.private / f"fork-{inner_pid}").touch()

        def forks():
            with contextlib.suppress(psutil.Error):
                return [(host, child) for _, host in self.started_hosts() for child in host.children()]

        host, child = self.random.choice(wait_until(forks))
        with contextlib.suppress(psutil.NoSuchProcess):
            host.kill()
        wait_until(lambda: has_ended(child), 60)

    def refused_resume(self):
        self.await_progress()
        recorders = wait_until(lambda: list(filter(holds_ledger, hosts_under(self.cluster.head.ray))))
        self.signal_caller(self.random.choice([signal.SIGKILL, signal.SIGTERM]))
        wait_until(lambda: all(map(has_ended, recorders)))  # SQLite may fold its log into the ledger as they exit
        before = contents(self.work / "small/run")
        self.start(7, "--best=1", self.random.choice(["--envs-per-worker=4", "--seed=1"]))
        assert self.caller.wait(120) == 2
        changed = {path for path, _ in contents(self.work / "small/run").items() ^ before.items()}
        assert not changed, changed
        self.start(10**9)

    def signal_caller(self, number):
        wait_until(self.caller.children)[0].send_signal(number)
        return self.caller.wait(60)

    def caller_fault(self):
        self.signal_caller(signal.SIGKILL)
        self.check_nothing_is_lost()
        self.start(10**9)

    def node(self):
        self.cluster.add(self.random.choice([1, 2])).wait()

    def partition(self):
        """Cut a node off the network. After a long outage Ray has declared it dead, so it is started again."""
        number, seconds = self.random.choice([1, 2]), self.random.choice([1, 3, 14])
        with self.cluster.nodes[number].cut_off():
            time.sleep(seconds)
        if seconds > 3:
            time.sleep(2)  # whatever it still sends must change nothing
            self.cluster.add(number).wait()

    def disk(self):
        self.await_progress()
        ballast = self.work / "small/ballast"
        with contextlib.suppress(OSError), ballast.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**16))
        assert self.caller.wait(120) == 1
        self.check_nothing_is_lost()
        ballast.unlink()
        self.start(10**9)

    def inflict(self, faults):
        self.await_progress()
        for fault in faults:
            time.sleep(self.random.random() * 0.7)
            getattr(self, "caller_fault" if fault == "caller" else fault)()
            if self.random.random() < 0.7:  # otherwise the next fault strikes during the recovery
                self.await_progress()

    def finish(self):
        """Stop, fill the gaps, and compare with a run in one process."""
        self.await_progress()
        assert self.signal_caller(signal.SIGTERM) == 130
        self.check_nothing_is_lost()
        count = max(self.seen) + 1
        self.start(count)
        assert self.caller.wait(120) == 0
        self.check_nothing_is_lost()
        calm = ["run", "env.py:make", "--env-arg=pause=0", f"--episodes={count}", "--workers=0", "--out=calm"]
        assert self.cluster.rollcast(*calm, stdout=self.log, stderr=self.log).wait() == 0
        expected, found = (
            [[row[name] for name in OUTCOME] for row in rows] for rows in (self.read("calm"), self.seen.values())
        )
        assert found == expected
        assert sorted(int(line.rpartition(",")[2]) for line in self.monitored()) == list(range(count))
        videos = [
            sorted(path.name for path in (self.work / run).glob("videos/best/*")) for run in ("calm", "small/run")
        ]
        assert videos[0] == videos[1] != []
        return count


def run_chaos(count, seed):
    chooser = random.Random(seed)
    faults = [*FAULTS, *chooser.choices(list(FAULTS), list(FAULTS.values()), k=max(0, count - len(FAULTS)))]
    chooser.shuffle(faults)
    with Cluster() as cluster:
        try:
            chaos = Chaos(cluster, seed)
            chaos.inflict(faults)
            return collections.Counter(faults), chaos.finish()
        except BaseException:
            print((cluster.folder / "caller.log").read_text()[-4000:])
            raise
