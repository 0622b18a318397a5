"""What one item costs at ten times the size: `python scale.py [NAME]...`. Each ratio should be at most 1.3."""

import contextlib
import itertools
import json
import logging
import statistics
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from measure import ratios, run_script, spread

import rollcast
from rollcast.plan.cases import read_cases

ROUNDS = 3
IN_PROCESS = {"workers": 0, "progress": False}


class OneStep(gym.Env):
    """So that the time is Rollcast's."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space, action_space = gym.spaces.Box(0, 1, (1,), np.float32), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.np_random.random(), True, False, {}

    def render(self):
        return np.arange(16 * 16 * 3, dtype=np.uint8).reshape(16, 16, 3)


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def late_cost(call, count):
    """The mean over the last fifth of so many calls. Work in the background counts."""
    return statistics.mean([cpu_seconds(lambda: list(call())) for _ in range(count)][-count // 5 :])


def calls(count):
    """One episodes(64) call"""
    with rollcast.Rollout(OneStep, **IN_PROCESS) as rollout:
        return late_cost(lambda: rollout.episodes(64), count)


def generations(count):
    """One generation of 10, with its videos"""
    with rollcast.Rollout(OneStep, **IN_PROCESS) as rollout:
        return late_cost(lambda: rollout.generation([rollcast.Individual()] * 10, 1), count)


def changes(count):
    """One set_cases call with new cases, and the 16 episodes after it"""
    with rollcast.Rollout(OneStep, best=0, **IN_PROCESS) as rollout:
        episodes, levels = iter(rollout.episodes()), itertools.count()

        def change():
            rollout.set_cases([{"name": f"level-{next(levels)}"} for _ in range(2)], [1, 3])
            return itertools.islice(episodes, 16)

        return late_cost(change, count)


def cases(count):
    """One case of 3 episodes, with their videos"""

    def play(count):
        rollcast.run(OneStep, cases=[{"name": f"case {number}"} for number in range(count)], episodes=3, **IN_PROCESS)

    play(2)  # imports
    return cpu_seconds(lambda: play(count)) / count


def lines(count):
    """One line of a JSON Lines file"""
    Path("cases.jsonl").write_text("".join(json.dumps({"prompt": "x" * 950}) + "\n" for _ in range(count)))
    return min(cpu_seconds(lambda: read_cases("cases.jsonl")) for _ in range(3)) / count


def resident_bytes(process):
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += each.memory_info().rss
    return total


def episodes(count):
    """One CartPole episode on Ray, in wall time"""
    command = [sys.executable, "-m", "rollcast", "run", "CartPole-v1", f"--episodes={count}", "--json"]
    process, peak = psutil.Popen(command, stdout=subprocess.PIPE), 0
    while process.poll() is None:
        peak = max(peak, resident_bytes(process))
        time.sleep(0.25)
    return json.load(process.stdout)["seconds"] / count, peak / 1e6


SIZES = {calls: 500, changes: 500, generations: 100, cases: 200, lines: 1000, episodes: 20_000}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        logging.disable(logging.WARNING)
        print("RESULT", *np.resize(globals()[sys.argv[2]](int(sys.argv[3])), 2))
        sys.exit()
    for item, size in SIZES.items():
        if sys.argv[1:] and item.__name__ not in sys.argv[1:]:
            continue
        rounds = [
            [run_script("scale.py", "--measure", item.__name__, count) for count in (size, 10 * size)]
            for _ in range(ROUNDS)
        ]
        (small, large), (small_memory, large_memory) = np.transpose(rounds, (2, 1, 0))
        print(
            f"{item.__doc__}: {spread(ratios(large, small))} times as much at {10 * size:,} as at {size:,}, "
            f"where it takes {spread(small * 1000, 3)} ms"
        )
        if item is episodes:
            print(f"The peak memory of all processes: {spread(ratios(large_memory, small_memory))} times as much")
