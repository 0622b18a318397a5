"""What a store and a tracker cost, and how long `best` takes. python outputs.py [speed] [bytes] [best] [kills]"""

import os
import shutil
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

import psutil
from measure import HERE, REPEATS, seconds_of, spread

import rollcast
from rollcast.recording import run_folder as files

QUIET = {"best": 0, "progress": False}


def callers_cpu_seconds():
    """Uploads and trackers work in this process, and W&B also in one of its own."""
    helpers = [each for each in psutil.Process().children(recursive=True) if "wandb" in each.name()]
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in helpers)


def speed(store):
    """In one program that keeps its Ray and its trackers' libraries. The share of the cores is the steadier figure."""
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path.cwd()}/mlflow.db"
    kinds = {
        "a local folder": lambda n: {},
        "a store": lambda n: {"out": f"{store.url}/speed-{n}"},
        "MLflow": lambda n: {"track": "mlflow"},
        "W&B": lambda n: {"track": "wandb"},
    }
    rates, shares = {name: [] for name in kinds}, {name: [] for name in kinds}
    for repeat in range(-1, REPEATS):
        for name in sorted(kinds, reverse=bool(repeat % 2)):
            began, used = time.monotonic(), callers_cpu_seconds()
            summary = rollcast.run(
                "CartPole-v1", episodes=100 if repeat < 0 else 150_000, **QUIET, **kinds[name](repeat)
            )
            assert not summary.warnings, summary.warnings
            if repeat >= 0:
                rates[name].append(summary.steps_per_second)
                shares[name].append((callers_cpu_seconds() - used) / (time.monotonic() - began) / summary.workers)
    for name in list(kinds)[1:]:
        ratios = [own / plain for own, plain in zip(rates[name], rates["a local folder"], strict=True)]
        print(f"Throughput with {name} ÷ with a local folder alone: {spread(ratios)}")
        added = [own - plain for own, plain in zip(shares[name], shares["a local folder"], strict=True)]
        print(f"The share of the cores that it adds: {spread(added, 3)}")


def uploaded_bytes(store):
    for episodes in (100_000, 1_000_000):
        before = store.uploaded
        rollcast.run(
            "envpool:CartPole-v1", episodes=episodes, out=f"{store.url}/{episodes}", envs_per_worker=64, **QUIET
        )
        print(f"Bytes uploaded for each of {episodes:,} episodes: {(store.uploaded - before) / episodes:.0f}")


def best(store):
    """The runs are copies of one, each with a start and returns of its own."""
    rollcast.run("CartPole-v1", episodes=10_000, out="one", **QUIET)
    for number in range(100):
        folder = shutil.copytree("one", Path("team", str(number)))
        description = files.read_json(folder / files.DESCRIPTION)
        files.write_json(folder / files.DESCRIPTION, description | {"started": number})
        with sqlite3.connect(folder / files.LEDGER) as ledger:
            ledger.execute("UPDATE episodes SET return = return + abs(random() % 100)")
    times = [seconds_of("-m", "rollcast", "best", "team", home=Path.cwd()) for _ in range(REPEATS)]
    print(f"Seconds for `rollcast best` on 100 runs of 10,000 episodes: {spread(times)}")


def kills(store):
    from helpers import ledger, run
    from test_uploads import kill_heads

    began, episodes = time.monotonic(), 6000
    kill_heads(store, 30, episodes)
    is_same = ledger(f"{store.url}/exp") == ledger(run("CartPole-v1", episodes=episodes))
    print(f"After 30 lost heads, the ledger equals an undisturbed run's: {is_same} ({time.monotonic() - began:.0f} s)")


if __name__ == "__main__":
    sys.path[:0] = [str(HERE.parent / "tests/support"), str(HERE.parent / "tests/recording")]
    from stores import SAFE_CLIENTS, Gate, s3_server

    parts = {"speed": speed, "bytes": uploaded_bytes, "best": best, "kills": kills}
    with tempfile.TemporaryDirectory() as home, s3_server() as port:
        os.chdir(home)
        os.environ |= SAFE_CLIENTS | {"XDG_CACHE_HOME": f"{home}/cache", "XDG_DATA_HOME": f"{home}/data"}
        with Gate(port) as gate:
            os.environ["AWS_ENDPOINT_URL"] = gate.endpoint
            for name in sys.argv[1:] or parts:
                parts[name](gate)
