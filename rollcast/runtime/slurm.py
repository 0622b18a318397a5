"""A SLURM job's nodes as a Ray cluster. `srun` runs this file on each node but the program's own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator

from rollcast.errors import RunError
from rollcast.private.ray import without_dashboard
from rollcast.runtime import ray_agents
from rollcast.runtime.machine import available_cores, folder_for_sockets

SRUN_SECONDS = 120


def job_id() -> str:
    """A requeued job keeps it."""
    return os.environ.get("SLURM_JOB_ID", "")


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def other_nodes() -> int:
    """How many the job has besides this one. None are for a program of which `srun` has started several copies."""
    nodes, tasks = (os.environ.get(name, "") for name in ("SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_TASKS"))
    if not (job_id() and nodes.isdecimal()) or int(nodes) < 2 or tasks not in ("", "1"):
        return 0
    return int(nodes) - bool(_own_node())


def _own_node() -> str:
    """Empty on a login node, where `salloc` may leave its shell."""
    return os.environ.get("SLURMD_NODENAME", "")


def own_cores() -> int:
    return available_cores(whole_node=True) if _own_node() else 0


def _srun(nodes: int, *command: str) -> list[str]:
    counts = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    # The step shares all that the job has on those nodes, and outlasts the loss of one.
    sharing = ["--overlap", "--whole", "--cpu-bind=none", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--mpi=none"]
    elsewhere = [f"--exclude={_own_node()}"] if _own_node() else []
    return ["srun", "--quiet", "--export=ALL", "--chdir=/", *counts, *sharing, *elsewhere, *command]


def own_address() -> str:
    """As the job's other nodes see it."""
    command = _srun(1, "printenv", "SLURM_LAUNCH_NODE_IPADDR")
    try:
        done = subprocess.run(command, input="", capture_output=True, text=True, timeout=SRUN_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        raise RunError(
            f"srun cannot reach the job's other nodes: {str(getattr(error, 'stderr', '') or error).strip()} "
            "To play on this node alone, give --address local."
        ) from None
    return done.stdout.strip()


@contextlib.contextmanager
def ray_on_other_nodes(head: str) -> Iterator[subprocess.Popen[bytes]]:
    """They get this process's variables, and so its token. They end when their input closes, as after a kill."""
    command = _srun(other_nodes(), sys.executable, "-m", "rollcast.runtime.slurm", head)
    # In a session of its own, so that Ctrl-C leaves the nodes up until the run has ended.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as step:
        yield step


def _be_a_node(head: str) -> None:
    from ray.scripts.scripts import start

    def end_with_input() -> None:
        sys.stdin.buffer.read()
        os.kill(os.getpid(), signal.SIGTERM)

    def watch_agents() -> None:
        while len(agents := ray_agents.below(os.getpid())) < ray_agents.AGENTS:
            time.sleep(0.2)
        ray_agents.reap_on_death(agents)

    for watcher in (end_with_input, watch_agents):
        threading.Thread(target=watcher, daemon=True).start()
    # With a folder of its own and no fixed port, it can share its host with another job.
    ports = [f"--{name}-port=0" for name in ("min-worker", "max-worker", "dashboard-agent-listen")]
    size = [f"--num-cpus={own_cores()}", f"--resources={json.dumps({'TPU': 0})}"]
    with socket.socket(type=socket.SOCK_DGRAM) as route:  # this sends nothing
        route.connect((head.rpartition(":")[0], 1))
        own = route.getsockname()[0]
    scratch = tempfile.TemporaryDirectory(dir=folder_for_sockets(), ignore_cleanup_errors=True)
    with scratch as folder, without_dashboard(own), contextlib.suppress(SystemExit):
        start([f"--address={head}", f"--temp-dir={folder}", "--block", *ports, *size])


if __name__ == "__main__":
    _be_a_node(sys.argv[1])
