"""`rollcast.make_vec`, which records every episode, beside the vector environments that record nothing."""

import functools
import sys
import time

import gymnasium as gym
import numpy as np
from measure import REPEATS, ratios, run_script, spread

ENV, SIZE, SECONDS = "HalfCheetah-v5", 16, 5
PEERS = ("SyncVectorEnv", "AsyncVectorEnv", "SubprocVecEnv")


def build(contestant):
    makers = [functools.partial(gym.make, ENV)] * SIZE
    if contestant == "SubprocVecEnv":
        from stable_baselines3.common.vec_env import SubprocVecEnv

        return SubprocVecEnv(makers, "fork")
    if contestant == "rollcast":
        import rollcast

        return rollcast.make_vec(ENV, SIZE, best=0)
    return getattr(gym.vector, contestant)(makers)


def measure(contestant):
    envs = build(contestant)
    actions = np.random.default_rng(0).uniform(-1, 1, (200, SIZE, 6)).astype(np.float32)
    envs.reset()
    for batch in actions:  # a warm-up
        envs.step(batch)
    steps, began = 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < SECONDS:
        for batch in actions:
            envs.step(batch)
        steps += len(actions) * SIZE
    envs.close()
    return steps / seconds


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print("RESULT", measure(sys.argv[1]))
    else:
        rates = {who: [] for who in ("rollcast", *PEERS)}
        for repeat in range(REPEATS):
            for who in list(rates)[:: -1 if repeat % 2 else 1]:
                rates[who].append(run_script("vector.py", who))
        ours, *others = rates.values()
        print(f"{ENV}, {SIZE} environments: {spread(ours, 0)} steps/s")
        for name, theirs in zip(PEERS, others, strict=True):
            print(f"{spread(ratios(ours, theirs))} times {name}")
