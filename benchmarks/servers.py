"""How well simulation and inference overlap, and what a second replica gains.

A server answers one request at a time with a chunk of 10, and sleeps for its inference. The simulator burns CPU time.
"""

import asyncio
import contextlib
import sys
import time

import gymnasium as gym
import msgpack
import numpy as np
from measure import CORES, ratios, run_script, spread
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

import rollcast
from rollcast.runtime.tasks import LoopThread

CHUNK, EPISODES = 10, 300
# The replicas, and the seconds of CPU time in a step. With none, the server has the capacity of the first set-up.
SET_UPS = (1, 0.002), (1, 0.005), (1, 0), (2, 0)


class Busy(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,), np.float64), gym.spaces.Discrete(2)

    def __init__(self, seconds):
        self.seconds = seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = self.np_random.integers(3, 8) * CHUNK
        return self.np_random.random(1), {}

    def step(self, action):
        until, self.steps_left = time.thread_time() + self.seconds, self.steps_left - 1
        while time.thread_time() < until:
            pass
        return self.np_random.random(1), 0.0, self.steps_left == 0, False, {}


async def start_server(capacity):
    free_at = 0.0

    async def talk(connection):
        nonlocal free_at
        with contextlib.suppress(ConnectionClosed):
            await connection.send(msgpack.packb({}))
            async for _ in connection:
                free_at = max(free_at, time.monotonic()) + CHUNK / capacity
                await asyncio.sleep(free_at - time.monotonic())
                await connection.send(msgpack.packb({"actions": [0] * CHUNK}))

    return f"ws://127.0.0.1:{(await serve(talk, '127.0.0.1', 0)).sockets[0].getsockname()[1]}"


def simulation_capacity(step_seconds):
    """The steps a second of a bare loop on every core."""
    env, began = Busy(step_seconds), time.perf_counter()
    env.reset(seed=0)
    for _ in range(200):
        env.step(0)
    return CORES * 200 / (time.perf_counter() - began)


def measure(replicas, step_seconds):
    """The share of one server's capacity: with every slot in play, and over the whole run."""
    thread, capacity = LoopThread(), simulation_capacity(step_seconds or SET_UPS[0][1])
    urls = ",".join(thread.block(start_server(capacity)) for _ in range(replicas))
    summary = rollcast.run(Busy, urls, env_args={"seconds": step_seconds}, episodes=EPISODES * replicas, best=0)
    ends = sorted((row["time"], row["length"]) for row in rollcast.open(summary.folder).rows())
    middle = ends[len(ends) // 4 : -len(ends) // 8]
    rate = sum(length for _, length in middle[1:]) / (middle[-1][0] - middle[0][0])
    return rate / capacity, summary.steps_per_second / capacity


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print("RESULT", *measure(int(sys.argv[1]), float(sys.argv[2])))
    else:
        rounds = np.array([[run_script("servers.py", *each) for each in SET_UPS] for _ in range(3)])
        for part, (fast, slow, one, two) in zip(("Once under way", "Over the whole run"), rounds.T, strict=True):
            print(f"{part}, of equal capacity: {spread(fast)} with steps of 2 ms, and {spread(slow)} with 5 ms.")
            print(f"  With the server as the limit: {spread(one)}, and {spread(ratios(two, one))} times that from two.")
