"""Environments for an interpreter that has only NumPy. This file must run on Python 3.8."""

import os
import signal
import sys
from types import SimpleNamespace

import numpy as np


class Walk:
    """Has the old Gym API, and draws its start and its noise from the global generator."""

    observation_space = SimpleNamespace(low=np.full(2, -99.0), high=np.full(2, 99.0), dtype=np.float64)
    action_space = SimpleNamespace(n=3)

    def __init__(self, length=8):
        self.length = length

    def seed(self, seed):
        np.random.seed(seed)

    def reset(self):
        self.place, self.t = np.random.uniform(-3, 3), 0
        return np.array([self.place, self.t])

    def step(self, action):
        self.place, self.t = self.place + action - 1 + np.random.normal(0, 0.3), self.t + 1
        info = {"success": abs(self.place) < 0.4, "pid": os.getpid(), "python": sys.version_info[1]}
        info["has_rollcast"] = "rollcast" in sys.modules or "ray" in sys.modules
        return np.array([self.place, self.t]), -abs(self.place), self.t == self.length, info

    def render(self, mode="human"):
        image = np.zeros((32, 48, 3), np.uint8)
        image[:16] = 255, 20 * self.t, 0
        return image


def homeward(observation):
    return 1 - int(np.sign(np.round(observation[0])))


def plain_walk(seed):
    env = Walk()
    env.seed(seed)
    observation, total, done = env.reset(), 0.0, False
    while not done:
        observation, reward, done, _ = env.step(homeward(observation))
        total += reward
    return total


class Troubled(Walk):
    """At step 3 of the episode with seed 5, it does what it is told to."""

    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    def seed(self, seed):
        super().seed(seed)
        self.is_chosen = seed == 5

    def step(self, action):
        if self.is_chosen and self.t == 3:
            print("about to", self.trouble)
            if self.trouble == "raise":
                raise ValueError("the arm fell off")
            if self.trouble == "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            with open("pid.partial", "w") as file:
                file.write(str(os.getpid()))
            os.rename("pid.partial", "pid")
            sum(range(10**14))  # holds the GIL
        return super().step(action)


class OncePerProcess(Walk):
    """As an engine that cannot be started twice, even after it was closed."""

    was_built = False

    def __init__(self):
        super().__init__()
        assert not OncePerProcess.was_built, "the engine has been started already"
        OncePerProcess.was_built = True


class Costly(Walk):
    """Gives six values, as Safety-Gymnasium does."""

    def step(self, action):
        observation, reward, done, info = super().step(action)
        return observation, reward, 0.5 * self.t, done, False, info


class Doubled:
    """A wrapper that needs no Gymnasium."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def step(self, action):
        observation, reward, done, info = self.env.step(action)
        return observation, 2 * reward, done, info
