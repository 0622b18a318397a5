"""The embedded Ray keeps to this machine, and to the life of the program."""

import contextlib
import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import psutil
import pytest
from helpers import ROOT, command
from processes import has_ended

PROGRESS = r"[\d,/]+ episodes"


def guarded_home(folder):
    """With this file Ray's dashboard skips its cloud metadata probe, so a test is safe even if one starts."""
    folder.mkdir(exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {"HOME": str(folder), "RAY_USAGE_STATS_ENABLED": "0"}


@pytest.fixture(scope="module")
def interrupted_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedded")
    arguments = command("run", "CartPole-v1", "--episodes", 10**9, "--json")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = psutil.Popen(arguments, cwd=folder, env=guarded_home(folder / "home"), start_new_session=True, **pipes)
    try:
        said, commands, listening = [process.stderr.readline()], [], []
        while said[-1] and not re.match(PROGRESS, said[-1]):
            said.append(process.stderr.readline())
        family = process.children(recursive=True)
        for member in (process, *family):
            with contextlib.suppress(psutil.NoSuchProcess):
                commands.append(" ".join(member.cmdline()))
                listening += [each.laddr.ip for each in member.net_connections() if each.status == "LISTEN"]
    finally:
        os.killpg(process.pid, signal.SIGINT)  # as a terminal sends it
        out, err = process.communicate(timeout=60)
    survivors = psutil.wait_procs(family, timeout=10)[1]
    return {
        "dashboards": [line for line in commands if "dashboard/dashboard.py" in line],
        "commands": commands,
        "listening": listening,
        "home": [path.name for path in (folder / "home").rglob("*")],
        "said": "".join(said) + err,
        "ending": (process.returncode, json.loads(out)["status"]),
        "survivors": [child for child in survivors if not has_ended(child)],
    }


def test_no_dashboard_starts_and_the_home_folder_is_untouched(interrupted_run):
    assert any("raylet" in line for line in interrupted_run["commands"])
    assert interrupted_run["dashboards"] == []
    assert interrupted_run["home"] == ["ray_bootstrap_config.yaml"]


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def test_it_listens_on_loopback_and_prints_nothing_of_its_own(interrupted_run):
    assert interrupted_run["listening"] and all(map(is_loopback, interrupted_run["listening"]))
    assert all(re.match(f"Building|Videos by|{PROGRESS}", line) for line in interrupted_run["said"].splitlines())


def test_ctrl_c_gives_a_summary_and_leaves_no_process(interrupted_run):
    assert interrupted_run["ending"] == (130, "interrupted")
    assert interrupted_run["survivors"] == []


@pytest.mark.slow
def test_a_traced_run_attempts_no_connection_beyond_loopback(interrupted_run, needs, tmp_path):
    needs("namespaces", "strace")
    assert interrupted_run["dashboards"] == [], "an empty home is safe only when no dashboard starts"
    (tmp_path / "home").mkdir()
    trace = ["strace", "-f", "--seccomp-bpf", "-o", "trace", "-e", "trace=connect,sendto,sendmmsg"]
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    subprocess.run(
        [*isolated, *trace, *command("run", "CartPole-v1")],
        env=os.environ | {"HOME": str(tmp_path / "home")},
        check=True,
    )
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', Path("trace").read_text())
    assert addresses and all(map(is_loopback, addresses)), set(addresses)
    assert list((tmp_path / "home").iterdir()) == []


@pytest.mark.slow
def test_it_uses_a_ray_that_the_program_started_and_leaves_it_running(tmp_path):
    script = """
import gymnasium as gym, ray, rollcast
from gymnasium.envs.classic_control import CartPoleEnv
ray.init(address="local", num_cpus=2, include_dashboard=False, resources={"TPU": 0})
class Mine(CartPoleEnv): pass
gym.register("Mine-v0", "__main__:Mine", max_episode_steps=5)
assert rollcast.run("Mine-v0", lambda observation: 0, episodes=8).steps == 40
assert ray.get(ray.remote(num_cpus=2)(lambda: "free again").remote(), timeout=60) == "free again"
"""
    variables = guarded_home(tmp_path / "home") | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run([sys.executable, "-c", script], env=variables, check=True)


@pytest.mark.slow
def test_in_a_notebook_ray_stays_warm_and_a_redefined_class_takes_effect():
    define = """
class Env(CartPoleEnv):
    def step(self, action):
        return super().step(action)[0], {}, True, False, {{}}
assert rollcast.run(Env, episodes=4, best=0, workers=1)["return"]["mean"] == {}
import ray
nodes.add(ray.get_runtime_context().get_node_id())
"""
    cells = [
        "import asyncio, rollcast\nfrom gymnasium.envs.classic_control import CartPoleEnv\nnodes = set()",
        define.format(1, 1),
        define.format(2, 2),
        "assert len(nodes) == 1 and asyncio.get_running_loop()",
        "async with rollcast.Rollout(Env, best=0) as r:\n    assert len([e async for e in r.episodes(3)]) == 3",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=120, kernel_name="python3").execute()


@pytest.mark.slow
def test_it_starts_after_the_program_has_decoded_a_video():
    code = """import av, numpy, rollcast
av.VideoFrame.from_ndarray(numpy.zeros((64, 64, 3), "uint8")).to_ndarray(format="yuv420p")
rollcast.run("CartPole-v1", episodes=1, best=0, workers=1)"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.parametrize(
    "change",
    [
        "ray.__version__ = '2.62.0'",
        "ray.__version__ = '2.43.0'",
        "del ray._private.node.Node.start_api_server",
        # As if the dashboard were started under another name. Its command is a harmless one.
        "ray._private.node.Node.start_head_processes = lambda self: "
        "ray._private.services.start_ray_process(['touch', 'started'], 'dashboard', fate_share=False)",
    ],
    ids=["newer", "older", "renamed", "another process"],
)
def test_an_untested_ray_is_refused_and_the_versions_that_work_are_named(change, tmp_path):
    code = f"import ray, ray._private.node, rollcast.cli.main as cli\n{change}\ncli.main(['run', 'CartPole-v1'])"
    done = subprocess.run(
        [sys.executable, "-c", code], env=guarded_home(tmp_path / "home"), capture_output=True, text=True
    )
    assert done.returncode == 2 and "from 2.44 to 2.61" in done.stderr and os.listdir() == ["home"]


@pytest.mark.slow
def test_the_slurm_example_runs_with_a_long_temporary_folder_a_proxy_and_the_jobs_cpus(tmp_path):
    scratch = tmp_path / ("job" * 40)
    scratch.mkdir()
    Path("examples").symlink_to(ROOT / "examples")
    variables = {
        "TMPDIR": str(scratch),
        "SLURM_CPUS_PER_TASK": "1",
        "EPISODES": "5",
        "https_proxy": "http://127.0.0.1:9",
    }
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["bash", "examples/slurm.sbatch"], env=guarded_home(tmp_path / "home") | variables, check=True)
    summary = json.loads(Path("runs/lander/summary.json").read_text())
    assert (summary["episodes"], summary["workers"], os.listdir(scratch)) == (5, 1, ["ray"])


def test_a_ray_that_is_slow_to_start_gives_a_message(tmp_path):
    code = """import ray, ray._private.node, rollcast.cli.main as cli
def time_out(self, *arguments, **keywords):
    raise Exception("The current node timed out during startup. This could happen because ...")
ray._private.node.Node.start_head_processes = time_out
cli.main(["run", "CartPole-v1"])"""
    done = subprocess.run(
        [sys.executable, "-c", code], env=guarded_home(tmp_path / "home"), capture_output=True, text=True
    )
    assert done.returncode == 1 and "Ray did not start (The current node timed out" in done.stderr
    assert "Traceback" not in done.stderr


LEARNER = """
import json, psutil, sys, rollcast, torch
network = torch.nn.Linear(4, 2, bias=False)
torch.nn.init.zeros_(network.weight)  # random weights can balance the pole, and then no episode ends in time
try:
    with rollcast.Rollout("CartPole-v1", network, workers=1, best=1, out="a") as rollout:
        for count, fragment in enumerate(rollout.fragments(32, 2)):
            if count == 5:
                for child in psutil.Process().children():
                    if child.name() in sys.argv[1:]:
                        child.kill()
                        child.wait()
            rollout.set_weights(network)
except rollcast.RunError as error:
    print(json.dumps([str(error), rollout.summary.status, rollout.summary.episodes, fragment.rewards.sum().item()]))
print(rollcast.run("CartPole-v1", episodes=2, workers=1, best=0).episodes)
"""


@pytest.mark.slow
@pytest.mark.parametrize("lost", [["gcs_server", "raylet"], ["gcs_server"]])
def test_losing_the_head_raises_and_writes_the_summary_and_a_new_run_can_start(lost, tmp_path):
    command = [sys.executable, "-c", LEARNER, *lost]
    done = subprocess.run(command, env=guarded_home(tmp_path / "home"), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    (error, status, episodes, _), later = map(json.loads, done.stdout.splitlines())
    assert "head is gone" in error and (status, later) == ("failed", 2)
    assert json.loads(Path("a/summary.json").read_text())["episodes"] == episodes > 0
