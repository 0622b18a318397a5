import asyncio
import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import cli, cli_json, command, run
from processes import holds_ledger, hosts_under, wait_until

import rollcast
from rollcast.policies.ppo import read_checkpoint
from rollcast.tools.train import Training

QUICK = ["--workers=0", "--set=evaluations=0", "--set=length=16", "--set=envs=4", "--set=epochs=2"]


def checkpoint(folder="a"):
    return read_checkpoint(Path(folder, "checkpoint.safetensors").read_bytes(), folder)


@pytest.mark.slow
def test_cartpole_is_learned_through_a_killed_actor_and_a_killed_learner():
    arguments = ["train", "CartPole-v1", "--out=a", "--set=evaluations=2"]
    process = psutil.Popen(command(*arguments, "--steps=100000000"), stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: Path("a/checkpoint.safetensors").exists() and checkpoint()[0]["steps"] > 0)
        for host in hosts_under(process):
            if not holds_ledger(host):
                host.kill()
        before = checkpoint()[0]["steps"]
        wait_until(lambda: checkpoint()[0]["steps"] > before + 4096)
    finally:
        process.send_signal(signal.SIGKILL)
        process.wait()
    notes, sections = checkpoint()
    result = cli_json(*arguments, "--resume", "--steps", notes["steps"] + 20 * 2048)
    assert checkpoint()[1]["optimiser"]["step"] == sections["optimiser"]["step"] + 20 * 80
    assert result["evaluations"][-1]["mean"] > 150  # random play gets 22, and the kills make each training another
    assert list(Path("a/evaluation/videos").glob("generation-*/best/*.mp4"))
    assert run("CartPole-v1", "a", episodes=10, seed=5)["return"]["mean"] > 150
    with pytest.raises(rollcast.InputError, match="trained on CartPole-v1"):
        run("Acrobot-v1", "a")


@pytest.mark.slow
def test_training_repeats_at_any_number_of_workers():
    Path("ppo.yaml").write_text("learning_rate: 3e-4\nhidden: [8]")
    for out, workers in (("a", 0), ("b", 2)):
        cli("train", "Pendulum-v1", "--steps=600", "--config=ppo.yaml", "--out", out, *QUICK, "--workers", workers)
    (notes, first), (_, second) = checkpoint("a"), checkpoint("b")
    assert notes["settings"]["learning_rate"] == 3e-4 and first["network"]["actor.0.weight"].shape == (8, 3)
    assert all((first["network"][name] == second["network"][name]).all() for name in first["network"])
    assert first["network"]["log_std"] != 0


@pytest.mark.slow
def test_a_cnn_learns_to_see():
    Path("lamp.py").write_text("""
import gymnasium as gym, numpy as np
class Lamp(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (36, 40, 3), np.uint8), gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        self.side, picture = seed % 2, np.zeros((36, 40, 3), np.uint8)
        picture[:, 20 * self.side : 20 * self.side + 20] = 255
        return picture, {}
    def step(self, action):
        return np.zeros((36, 40, 3), np.uint8), float(action == self.side), True, False, {}
""")
    cli("train", "lamp.py:Lamp", "--steps=1500", "--out=a", *QUICK)
    assert "eye.0.weight" in checkpoint()[1]["network"] and run("lamp.py:Lamp", "a", episodes=30)["return"]["mean"] == 1


@pytest.mark.slow
def test_divergence_stops_with_a_message_and_keeps_the_last_good_checkpoint():
    done = cli("train", "Pendulum-v1", "--steps=9000", "--out=a", "--set=learning_rate=1e30", *QUICK, status=1)
    assert "diverged" in done.stderr and "Traceback" not in done.stderr
    assert all(np.isfinite(array).all() for array in checkpoint()[1]["network"].values())


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--set=gama=0.9", "Did you mean gamma"),
        ("--set=gamma=2", "from 0 to 1"),
        ("--device=cuda:99", "cannot use the device"),
    ],
)
def test_bad_settings_are_refused(option, message):
    assert message in cli("train", "CartPole-v1", "--steps=9", option, status=2).stderr


@pytest.mark.slow
def test_the_command_to_evaluate_with_has_the_same_environment():
    flags = ["--env-arg", "g=2.5", "--max-steps", "9"]
    assert cli("train", "Pendulum-v1", "--steps=64", "--out=a", *QUICK, *flags).stdout.split()[-4:] == flags


def test_a_resume_plays_the_evaluations_that_were_under_way(monkeypatch):
    def train(out):
        settings = {"length": 16, "envs": 4, "epochs": 1, "evaluations": 3, "evaluation_episodes": 4, "max_lag": 0}
        training = Training("CartPole-v1", 384, settings, "cpu", 0, {"workers": 0, "out": out, "resume": True})
        asyncio.run(training.run())
        return [(stage["steps"], stage["mean"]) for stage in training.evaluations]

    async def stop_before_any_is_listed(self, evaluation):
        await evaluation
        while self.steps < 384:
            await asyncio.sleep(0)
        raise rollcast.RunError("stopped")

    with monkeypatch.context() as patch, pytest.raises(rollcast.RunError, match="stopped"):
        patch.setattr(Training, "_list_evaluation", stop_before_any_is_listed)
        train("a")
    assert checkpoint()[0]["evaluations"] == []
    assert train("a") == train("undisturbed") and checkpoint()[0]["under_way"] == []


def test_a_training_whose_checkpoint_is_gone_does_not_start_again():
    def train(steps):
        options = {"out": "a", "resume": True, "workers": 0}
        settings = {"evaluations": 0, "length": 64, "envs": 2}
        asyncio.run(Training("CartPole-v1", steps, settings, "cpu", 0, options).run())

    train(256)
    Path("a/checkpoint.safetensors").unlink()
    with pytest.raises(rollcast.InputError, match=r"checkpoint\.safetensors is gone"):
        train(512)
