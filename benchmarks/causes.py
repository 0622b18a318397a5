"""What --vary and the fingerprints for `verify` cost: `python causes.py [fingerprints] [memory]`."""

import logging
import re
import sys
import time
from pathlib import Path

import numpy as np
from measure import run_script, spread

import rollcast
from rollcast.actors.messages import Budget

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from cause_toys import Planted
from parts import jobs, sampler_of

PAIRS, TURNS = 24, 4
# Each with the batch steps of one turn.
ENVS = {"CartPole-v1": 500, "MountainCar-v0": 500, "HalfCheetah-v5": 100, "Humanoid-v5": 10}


def time_ratio(env, batch_steps, first):
    """Two samplers take turns at the same episodes of a random policy, the cheapest there is."""
    samplers, seconds = [sampler_of(env, "random", width=16, may_reseed=False) for _ in range(2)], np.zeros(2)
    samplers[first]._episodes._interim = None
    for sampler in samplers:
        sampler.submit(jobs(range(16_000)))
        sampler.sample(Budget(batch_steps=1))  # builds the environments
    for turn in range(TURNS):
        for place in (turn % 2, 1 - turn % 2):
            began = time.process_time()
            samplers[place].sample(Budget(batch_steps=batch_steps))
            if turn == TURNS - 1:  # about as often as in a run
                samplers[place].flush()
            seconds[place] += time.process_time() - began
    return seconds[1 - first] / seconds[first]


def fingerprints():
    for env, batch_steps in ENVS.items():
        found = [time_ratio(env, batch_steps, pair % 2) for pair in range(PAIRS)]
        print(f"{env}: {spread(found, 3)} times the CPU time with fingerprints")


def peak_memory(episodes, is_varied):
    logging.disable(logging.WARNING)
    vary = {"mass": (1, 10), "options.tilt": (-1, 1)} if is_varied else {}
    rollcast.run(Planted, vary=vary, episodes=episodes, workers=0, best=0, progress=False)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])  # getrusage has the parent's too


def memory():
    for is_varied, words in ((1, "varied"), (0, "plain")):
        few, many = (run_script("causes.py", "--measure", count, is_varied) for count in (100, 100_000))
        more = (many - few) / 1000
        print(f"100,000 {words} episodes: {many / few:.2f} times the peak memory of 100, or {more:.0f} MB more")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print("RESULT", peak_memory(*map(int, sys.argv[2:])))
    else:
        for name in sys.argv[1:] or ("fingerprints", "memory"):
            globals()[name]()
