"""Three figures: `recovery` after an actor's death, `scaling` over many actors, and a `soak` with a slow consumer."""

import argparse
import asyncio
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from contestants import steady_rate
from measure import spread
from recorder import Pictures
from scale import resident_bytes

import rollcast


class Sleeper(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, pause):
        self.pause = pause

    def reset(self, *, seed=None, options=None):
        self.left = 5 + seed % 10
        return 0, {}

    def step(self, action):
        time.sleep(self.pause)
        self.left -= 1
        return 0, 1.0, self.left == 0, False, {"process": os.getpid()}


async def recovery(folder, options):
    """From SIGKILL to the first episode that the replacement delivers."""
    waits, victim, killed = [], None, None
    settings = {"env_args": {"pause": 0.001}, "workers": 1, "best": 0, "record": "process", "out": folder}
    async with rollcast.Rollout(Sleeper, **settings) as rollout:
        async for episode in rollout.episodes():
            if killed and episode.info["process"] != victim:
                waits.append(time.monotonic() - killed)
                killed = None
            elif not killed and episode.number > 300 * (len(waits) + 1):
                if len(waits) == 7:
                    break
                os.kill(victim := episode.info["process"], signal.SIGKILL)
                killed = time.monotonic()
    print(f"Work resumes {spread(waits)} s after an actor dies")


async def scaling(folder, options):
    rates = []
    for workers in (1, options.workers):
        out, settings = f"{folder}/{workers}", {"env_args": {"pause": 0.02}, "envs_per_worker": 4, "best": 0}
        rollcast.run(Sleeper, episodes=workers * (400 if workers > 1 else 100), workers=workers, out=out, **settings)
        rows = list(rollcast.open(out).rows())
        assert len({row["worker"] for row in rows}) == workers
        rates.append(steady_rate(rows))
    print(f"{options.workers} actors: {rates[1]:,.0f} steps/s, {rates[1] / rates[0] / options.workers:.2f} of linear")


async def soak(folder, options):
    import ray

    samples, size, spilled = [], 0, 0
    async with rollcast.Rollout(Pictures, best=0, out=folder) as rollout:
        began, session = time.monotonic(), Path(ray._private.worker._global_node.get_session_dir_path())
        async for episode in rollout.episodes():
            size += episode.observations.nbytes
            await asyncio.sleep(0.2)
            if (elapsed := time.monotonic() - began) > len(samples) * 5:
                samples.append(resident_bytes(psutil.Process()) / 1e6)
                spilled += sum(path.is_file() for path in session.glob("ray_spilled_objects*/*"))
            if elapsed > options.minutes * 60:
                break
    quarters = [f"{statistics.median(quarter):,.0f}" for quarter in np.array_split(samples, 4)]
    print(f"{size / 1e9:.1f} GB delivered; memory by quarter: {', '.join(quarters)} MB; {spilled} spilled files seen")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=["recovery", "scaling", "soak"])
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(globals()[arguments.figure](scratch, arguments))
