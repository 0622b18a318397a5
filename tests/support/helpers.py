import asyncio
import contextlib
import json
import subprocess
import sys
from pathlib import Path

import av
import imageio.v3 as iio
import numpy as np
from declared import misfits

import rollcast

ROOT = Path(__file__).resolve().parents[2]
TOYS = ROOT / "tests/support/toys.py"
OUTCOME = ("episode", "seed", "return", "length", "terminated", "truncated", "success")


def run(env, policy="random", **options):
    """A quiet run in this process with no videos, unless told otherwise."""
    summary = rollcast.run(env, policy, **{"workers": 0, "best": 0, "progress": False} | options)
    assert misfits(summary, rollcast.Summary) == []
    return summary


def collect(env, policy="random", count=20, **options):
    """The episodes that a consumer gets, in order of number, and the rollout."""

    async def gather():
        async with rollcast.Rollout(env, policy, **{"workers": 0, "best": 0} | options) as rollout:
            episodes = [episode async for episode in rollout.episodes(count)]
        return sorted(episodes, key=lambda episode: episode.number), rollout

    return asyncio.run(gather())


def rows(where):
    return list(rollcast.open(where["folder"] if isinstance(where, dict) else where).rows())


def ledger(where):
    """Each episode's outcome, and whether it had no error. Two ledgers are the same if these are equal."""
    return [(*(row[name] for name in OUTCOME), row["error"] is None) for row in rows(where)]


def frames(path):
    with av.open(str(path)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def video_frames(summary, video):
    return frames(Path(summary["folder"], video["path"]))


def command(*arguments):
    return [sys.executable, "-m", "rollcast", *map(str, arguments)]


def cli(*arguments, status=0, **keywords):
    done = subprocess.run(command(*arguments), capture_output=True, text=True, **keywords)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def cli_json(*arguments, **keywords):
    return json.loads(cli(*arguments, "--json", **keywords).stdout)


@contextlib.contextmanager
def viewing(*arguments, **keywords):
    """The address of a `rollcast view`."""
    with subprocess.Popen(
        command("view", *arguments, "--port=0"), stdout=subprocess.PIPE, text=True, **keywords
    ) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()
    assert server.returncode == 130


def contents(folder):
    """Every file's bytes, and every folder, by path."""
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def png_frames(summary, video):
    """Of a run with video_format="png", which loses nothing."""
    return np.array([iio.imread(path) for path in sorted(Path(summary["folder"], video["path"]).iterdir())], int)
