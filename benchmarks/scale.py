"""Time and peak memory of 20,000 and of 200,000 CartPole episodes, over all of a run's processes."""

import contextlib
import json
import subprocess
import sys
import time

import psutil
from measure import ratios, run_script, spread


def resident_bytes(process):
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += each.memory_info().rss
    return total


def measure(episodes):
    command = [sys.executable, "-m", "rollcast", "run", "CartPole-v1", "--episodes", episodes, "--json"]
    process, peak = psutil.Popen(command, stdout=subprocess.PIPE), 0
    while process.poll() is None:
        peak = max(peak, resident_bytes(process))
        time.sleep(0.25)
    return json.load(process.stdout)["seconds"], peak / 1e6


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print("RESULT", *measure(sys.argv[1]))
    else:
        rounds = [[*run_script("scale.py", 20_000), *run_script("scale.py", 200_000)] for _ in range(3)]
        short, small, long, large = zip(*rounds, strict=True)
        print(f"Ten times the episodes take {spread(ratios(long, short), 1)} times the time")
        print(f"and {spread(ratios(large, small))} times the memory: {spread(small, 0)} and {spread(large, 0)} MB")
