"""`rollcast train` with its defaults, scored on 100 unseen episodes, and timed beside Stable-Baselines3's PPO."""

import argparse
import json
import subprocess
import sys
import time

from measure import run_script, spread

TASKS = {"CartPole-v1": 100_000, "Pendulum-v1": 200_000, "LunarLander-v3": 1_000_000, "HalfCheetah-v5": 1_000_000}
SB3 = """
import sys, torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from rollcast.learner.hyperparameters import Hyperparameters as s
name, steps, seed = sys.argv[1], *map(int, sys.argv[2:])
envs = VecNormalize(make_vec_env(name, s.envs, seed), gamma=s.gamma)  # in one process, which is its faster way here
PPO("MlpPolicy", envs, lambda left: s.learning_rate * left, s.length, s.minibatch, s.epochs, s.gamma, s.gae_lambda,
    s.clip, ent_coef=s.entropy, seed=seed).learn(steps).save("agent.zip")
envs.save("vecnormalize.pkl")
"""


def train_and_score(who, name, seed):
    """The mean return, and the seconds that the whole training command took."""
    rollcast, began = [sys.executable, "-m", "rollcast"], time.perf_counter()
    if who == "rollcast":
        options = [f"--steps={TASKS[name]}", f"--seed={seed}", "--set=evaluations=0", "--out=agent"]
        subprocess.run([*rollcast, "train", name, *options], check=True)
    else:
        subprocess.run([sys.executable, "-c", SB3, name, str(TASKS[name]), seed], check=True)
    seconds, policy = time.perf_counter() - began, "agent" if who == "rollcast" else "agent.zip"
    scoring = ["run", name, f"--policy={policy}", "--episodes=100", "--seed=1000", "--best=0", "--workers=0", "--json"]
    return json.loads(subprocess.check_output([*rollcast, *scoring]))["return"]["mean"], seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", default=list(TASKS), choices=TASKS)
    parser.add_argument("--peer-seeds", type=int, default=3, help="Stable-Baselines3 takes most of the time")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print("RESULT", *train_and_score(*arguments.one))
    for task in [] if arguments.one else arguments.tasks:
        results = {"rollcast": [], "sb3": []}
        for seed in range(3):
            for who in (
                ["rollcast", "sb3"] if TASKS[task] >= 1_000_000 and seed < arguments.peer_seeds else ["rollcast"]
            ):
                results[who].append(run_script("training.py", "--one", who, task, seed))
        for who, rounds in results.items():
            if rounds:
                scores = ", ".join(f"{score:,.0f}" for score, _ in rounds)
                print(f"{task}, {who}: scores {scores}; {spread([seconds for _, seconds in rounds], 0)} s", flush=True)
        if results["sb3"]:
            shares = [ours[1] / theirs[1] for ours, theirs in zip(*results.values(), strict=False)]
            print(f"{task}: {spread(shares)} of Stable-Baselines3's time", flush=True)
