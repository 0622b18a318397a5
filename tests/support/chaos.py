"""Seeded faults against one run on a three-node cluster. Needs root.

It must end with an undisturbed run's ledger and videos, and its sink must have had every row.
"""

import collections
import contextlib
import json
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from helpers import contents, frames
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

def act(observation):
    while os.path.exists("hung"):
        time.sleep(0.05)
    return int(observation[2] * 10**4) % 2
"""
# A sink needs Python. This gives the exit statuses of the command line.
JOB = """
import json, sys, rollcast
options = {"env_args": {"pause": 0.001}, "policy_args": {"timeout": 4, "reconnect": 10}, "envs_per_worker": 8}
options |= {"out": "small/run", "resume": True, "hang_timeout": 8} | json.loads(sys.argv[1])
with open("sink.txt", "a", buffering=1) as sink:
    try:
        rollcast.run("env.py:make", sinks=[lambda row: sink.write(f"{row['episode']} {row['return']}\\n")], **options)
    except rollcast.RollcastError as error:
        print(error)
        sys.exit(2 if isinstance(error, rollcast.InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
"""
KEY, VIDEOS = {"ROLLCAST_API_KEY": "made-up-key"}, 3
FAULTS = {"actor": 10, "recorder": 4, "caller": 2, "node": 1, "partition": 2, "disk": 1}  # with their weights
FAULTS |= {"frozen": 3, "forked": 3, "refused_resume": 2, "interrupted_resume": 2, "hung_server": 1, "head": 1}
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
        self.server = f"ws://{cluster.head.address}:8000"
        serving = ["serve", "env.py:act", f"--host={cluster.head.address}", "--port=8000"]
        assert "Serving" in cluster.rollcast(*serving, variables=KEY, stderr=subprocess.PIPE).stderr.readline()
        self.start(10)  # so that there are videos to lose
        assert self.caller.wait(120) == 0
        self.start(10**9)

    def start(self, episodes, **changes):
        options = {"episodes": episodes, "policy": self.server, "address": self.cluster.address} | changes
        command, output = [sys.executable, "-c", JOB, json.dumps(options)], {"stdout": self.log, "stderr": self.log}
        self.caller = self.cluster.head.start(*command, folder=self.cluster.private / "work", variables=KEY, **output)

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
        wait_until(lambda: not any(map(holds_ledger, hosts_under(self.cluster.head.ray))))  # it renames videos
        lengths = self.video_lengths("small/run")
        assert len(lengths) >= VIDEOS
        assert all(count == rows[int(re.search(r"(\d+)\.", name)[1])]["length"] + 1 for name, count in lengths.items())

    def video_lengths(self, run):
        return {path.name: len(frames(path)) for path in (self.work / run).glob("videos/best/[!.]*")}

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
        self.start(10**9, best=1, **self.random.choice([{"envs_per_worker": 4}, {"seed": 1}, {"size": 64}]))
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

    def interrupted_resume(self):
        """A resume is stopped at any point of its start."""
        self.signal_caller(signal.SIGKILL)
        self.start(10**9)
        time.sleep(self.random.random() * 8)
        self.signal_caller(self.random.choice([signal.SIGKILL, signal.SIGTERM]))
        self.check_nothing_is_lost()
        self.start(10**9)

    def check_it_has_failed(self):
        assert self.caller.wait(120) == 1
        assert json.loads((self.work / "small/run/summary.json").read_text())["status"] == "failed"
        self.check_nothing_is_lost()

    def hung_server(self):
        self.await_progress()
        (self.work / "hung").touch()
        self.check_it_has_failed()
        (self.work / "hung").unlink()
        self.start(10**9)

    def head(self):
        self.await_progress()
        self.cluster.head.kill_ray()
        self.check_it_has_failed()
        self.cluster.head.start_ray().wait()
        for node in [self.cluster.add(number) for number in (1, 2)]:
            node.wait()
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
        calm = ["run", "env.py:make", "--policy=env.py:act", "--env-arg=pause=0", f"--episodes={count}"]
        calm += ["--workers=0", "--out=calm"]
        assert self.cluster.rollcast(*calm, stdout=self.log, stderr=self.log).wait() == 0
        expected, found = (
            [[row[name] for name in OUTCOME] for row in rows] for rows in (self.read("calm"), self.seen.values())
        )
        assert found == expected
        assert sorted(int(line.rpartition(",")[2]) for line in self.monitored()) == list(range(count))
        assert self.video_lengths("calm") == self.video_lengths("small/run") != {}
        delivered = (self.work / "sink.txt").read_text().splitlines()
        assert set(delivered) == {f"{row['episode']} {row['return']}" for row in self.seen.values()}
        return count, len(delivered) - count


def run_chaos(count, seed):
    chooser = random.Random(seed)
    faults = [*FAULTS, *chooser.choices(list(FAULTS), list(FAULTS.values()), k=max(0, count - len(FAULTS)))]
    chooser.shuffle(faults)
    with Cluster() as cluster:
        try:
            chaos = Chaos(cluster, seed)
            chaos.inflict(faults)
            return collections.Counter(faults), *chaos.finish()
        except BaseException:
            print((cluster.folder / "caller.log").read_text()[-4000:])
            raise
