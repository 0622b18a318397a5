"""A real Ray cluster on this machine, in namespaces of its own: a bridge, and no route out. Needs root.

Each node has its own network, processes and `private` folder, so nodes share no files there, and
ending a node's first process ends all that ran on it.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from processes import wait_until

PORT = 6379
# Ray's defaults take half a minute to declare a node dead.
QUICK_HEALTH_CHECK = {"initial_delay_ms": 2000, "period_ms": 500, "timeout_ms": 2000, "failure_threshold": 4}


class Namespace:
    def __init__(self, variables):
        self.variables = variables
        kinds = ["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        # A shell is the first process because it reaps orphans. It ends with this program, when its input closes.
        command = ["unshare", *kinds, "sh", "-c", "echo; cat; :"]
        self._holder = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self.pid = self._holder.children()[0].pid
        self._started = []
        self.shell("ip link set lo up")

    def start(self, *command, folder="/", variables=None, **keywords):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--pid", "env", "-C", folder]
        environment = self.variables | (variables or {})
        self._started.append(psutil.Popen(list(map(str, (*enter, *command))), env=environment, text=True, **keywords))
        return self._started[-1]

    def shell(self, script):
        if self.start("sh", "-ec", script).wait():
            raise RuntimeError(f"failed: {script}")

    def outside(self, path):
        """How this process can reach a file in the namespace."""
        return Path(f"/proc/{self.pid}/root{path}")

    def end(self):
        if self._holder.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
        for process in (*self._started, self._holder):
            process.wait()


class Host(Namespace):
    def __init__(self, cluster, number):
        super().__init__(cluster.variables | {"NODE_NUMBER": str(number)})
        self.address, private = f"10.77.0.{number + 1}", cluster.private
        port = f"port{secrets.token_hex(4)}"
        ends = [port, "netns", cluster.switch.pid, "type", "veth", "peer", "name", "eth0", "netns", self.pid]
        subprocess.run(["ip", "link", "add", "name", *map(str, ends)], check=True)
        cluster.switch.shell(f"ip link set {port} master br0 up")
        # With that file in its home, Ray does not ask cloud metadata addresses where it runs.
        self.shell(f"""ip link set eth0 address 02:00:00:00:00:{number + 1:02x} up
            ip addr add {self.address}/24 dev eth0
            mount -t tmpfs tmpfs {private}; echo {{}} > {private}/ray_bootstrap_config.yaml""")

    def holds(self, process):
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{process.pid}/ns/net") == os.readlink(f"/proc/{self.pid}/ns/net")


class Node(Host):
    def __init__(self, cluster, number, cpus, *options):
        super().__init__(cluster, number)
        role = [f"--address={cluster.address}"] if number else ["--head", f"--port={PORT}", "--disable-usage-stats"]
        self._log = cluster.folder / f"{secrets.token_hex(4)}.log"
        self._ray_options = [*role, f"--num-cpus={cpus}", "--object-store-memory=300000000", *options]
        self.start_ray()

    def start_ray(self):
        with self._log.open("w") as log:
            ray = [Path(sys.executable).with_name("ray"), "start", "--block", f"--node-ip-address={self.address}"]
            self.ray = self.start(*ray, *self._ray_options, stdout=log, stderr=log)
        return self

    def kill_ray(self):
        for process in self.ray.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.ray.wait()

    def wait(self):
        wait_until(lambda: "Ray runtime started" in self._log.read_text() or self.ray.poll() is not None)
        if self.ray.poll() is not None:
            raise RuntimeError(self._log.read_text())
        return self

    @contextlib.contextmanager
    def cut_off(self):
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} eth0 drop; }};"
            for hook, side in [("input", "iif"), ("output", "oif")]
        )
        self.shell(f"echo 'table inet cut {{ {' '.join(chains)} }}' | nft -f -")
        yield
        self.shell("nft delete table inet cut")


class Network:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="rc", dir="/tmp"))  # short, for Ray's socket paths
        self.private = self.folder / "p"
        self.private.mkdir()
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self.variables |= dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(self.private))
        self.variables |= {f"RAY_health_check_{name}": str(value) for name, value in QUICK_HEALTH_CHECK.items()}
        self.variables |= {
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "PYTHONUNBUFFERED": "1",
        }
        self.nodes = {}

    def __enter__(self):
        self.switch = Namespace(self.variables)
        self.switch.shell("ip link add br0 type bridge; ip link set br0 up")
        return self

    def __exit__(self, *error):
        for namespace in (*self.nodes.values(), self.switch):
            namespace.end()
        shutil.rmtree(self.folder)


class Cluster(Network):
    address = f"10.77.0.1:{PORT}"

    def __init__(self, cpus=(1, 1, 1), head_options=("--include-dashboard=false",)):
        super().__init__()
        self._cpus, self._head_options = cpus, head_options

    def __enter__(self):
        super().__enter__()
        try:
            self.head = self.add(0, self._cpus[0], *self._head_options).wait()
            for node in [self.add(number, cpus) for number, cpus in enumerate(self._cpus) if number]:
                node.wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def add(self, number, cpus=1, *options):
        """Start a node, in place of any that had this number."""
        if number in self.nodes:
            self.nodes[number].end()
        self.nodes[number] = Node(self, number, cpus, *options)
        return self.nodes[number]

    def rollcast(self, *arguments, **keywords):
        """Start a command on the head node, in its private folder `work`."""
        self.head.outside(self.private / "work").mkdir(exist_ok=True)
        return self.head.start(sys.executable, "-m", "rollcast", *arguments, folder=self.private / "work", **keywords)
