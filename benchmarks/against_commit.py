"""This tree's speed as a ratio to a commit's, for each way of sampling: `python against_commit.py COMMIT [ENV]`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import ratios, spread, tree_of
from workload import Mlp

import rollcast

ROOT = Path(__file__).resolve().parents[1]
ROUNDS, WARM_SECONDS, SECONDS = 3, 2, 5
OPTIONS = {"workers": 2, "best": 0}


def rate(step_counts):
    began, steps = None, 0
    for count in step_counts:
        began = began or time.perf_counter() + WARM_SECONDS
        steps += count * (time.perf_counter() > began)
        if (seconds := time.perf_counter() - began) > SECONDS:
            return steps / seconds
    raise AssertionError("the stream ended early")


def evaluation(env):
    return rollcast.run(env, Mlp, steps=700_000, progress=False, **OPTIONS)["steps_per_second"]


def episodes(env):
    with rollcast.Rollout(env, Mlp, **OPTIONS) as rollout:
        return rate(episode.length for episode in rollout.episodes())


def fragments(env):
    with rollcast.Rollout(env, Mlp, **OPTIONS) as rollout:
        return rate(fragment.rewards.size for fragment in rollout.fragments(128, 32))


def make_vec(env):
    with rollcast.make_vec(env, 32, **OPTIONS) as envs:
        envs.reset(seed=0)
        actions = np.zeros_like(envs.action_space.sample())
        return rate(iter(lambda: len(envs.step(actions)[1]), None))


WAYS = (evaluation, episodes, fragments, make_vec)


def measure(tree, env):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rollcast").symlink_to(tree / "rollcast")
        command = [sys.executable, Path(__file__).resolve(), "--measure", env]
        output = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, text=True)
    return list(map(float, output.split()[-len(WAYS) :]))


if __name__ == "__main__":
    commit, env = sys.argv[1], (*sys.argv[2:], "CartPole-v1")[0]
    if commit == "--measure":
        print(*(way(env) for way in WAYS))
        sys.exit()
    with tree_of(commit) as old:
        rounds = [(measure(old, env), measure(ROOT, env)) for _ in range(ROUNDS)]
    for place, way in enumerate(WAYS):
        before, now = ([each[side][place] for each in rounds] for side in (0, 1))
        print(f"{way.__name__}: {spread(ratios(now, before))} times {commit}'s {spread(before, 0)} steps/s")
