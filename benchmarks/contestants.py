"""The limit and Rollcast, one measurement each: `python contestants.py NAME ENV CORES` prints steps per second."""

import asyncio
import collections
import itertools
import multiprocessing
import sys
import tempfile
import time

import numpy as np
from workload import TIMED_SECONDS, WARM_SECONDS, WIDTH, Mlp, make_env, rate, vector_rate

NATIVE_WIDTH = 64


def seeding(name):
    return "worker" if name.startswith("ALE/") else "episode"


def _bare_loop(name, process):
    """Sixteen environments and the batched policy, with nothing recorded."""
    envs = [make_env(name) for _ in range(WIDTH)]
    policy = Mlp(envs[0].observation_space, envs[0].action_space)
    seeds = itertools.count(process << 24)
    observations = np.stack([env.reset(seed=next(seeds))[0] for env in envs])
    if seeding(name) == "worker":
        seeds = itertools.repeat(None)

    def advance():
        actions = policy.act(observations)
        for row, action in enumerate(actions.tolist() if policy.discrete else actions):
            observations[row], _, terminated, truncated, _ = envs[row].step(action)
            if terminated or truncated:
                observations[row] = envs[row].reset(seed=next(seeds))[0]
        return WIDTH

    return rate(advance)


def _native_loop(name, process):
    from rollcast.core.groups import Group
    from rollcast.envs.source import EnvSource

    envs = EnvSource.find(name).make(Group().with_traits(width=NATIVE_WIDTH), seed=process << 16)
    return vector_rate(envs, Mlp(envs.single_observation_space, envs.single_action_space))


def limit(name, cores):
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        return sum(pool.starmap(_native_loop if ":" in name else _bare_loop, [(name, n) for n in range(cores)], 1))


def steady_rate(rows):
    """Steps per second from the ledger. Each slot is timed from one of its episodes' ends to another, so that
    long episodes do not blur the figure; every wait in between is counted."""
    slots = collections.defaultdict(list)
    for row in rows:
        slots[row["worker"], row["slot"]].append((row["time"], row["length"]))
    start = max(min(ends)[0] for ends in slots.values()) + WARM_SECONDS / 2
    total = 0.0
    for ends in slots.values():
        ends = sorted(ends)
        ends = ends[max(0, sum(when < start for when, _ in ends) - 1) :]
        total += sum(length for _, length in ends[1:]) / (ends[-1][0] - ends[0][0])
    return total


def _rollcast(name, cores, consume):
    import rollcast
    from rollcast.rollout.preflight import Preflight
    from rollcast.rollout.runner import play_episodes
    from rollcast.rollout.session import Session

    seconds = 2 * WARM_SECONDS + TIMED_SECONDS + 8 * name.startswith("ALE/")  # each slot must finish two games

    async def feed(options):
        async with rollcast.Rollout(name, Mlp, **options) as rollout:
            deadline = None
            async for _ in rollout.episodes():
                deadline = deadline or time.monotonic() + seconds
                if time.monotonic() > deadline:
                    break

    def evaluate(options):
        """What `rollcast run` does, stopped by the clock."""
        with Session(Preflight(name, Mlp, options)) as session:
            playing = session.thread.submit(play_episodes(session, 10**9, None))
            while not (playing.done() or session.stats.episodes):
                time.sleep(0.1)
            time.sleep(seconds)

    with tempfile.TemporaryDirectory() as folder:
        options = {"workers": cores, "best": 0, "seeding": seeding(name), "out": folder}
        asyncio.run(feed(options)) if consume else evaluate(options)
        return steady_rate(rollcast.open(folder).rows())


def evaluation(name, cores):
    return _rollcast(name, cores, consume=False)


def transitions(name, cores):
    return _rollcast(name, cores, consume=True)


if __name__ == "__main__":
    contestant, name, cores = sys.argv[1:4]
    print(f"\nRESULT {globals()[contestant](name, int(cores))}", flush=True)
