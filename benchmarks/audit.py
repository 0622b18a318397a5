"""What the audit costs in runs of 200 episodes, whether it raises a false alarm, and which planted faults it catches.

`python audit.py [ENV[,KEY=VALUE]...]...` takes other simulators, in an interpreter that has them.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from measure import CORES, spread

import rollcast
from rollcast.options.checks import literal
from rollcast.rollout.audit import Auditor

WORKLOADS = (
    "CartPole-v1",
    "FrozenLake-v1",
    "LunarLander-v3",
    "BipedalWalker-v3,max_steps=300",
    "HalfCheetah-v5",
    "ALE/Breakout-v5",
    "minigrid:MiniGrid-Empty-5x5-v0",
    "dm_control/cartpole-swingup-v0,max_steps=300",
    "gymnax:CartPole-v1",
    "mpe2:simple_tag_v4",
)
EPISODES, REPEATS = 200, 3


def share_of_the_audit(env, options):
    """The audits' time, as a share of the run's. One in mid-run holds up one worker, and the last one holds up all."""
    seconds, audit = [], Auditor._audit

    async def timed(auditor, worker, job, work):
        began = time.perf_counter()
        await audit(auditor, worker, job, work)
        seconds.append((time.perf_counter() - began) / (1 if work is None else max(1, options["workers"])))

    with mock.patch.object(Auditor, "_audit", timed), tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        summary = rollcast.run(env, "random", episodes=EPISODES, best=0, progress=False, out=folder, **options)
    assert summary.audit["episodes"], summary.audit["checked"]
    return 100 * sum(seconds) / (time.perf_counter() - began), summary


def costs(workloads):
    print(f"| % of the run's time | In this process | On {CORES} workers | Warnings |\n|---|---|---|---|")
    for workload in workloads:
        env, *pairs = workload.split(",")
        options = {key: literal(value) for key, value in (pair.split("=", 1) for pair in pairs)}
        cells, warnings = [], set()
        for workers in (0, CORES):
            found = [share_of_the_audit(env, options | {"workers": workers, "seed": n}) for n in range(REPEATS)]
            cells.append(spread([share for share, _ in found], 1))
            warnings.update(*(summary.warnings for _, summary in found))
        print(f"| {workload} | {' | '.join(cells)} | {' '.join(warnings) or 'none'} |", flush=True)


def planted():
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
    import planted_faults

    for name in planted_faults.FAULTS:
        print("caught" if planted_faults.is_caught(name) else "MISSED", name)


if __name__ == "__main__":
    logging.getLogger("rollcast").setLevel(logging.ERROR)
    costs(sys.argv[1:] or WORKLOADS)
    if not sys.argv[1:]:
        planted()
