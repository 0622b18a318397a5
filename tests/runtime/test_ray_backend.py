"""A real three-node cluster, whose nodes share no files with the caller."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from chaos import OUTCOME, run_chaos
from helpers import ROOT, cli
from namespace_cluster import Cluster
from processes import wait_until

from rollcast.cli.main import main

PROJECT = {
    "assets/gravity.txt": "9.0",
    "ray_bootstrap_key.pem": "",
    "physics.py": "GRAVITY = float(open(__file__.replace('physics.py', 'assets/gravity.txt')).read())",
    "env.py": """
import os, time
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def __init__(self, render_mode=None, pause=0):
        from physics import GRAVITY
        super().__init__(render_mode=render_mode)
        self.gravity, self.pause = GRAVITY, pause
        print("node", os.environ["NODE_NUMBER"], "niceness", os.nice(0), "key", os.path.exists("ray_bootstrap_key.pem"))

    def step(self, action):
        time.sleep(self.pause)
        return *super().step(action)[:4], {"node": os.environ["NODE_NUMBER"]}
""",
    "level.py": """
import os, time
import gymnasium as gym

def only_on_the_head():
    slow = lambda reward: time.sleep(0.002) or reward / (os.environ["NODE_NUMBER"] == "0")
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), slow)

def make(scale=1):
    level = float(os.environ.get("LEVEL", 0)) + scale * float(os.environ["NODE_NUMBER"])
    return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: time.sleep(0.0005) or reward + level)
""",
    "policy.py": """
class Linear:
    def __init__(self, observation_space, action_space, weights):
        self.weights = [float(word) for word in open(weights).read().split()]

    def act(self, observations, context):
        return (observations @ self.weights > 0).astype(int)
""",
}
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(scope="class")
def cluster(needs):
    needs("namespaces")
    with Cluster(head_options=()) as started:
        for name, text in (PROJECT | {"../weights.txt": "0 0 1 0"}).items():
            path = started.head.outside(started.private / "work" / name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        yield started


def finish(process, status=0):
    out, err = process.communicate(timeout=200)
    assert process.wait() == status, out + err
    return out, err


def job(cluster, out, *options):
    policy = ["--policy=policy.py:Linear", f"--policy-arg=weights={cluster.private}/weights.txt"]
    return ["run", "env.py:Pole", *policy, "--record=node", f"--out={out}", *options]


def read(cluster, folder):
    return [
        json.loads(line) for line in finish(cluster.rollcast("episodes", folder, "--json", **PIPES))[0].splitlines()
    ]


def outcomes(rows):
    return [[row[name] for name in OUTCOME] for row in rows]


@pytest.mark.slow
class TestOnACluster:
    def test_the_ledger_is_that_of_one_process_with_episodes_from_every_node(self, cluster):
        spread = job(cluster, "spread", "--episodes=400", "--env-arg=pause=0.002")
        _, said = finish(cluster.rollcast(*spread, variables={"RAY_ADDRESS": cluster.address}, **PIPES))
        logs = cluster.head.outside(cluster.private / "work/spread/logs")
        for line in (f"node {node} niceness 0 key {node == 0}" for node in range(3)):
            assert line in said and any(line in path.read_text() for path in logs.glob("worker-*.log"))
        assert "assets/gravity.txt" in (logs / "sent-files.log").read_text()
        assert "Sent to the other nodes: 6 file(s)" in said and "An autoscaler then adds one node at most" in said
        finish(cluster.rollcast(*job(cluster, "alone", "--episodes=400", "--workers=0"), **PIPES))
        rows = read(cluster, "spread")
        assert outcomes(rows) == outcomes(read(cluster, "alone"))
        assert {row["info"]["node"] for row in rows} == {"0", "1", "2"}
        assert len(list(cluster.head.outside(cluster.private / "work/spread/videos/best").iterdir())) == 3
        assert not cluster.nodes[1].outside(cluster.private / "work").exists()
        assert not list(cluster.nodes[1].outside(cluster.private).glob("rollcast-files-*"))

    def test_a_node_that_plays_another_task_is_refused_until_it_gets_the_variable(self, cluster):
        def play(out, *options, status=0):
            arguments = ["run", "level.py:make", "--address=auto", "--best=0", "--episodes=200", f"--out={out}"]
            return finish(cluster.rollcast(*arguments, *options, variables={"LEVEL": "1000"}, **PIPES), status)[1]

        assert "--send-env" in play("mixed", "--env-arg=scale=0", status=2)
        assert len({row["return"] > 0 for row in read(cluster, "mixed")}) == 1
        play("sent", "--env-arg=scale=1e-7", "--send-env=LEVEL")  # the nodes differ by rounding
        rows = read(cluster, "sent")
        assert all(row["return"] > 0 for row in rows) and len({row["worker"] for row in rows}) == 3

    def test_a_node_where_every_episode_raises_is_refused_and_leaves_no_error(self, cluster):
        process = cluster.rollcast(
            "run", "level.py:only_on_the_head", "--address=auto", "--best=0", "--out=raises", **PIPES
        )
        assert "plays another task" in finish(process, status=2)[1]
        assert not any(row["error"] for row in read(cluster, "raises"))

    def test_a_vector_environment_whose_nodes_differ_is_refused(self, cluster):
        code = f"""import rollcast
