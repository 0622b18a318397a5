"""What one recorder can take: episodes from synthetic actors, and bytes on their way to a consumer."""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from measure import REPEATS, ratios, run_script, spread, tree_of

import rollcast
from rollcast.data.groups import Group
from rollcast.data.records import ROW, Rows, Traces
from rollcast.options.settings import Settings
from rollcast.recording.formats import FORMAT, group_to_json
from rollcast.recording.ledger import Ledger
from rollcast.recording.recorder import Recorder
from rollcast.recording.run_folder import write_json
from rollcast.rollout.recorder_client import RecorderClient
from rollcast.runtime.choice import open_backend

SECONDS = 4
FIRST_RELEASE = "483ca9d"


def synthetic_rows(first, count, rng):
    """Like CartPole's: about 22 steps each, with their actions."""
    table = np.zeros(count, ROW)
    table["episode"] = table["index"] = np.arange(first, first + count)
    table["seed"], table["slot"] = rng.integers(2**32, size=count), table["episode"] % 16
    table["length"] = table["return"] = table["score"] = rng.integers(9, 36, count)
    table["batch_steps"], table["time"], table["terminated"], table["success"] = table["index"], time.time(), 1, -1
    steps = np.ones(table["length"].sum(), np.int8)
    traces = Traces(table["episode"].copy(), table["length"].copy(), steps, steps, np.zeros((count, 4), np.float32))
    return Rows(0, 0, table, traces)


async def episodes_per_second(batch, folder):
    write_json(folder / "run.json", {"format": FORMAT, "env": "synthetic", "started": time.time()})
    link, rng, sent = RecorderClient(await open_backend(Settings())), np.random.default_rng(0), 0
    link.open(folder, Settings())
    await link.call(Recorder.plan, [group_to_json(Group(capture="reuse"))], [])
    began = time.perf_counter()

    async def actor():
        nonlocal sent
        while time.perf_counter() - began < SECONDS:
            sent += batch
            await link.record(synthetic_rows(sent - batch, batch, rng))

    await asyncio.gather(*(actor() for _ in range(4)))
    seconds = time.perf_counter() - began
    assert (await link.read(Ledger.totals))[0] == sent
    await link.close()
    return sent / seconds


class Pictures(gym.Env):
    """Costs nothing to step, so that only the transport is measured."""

    observation_space = gym.spaces.Box(0, 255, (210, 160, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)
    picture = observation_space.sample()

    def reset(self, *, seed=None, options=None):
        self.left = 20 + seed % 60
        return self.picture, {}

    def step(self, action):
        self.left -= 1
        return self.picture, 0.0, self.left == 0, False, {}


async def megabytes_per_second(folder):
    async with rollcast.Rollout(Pictures, best=0, out=folder) as rollout:
        began, size = None, 0
        async for episode in rollout.episodes():
            began = began or time.perf_counter() + 2  # after a warm-up
            size += episode.observations.nbytes * (time.perf_counter() > began)
            if (seconds := time.perf_counter() - began) > SECONDS:
                break
    return size / seconds / 1e6


def beside_the_first_release():
    """That commit is measured by its own copy of this script, which sends the same rows."""
    with tree_of(FIRST_RELEASE) as old:
        sides = [
            ("recorder.py", {}, now := []),
            (old / "benchmarks/recorder.py", {"PYTHONPATH": str(old)}, before := []),
        ]
        for repeat in range(REPEATS):
            for script, variables, rates in sides[:: -1 if repeat % 2 else 1]:
                rates.append(run_script(script, 500, **variables))
    print(f"Episodes/s in batches of 500: {spread(now, 0)}, or {spread(ratios(now, before))} times {FIRST_RELEASE}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        with tempfile.TemporaryDirectory() as scratch:
            size = int(sys.argv[1])
            work = episodes_per_second(size, Path(scratch)) if size else megabytes_per_second(scratch)
            print("RESULT", asyncio.run(work))
    else:
        beside_the_first_release()
        for label, size in (("Reports/s of one episode", 1), ("MB/s to a consumer", 0)):
            print(f"{label}: {spread([run_script('recorder.py', size) for _ in range(3)], 0)}")
