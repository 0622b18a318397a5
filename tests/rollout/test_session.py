"""Resuming, and who may touch a run folder."""

import asyncio
import functools
import json
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import torch
from helpers import TOYS, cli, cli_json, command, ledger, rows, run
from processes import wait_until
from toys import Counter, by_step

import rollcast


def recorded(folder):
    path = Path(folder, "monitor.csv")
    return len(path.read_text().splitlines()) - 2 if path.exists() else 0


@pytest.mark.parametrize(
    ("number", "workers"), [(signal.SIGKILL, 2), (signal.SIGKILL, 0), (signal.SIGTERM, 2), (signal.SIGINT, 0)]
)
@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_ledger_and_videos(number, workers):
    arguments = ["run", f"{TOYS}:Counter", "--out", "a", "--json"]
    process = psutil.Popen(
        command(*arguments, "--episodes", 10**9, "--worst", 2, "--workers", workers),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    wait_until(lambda: recorded("a") > 500)
    assert "Another run is writing" in cli(*arguments, "--resume", status=2).stderr
    children, before = process.children(recursive=True), rows("a")
    process.send_signal(number)
    out, err = process.communicate(timeout=30)
    assert b"SIGTERM" not in err
    if number != signal.SIGKILL:
        assert (process.returncode, json.loads(out)["episodes"]) == (130, len(rows("a")))
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=30)[1])
    count = rows("a")[-1]["episode"] + 50
    summary = cli_json(*arguments, "--resume", "--episodes", count, "--workers", 0)
    uninterrupted = run(Counter, episodes=count, best=3, worst=2)
    assert ledger("a") == ledger(uninterrupted) and summary["videos"] == uninterrupted.videos and recorded("a") == count
    after = rows("a")
    assert all(after[row["episode"]] == row for row in before)


@pytest.mark.parametrize("capture", ["reuse", "live"])
@pytest.mark.parametrize("unit", ["episodes", "steps"])
@pytest.mark.slow
def test_a_finished_run_extends_and_its_rankings_carry_on(unit, capture):
    first = run(Counter, **{unit: 300}, best=3, out="a", capture=capture)
    longer, whole = (run(Counter, **{unit: 500}, best=3, out=out, resume=True, capture=capture) for out in "ab")
    assert ledger("a") == ledger("b") and longer.videos == whole.videos and len(longer.videos) == 3
    assert {video["episode"] for video in first.videos} & {video["episode"] for video in longer.videos}
    assert run(Counter, best=3, out="a", resume=True).episodes == whole.episodes  # the goal is remembered


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"env": "CartPole-v1"}, "the environment was 'toys:Counter', and is now 'CartPole-v1'"),
        ({"policy": by_step}, "the policy was 'random'"),
        ({"seed": 1}, "--seed was 0, and is now 1"),
        ({"env_args": {"length": 2}}, "--env-arg was"),
        ({"envs_per_worker": 3}, "--envs-per-worker was 16"),
    ],
)
def test_another_run_is_refused_by_name(change, message):
    run(Counter, episodes=3, out="a")
    with pytest.raises(rollcast.InputError, match=message):
        run(**{"env": Counter} | change, episodes=9, out="a", resume=True)
    assert rollcast.open("a").summary.episodes == 3


def test_an_edited_policy_is_refused():
    Path("p.py").write_text("def act(observation): return 0")
    run(Counter, "p.py:act", episodes=3, out="a")
    Path("p.py").write_text("def act(observation): return 1")
    with pytest.raises(rollcast.InputError, match="the policy's act"):
        run(Counter, "p.py:act", episodes=9, out="a", resume=True)


def test_two_writers_in_one_process_are_refused():
    async def main():
        async with rollcast.Rollout(Counter, workers=0, out="a"):
            with pytest.raises(rollcast.InputError, match="Another run is writing"):
                run(Counter, out="a", resume=True)

    asyncio.run(main())


@pytest.mark.parametrize(
    "pair",
    [
        lambda: [{"env": gym.make("CartPole-v1")}, {"env": gym.make("MountainCar-v0")}],
        lambda: [{"env": lambda: Counter(length=2)}, {"env": lambda: Counter(length=3)}],
        lambda: [{"env": functools.partial(Counter, length=n)} for n in (2, 3)],
        lambda: [{"env": Counter, "policy": torch.nn.Linear(3, 3)} for _ in range(2)],
    ],
    ids=["instances", "lambdas", "partials", "modules"],
)
def test_python_objects_are_told_apart(pair):
    first, second = pair()
    run(**first, episodes=2, out="a")
    assert run(**first, episodes=3, out="a", resume=True).episodes == 3
    with pytest.raises(rollcast.InputError, match="not the run to resume"):
        run(**second, episodes=4, out="a", resume=True)


def test_live_videos_and_a_damaged_ledger_are_not_written_over():
    run(Counter, episodes=9, best=2, capture="live", out="a")
    with pytest.raises(rollcast.InputError, match="captured live"):
        run(Counter, best=1, out="a", resume=True)
    Path("a/episodes.sqlite").write_text("garbage" * 100)
    with pytest.raises(rollcast.InputError, match="cannot be read"):
        run(Counter, best=2, out="a", resume=True)
    Path("a/episodes.sqlite").unlink()
    with pytest.raises(rollcast.InputError, match="missing"):
        rows("a")


def test_a_background_task_that_fails_stops_the_run_and_the_summary_is_written(monkeypatch):
    async def fail_once_playing(self):
        while not self._stats.episodes:
            await asyncio.sleep(0.01)
        raise ValueError("in the background")

    monkeypatch.setattr("rollcast.rollout.progress.StatusFile.keep_current", fail_once_playing)
    with pytest.raises(ValueError, match="in the background"):
        run(Counter, episodes=10**9, out="a")
    assert rollcast.open("a").summary["status"] == "failed" and rollcast.open("a").summary["episodes"] > 0


def test_a_resume_that_is_refused_leaves_the_folder_as_it_was():
    run(Counter, episodes=5, envs_per_worker=2, out="a")
    before = {name: Path("a", name).read_bytes() for name in ("run.json", "summary.json")}
    with pytest.raises(rollcast.InputError, match="--envs-per-worker was 2"):
        run(Counter, episodes=9, envs_per_worker=3, out="a", resume=True)
    assert before == {name: Path("a", name).read_bytes() for name in before}


ENDLESS = """
import asyncio, multiprocessing, signal, rollcast

async def main():
    async with rollcast.Rollout("CartPole-v1", workers=0, best=0, out="a") as rollout:
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        async for _ in rollout.episodes():
            pass

asyncio.run(main())
"""


def test_a_terminated_program_writes_its_summary():
    with subprocess.Popen([sys.executable, "-c", ENDLESS]) as process:
        try:
            wait_until(lambda: recorded("a") > 10)
        finally:
            process.terminate()
    assert json.loads(Path("a/summary.json").read_text())["episodes"] == len(rows("a"))