for scale in (1e-7, 1):
    rollcast.make_vec("level.py:make", 3, address="{cluster.address}", best=0, env_args={{"scale": scale}}).close()
    print("made")"""
        process = cluster.head.start(sys.executable, "-c", code, folder=cluster.private / "work", **PIPES)
        out, said = finish(process, status=1)
        assert out.split() == ["made"] and "plays another task" in said

    def test_the_sent_files_are_removed_also_after_the_caller_is_killed(self, cluster):
        def mirrors():
            return list(cluster.nodes[1].outside(cluster.private).glob("rollcast-files-*/.sent"))

        process = cluster.rollcast(*job(cluster, "killed", "--episodes=100000000", "--address=auto"), **PIPES)
        wait_until(mirrors)
        process.children()[0].kill()
        process.communicate()
        wait_until(lambda: not mirrors())

    def test_another_interpreter_gets_the_users_files_on_every_node(self, cluster):
        options = ["--episodes=200", "--env-arg=pause=0.004", f"--python={sys.executable}", "--address=auto"]
        finish(cluster.rollcast(*job(cluster, "there", *options), **PIPES))
        finish(cluster.rollcast(*job(cluster, "here", "--episodes=200", "--workers=0"), **PIPES))
        rows = read(cluster, "there")
        assert outcomes(rows) == outcomes(read(cluster, "here"))
        assert {row["info"]["node"] for row in rows} == {"0", "1", "2"}
        assert len(list(cluster.head.outside(cluster.private / "work/there/videos/best").iterdir())) == 3

    def test_two_runs_share_it_and_one_comes_through_ray_job_submit(self, cluster):
        direct = cluster.rollcast(*job(cluster, "direct", "--workers=2", "--address=auto"), **PIPES)
        out = cluster.private / "work/submitted"
        submit = [
            Path(sys.executable).with_name("ray"),
            "job",
            "submit",
            "--address=http://127.0.0.1:8265",
            "--working-dir=.",
        ]
        entry = [sys.executable, "-m", "rollcast", *job(cluster, out, "--workers=1")]
        finish(cluster.head.start(*submit, "--", *entry, folder=cluster.private / "work", **PIPES))
        finish(direct)
        assert outcomes(read(cluster, "direct")) == outcomes(read(cluster, "submitted")) != []

    def test_a_vector_environment_steps_on_every_node(self, cluster):
        code = f"""import rollcast
with rollcast.make_vec("env.py:Pole", 6, address="{cluster.address}", out="vector", best=1, size=60) as envs:
    envs.reset(seed=0)
    print(*sorted({{node for _ in range(30) for node in envs.step([0] * 6)[4].get("node", ()) if node}}))
print(len(envs.summary.videos))"""
        process = cluster.head.start(sys.executable, "-c", code, folder=cluster.private / "work", **PIPES)
        assert finish(process)[0].split() == ["0", "1", "2", "1"]

    def test_doctor_visits_every_node(self, cluster):
        out, _ = finish(cluster.rollcast("doctor", "env.py:Pole", f"--address={cluster.address}", **PIPES))
        assert out.count("renders and encodes") == 3 and all(node.address in out for node in cluster.nodes.values())

    def test_a_wrong_token_is_named(self, cluster):
        process = cluster.rollcast(
            "run", "CartPole-v1", f"--address={cluster.address}", variables={"RAY_AUTH_TOKEN": "0" * 64}, **PIPES
        )
        said = finish(process, status=2)[1]
        assert "RAY_AUTH_TOKEN" in said and "RAY_AUTH_MODE=disabled" in said

    def test_a_run_says_that_it_waits_for_its_resources_and_uses_the_node_that_joins(self, cluster):
        log = cluster.folder / "waiting.log"
        with log.open("w") as file:
            process = cluster.rollcast(*job(cluster, "late", "--resource=arm=1", "--address=auto"), stderr=file)
        wait_until(lambda: "room for 0 of 1 workers" in log.read_text())
        cluster.add(3, 2, '--resources={"arm": 2}').wait()
        assert process.wait(200) == 0
        assert {row["info"]["node"] for row in read(cluster, "late")} == {"3"}


@pytest.mark.slow
@pytest.mark.timeout(1200)  # twelve faults in turn, several of which start a new cluster
def test_every_kind_of_fault_loses_nothing(needs):
    needs("namespaces", "nft")
    faults, episodes, _ = run_chaos(12, seed=1)
    assert len(faults) == 12 and episodes > 100


def test_a_dead_address_is_bad_input():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # ours, and not listening
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert "No Ray cluster" in cli("run", "CartPole-v1", "--address", address, status=2).stderr
        assert "ray job submit" in cli("run", "CartPole-v1", "--address", f"ray://{address}", status=2).stderr


@pytest.mark.parametrize("name", ["cluster.yaml", "examples/cluster-on-premises.yaml"])
def test_launcher_files_pass_rays_own_validation(name):
    import ray
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / name).read_text()))
    validate_config(config)
    assert ray.__version__.rpartition(".")[0] in config["docker"]["image"]
    assert "0.0.0.0" not in str(config) and "latest" not in str(config)
    assert "auth_token" not in str(config["cluster_synced_files"]) and "auth-token" not in str(config)
    assert re.findall(r"(\w+)==", str(config["setup_commands"])) == ["ray"]
    if config["provider"]["type"] == "aws":
        from ray.autoscaler._private.aws.config import DEFAULT_AMI

        images = {each["node_config"]["ImageId"] for each in config["available_node_types"].values()}
        assert images == {DEFAULT_AMI[config["provider"]["region"]]}
    else:
        assert config["auth"]["ssh_private_key"]
        assert config["head_start_ray_commands"][-1].startswith("RAY_enable_autoscaler_v2=0 ")


def test_the_kuberay_job_outlives_its_head():
    job = yaml.safe_load((ROOT / "examples/kuberay-job.yaml").read_text())["spec"]
    options = main.commands["run"].make_context("run", job["entrypoint"].split()[2:]).params
    assert (options["out"][:5], options["resume"]) == ("s3://", True)
