"""Rollcast evaluates and records a Stable-Baselines3 training run in the background, one checkpoint after another.

python examples/sb3_callback.py
"""

import subprocess
import sys
from pathlib import Path

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback


class RollcastCallback(CheckpointCallback):
    """Saves checkpoints, which `rollcast run --follow` picks up. `patience` must exceed the seconds between two."""

    def __init__(self, env, out, every, episodes=20, patience=15):
        super().__init__(every, f"{out}-checkpoints", save_vecnormalize=True)
        options = {
            "policy": self.save_path,
            "follow": patience,
            "episodes": episodes,
            "out": out,
            "best": 1,
            "workers": 1,
        }
        self.command = [sys.executable, "-m", "rollcast", "run", env, *(f"--{k}={v}" for k, v in options.items())]

    def _on_training_start(self):
        Path(self.save_path).mkdir(parents=True, exist_ok=True)
        self.process = subprocess.Popen(self.command)

    def _on_training_end(self):
        self.process.wait()


def main(steps=8192, out="runs/sb3-cartpole", **options):
    PPO("MlpPolicy", "CartPole-v1", seed=0).learn(steps, RollcastCallback("CartPole-v1", out, every=2048, **options))


if __name__ == "__main__":
    main()
