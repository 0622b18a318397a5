"""Faults, on real Ray actors."""

import asyncio
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from helpers import ledger, rows, run
from processes import holds_ledger, hosts_under, wait_until
from toys import Counter, by_step

import rollcast


class Faulty(Counter):
    def __init__(self, seed, fault):
        super().__init__(length=6)
        self.bad_seed, self.fault = seed, fault

    def step(self, action):
        if self.key == self.bad_seed and self.t == 2:
            if self.fault == "raise":
                raise RuntimeError("the solver diverged")
            if self.fault == "segfault":
                ctypes.string_at(0)
            if self.fault == "exit":
                os._exit(3)
            ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock, as a simulator would
        return super().step(action)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", ["the solver diverged", "in step"]),
        ("segfault", ["Segmentation fault", "in step"]),
        ("hang", ["hung", "--hang-timeout", "in step"]),
        ("exit", ["died without a traceback"]),
    ],
)
@pytest.mark.slow
def test_an_episode_that_keeps_failing_is_an_error_and_its_neighbours_finish(fault, words):
    expected = ledger(run(Counter, episodes=40, env_args={"length": 6}))
    options = {"env_args": {"seed": expected[5][1], "fault": fault}} | ({"hang_timeout": 2} if fault == "hang" else {})
    summary = run(Faulty, episodes=40, workers=2, **options)
    found = ledger(summary)
    assert found[:5] + found[6:] == expected[:5] + expected[6:]
    assert (summary.episodes, summary.errors, found[5][2]) == (39, 1, None)
    assert all(word in rows(summary)[5]["error"] for word in [*words, f"seed {expected[5][1]}"])


def test_a_batched_policys_error_is_pinned_on_its_episode():
    class Picky:
        def __init__(self, *spaces):
            pass

        def act(self, observations, context):
            assert 7 not in context.episodes[context.active], "not that one"
            return np.zeros(len(observations), int)

    assert [row["episode"] for row in rows(run(Counter, Picky, episodes=50)) if row["error"]] == [7]


@pytest.mark.slow
def test_slow_steps_and_a_slow_start_are_no_hang(caplog):
    class Slow(Counter):
        def __init__(self):
            super().__init__(length=1)
            if Path("built").exists() and not Path("slept").exists():
                Path("slept").touch()
                time.sleep(3)

        def step(self, action):
            Path("built").touch()
            time.sleep(0.4)  # the whole batch takes longer than the time-out
            return super().step(action)

    summary = run(Slow, episodes=8, workers=1, hang_timeout=2, capture="reuse")
    assert (summary.episodes, summary.errors) == (8, 0) and "died" not in caplog.text


def test_a_run_where_everything_fails_stops_early_with_the_cause():
    with pytest.raises(rollcast.RunError, match=r"(?s)every episode fails.*ZeroDivisionError"):
        run(Counter, lambda observation: 1 // 0, episodes=10**9, workers=1)


def test_a_simulator_that_goes_away_stops_a_run_by_steps():
    class Fading(Counter):
        resets = 0

        def reset(self, *, seed=None, options=None):
            Fading.resets += 1
            assert Fading.resets < 300, "the licence server is gone"
            return super().reset(seed=seed)

    with pytest.raises(rollcast.RunError, match="licence server"):
        run(Fading, steps=10**9)


def test_an_exit_in_this_process_is_an_error_and_no_hang():
    with pytest.raises(rollcast.RunError, match="tried to end the program"):
        run(Counter, lambda observation: sys.exit(3))


class Unhurried(Counter):
    def step(self, action):
        time.sleep(0.0002)
        return super().step(action)


@pytest.mark.slow
def test_killed_actors_and_recorders_change_nothing():
    async def main():
        numbers = []
        async with rollcast.Rollout(Unhurried, by_step, workers=2, out="a") as rollout:
            async for episode in rollout.episodes(6000):
                numbers.append(episode.number)
                if len(numbers) in (200, 1400, 2600, 3800):
                    recorder = len(numbers) in (1400, 3800)
                    hosts = wait_until(
                        lambda r=recorder: [h for h in hosts_under(psutil.Process()) if holds_ledger(h) == r]
                    )
                    hosts[0].send_signal(signal.SIGKILL)
        return numbers, rollout.summary

    (numbers, summary), undisturbed = asyncio.run(main()), run(Counter, by_step, episodes=6000, best=3)
    assert sorted(numbers) == list(range(6000))
    assert ledger("a") == ledger(undisturbed) and summary.videos == undisturbed.videos
    assert sorted(int(line.split(",")[3]) for line in Path("a/monitor.csv").read_text().splitlines()[2:]) == sorted(
        numbers
    )


@pytest.mark.slow
def test_a_slow_consumer_holds_the_actors_back():
    class ImageObservations(Counter):
        observation_space = spaces.Box(0, 255, (256, 256, 3), np.uint8)

        def observe(self):
            return np.full((256, 256, 3), self.t, np.uint8)

    async def main():
        async with rollcast.Rollout(ImageObservations, workers=2, best=0, out="a") as rollout:
            consumed = 0
            async for episode in rollout.episodes():
                assert episode.observations[:, 0, 0, 0].tolist() == list(range(episode.length + 1))
                await asyncio.sleep(0.03)  # the slowness under test
                if (consumed := consumed + 1) == 150:
                    break
        return rollout.summary

    summary = asyncio.run(main())
    # Two deliveries wait, one is in use, and each actor has two or three on the way. Each holds some 30 episodes.
    assert summary.episodes < 150 + 8 * 45 and summary.time_shares["consumer"] > 0


@pytest.mark.slow
def test_cancelling_stops_the_actors_and_leaves_a_valid_run():
    async def main():
        started = asyncio.Event()

        async def consume():
            async with rollcast.Rollout(Counter, workers=2, out="a"):
                pass
            async with rollcast.Rollout(Counter, workers=2, out="b") as rollout:
                async for _ in rollout.episodes():
                    started.set()

        task = asyncio.create_task(consume())
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    wait_until(lambda: not hosts_under(psutil.Process()))
    assert (rollcast.open("a").summary.episodes, rollcast.open("b").summary.status) == (0, "interrupted")
    assert rollcast.open("b").summary.episodes == len(rows("b")) > 0


def test_more_workers_than_cores_is_warned_of(caplog, monkeypatch):
    async def one(self, needs):
        return 1

    monkeypatch.setattr("rollcast.runtime.ray_backend.RayBackend.capacity", one)
    assert run(Counter, episodes=4, workers=2).episodes == 4
    assert "2 workers share a machine with room for 1" in caplog.text
