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

CHUNK, STEP_SECONDS, SECONDS = 10, 0.002, 15
CAPACITY = CORES / STEP_SECONDS  # steps a second, of the simulation and of one server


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


async def start_server():
    free_at = 0.0

    async def talk(connection):
        nonlocal free_at
        with contextlib.suppress(ConnectionClosed):
            await connection.send(msgpack.packb({}))
            async for _ in connection:
                free_at = max(free_at, time.monotonic()) + CHUNK / CAPACITY
                await asyncio.sleep(free_at - time.monotonic())
                await connection.send(msgpack.packb({"actions": [0] * CHUNK}))

    return f"ws://127.0.0.1:{(await serve(talk, '127.0.0.1', 0)).sockets[0].getsockname()[1]}"


def measure(replicas, step_seconds):
    thread = LoopThread()
    urls = ",".join(thread.block(start_server()) for _ in range(replicas))
    episodes = int(CAPACITY * replicas * SECONDS / (5 * CHUNK))
    summary = rollcast.run(Busy, urls, env_args={"seconds": step_seconds}, episodes=episodes, best=0)
    return summary.steps_per_second


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print("RESULT", measure(int(sys.argv[1]), float(sys.argv[2])))
    else:
        set_ups = (1, STEP_SECONDS), (1, 0), (2, 0)
        equal, one, two = zip(*([run_script("servers.py", *each) for each in set_ups] for _ in range(3)), strict=True)
        print(f"Simulation and a server of equal capacity: {spread([rate / CAPACITY for rate in equal])} of it")
        print(f"The server as the limit: one replica has {spread([rate / CAPACITY for rate in one])} of its capacity,")
        print(f"and two give {spread(ratios(two, one))} times one")
