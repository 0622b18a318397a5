"""The limit and Rollcast, one measurement each: `python contestants.py NAME ENV CORES [POLICY]` prints steps/s."""

import asyncio
import contextlib
import multiprocessing
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import workload
from limits import bare_rate, seeding
from workload import TIMED_SECONDS, WARM_SECONDS


def limit(name, cores, policy):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(cores) as pool:
        barrier = manager.Barrier(cores)
        return sum(pool.starmap(bare_rate, [(name, policy, process, barrier) for process in range(cores)], 1))


def steady_rate(rows):
    return _steady_rate(np.array([(row["worker"] * 65536 + row["slot"], row["time"], row["length"]) for row in rows]))


def _steady_rate(rows):
    """Steps per second. Each slot is timed from one of its episodes' ends to another, so that long episodes do not
    blur the figure; every wait in between is counted."""
    rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
    slots = np.split(rows, np.flatnonzero(np.diff(rows[:, 0])) + 1)
    start, total = max(ends[0, 1] for ends in slots) + WARM_SECONDS / 2, 0.0
    for ends in slots:
        ends = ends[max(0, np.count_nonzero(ends[:, 1] < start) - 1) :]
        assert len(ends) > 1, "a slot finished too few episodes to be timed"
        total += ends[1:, 2].sum() / (ends[-1, 1] - ends[0, 1])
    return total


def _rollcast(name, cores, policy, consume):
    import rollcast
    from rollcast.plan.preflight import Preflight
    from rollcast.recording.run_folder import LEDGER
    from rollcast.rollout.session import Session

    seconds = 2 * WARM_SECONDS + TIMED_SECONDS
    seconds += 8 * name.startswith(("ALE/", "envpool:HalfCheetah"))  # each slot must finish two episodes
    if name.startswith("gymnax:"):
        policy = rollcast.JaxPolicy(*workload.jax_mlp(name))

    async def feed(options):
        async with rollcast.Rollout(name, policy, **options) as rollout:
            deadline = None
            async for _ in rollout.episodes():
                deadline = deadline or time.monotonic() + seconds
                if time.monotonic() > deadline:
                    break

    def evaluate(options):
        """What `rollcast run` does, stopped by the clock."""
        with Session(Preflight(name, policy, options)) as session:
            playing = session.thread.submit(session.runner.play_episodes(10**9, None))
            while not (playing.done() or len(session.stats.worker_episodes) == cores):
                time.sleep(0.1)
            time.sleep(seconds)

    with tempfile.TemporaryDirectory() as folder:
        options = {"workers": cores, "best": 0, "seeding": seeding(name), "out": folder}
        asyncio.run(feed(options)) if consume else evaluate(options)
        with contextlib.closing(sqlite3.connect(Path(folder, LEDGER))) as db:
            return _steady_rate(
                np.array(db.execute("SELECT worker * 65536 + slot, time, length FROM episodes").fetchall())
            )


def evaluation(name, cores, policy):
    return _rollcast(name, cores, policy, consume=False)


def transitions(name, cores, policy):
    return _rollcast(name, cores, policy, consume=True)


if __name__ == "__main__":
    contestant, name, cores, policy, *_ = *sys.argv[1:], "Mlp"
    print(f"\nRESULT {globals()[contestant](name, int(cores), getattr(workload, policy))}", flush=True)
