"""This tree's speed as a ratio to a commit's, for each way of sampling."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from measure import REPEATS, alternating, spread, tree_of
from workload import Mlp

import rollcast

ROOT = Path(__file__).resolve().parents[1]
WARM_SECONDS, SECONDS = 1, 3
OPTIONS = {"workers": 2, "best": 0}


class Camera(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (84, 84, 3), np.uint8), gym.spaces.Discrete(2)
    image = np.ones((84, 84, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.steps_left = 50 + seed % 50
        return self.image, {}

    def step(self, action):
        self.steps_left -= 1
        return self.image, 1.0, not self.steps_left, False, {}


def rate(step_counts):
    began, steps = None, 0
    for count in step_counts:
        began = began or time.perf_counter() + WARM_SECONDS
        steps += count * (time.perf_counter() > began)
        if (seconds := time.perf_counter() - began) > SECONDS:
            return steps / seconds
    raise AssertionError("the stream ended early")


def evaluation(env):
    return run_of(env, Mlp, 700_000)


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


def run_of(env, policy, steps, **options):
    return rollcast.run(env, policy, steps=steps, progress=False, **OPTIONS | options)["steps_per_second"]


def one_slot(env):
    return run_of(env, Mlp, 200_000, envs_per_worker=1)


def summed_values(env):
    return run_of(env, Mlp, 400_000, record="sum:obs:/0")


def images(env):
    with rollcast.Rollout(Camera, "random", **OPTIONS) as rollout:
        return rate(episode.length for episode in rollout.episodes())


def vector_engine(env):
    return run_of("gymnasium.vector:CartPole-v1", Mlp, 10_000_000)


def jax(env):
    return run_of("gymnax:CartPole-v1", "random", 15_000_000)


WAYS = (evaluation, episodes, fragments, make_vec, one_slot, summed_values, images, vector_engine, jax)


def measure(tree, env, ways):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rollcast").symlink_to(tree / "rollcast")
        command = [sys.executable, Path(__file__).resolve(), "--here", "--env", env, "--ways", *ways]
        output = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, text=True)
    return list(map(float, output.split()[-len(ways) :]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--ways", nargs="+", default=[way.__name__ for way in WAYS])
    parser.add_argument("--repeats", type=int, default=REPEATS)
    parser.add_argument("--here", action="store_true", help="print only this tree's steps a second")
    chosen = parser.parse_args()
    if chosen.here:
        print(*(globals()[way](chosen.env) for way in chosen.ways))
        sys.exit()
    with tree_of(chosen.commit) as old:
        sides = (functools.partial(measure, tree, chosen.env, chosen.ways) for tree in (old, ROOT))
        before, now = alternating(*sides, chosen.repeats)
    for way, old_rates, rates in zip(chosen.ways, before.T, now.T, strict=True):
        print(f"{way}: {spread(rates / old_rates)} times {chosen.commit}'s {spread(old_rates, 0)} steps/s")
