"""The contract, against plain Gymnasium loops and at every number of workers."""

import asyncio
import collections
import itertools
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
from helpers import collect, ledger, rows, run
from toys import Counter, Network, by_step

import rollcast
from rollcast.data.layout import Layout

ENVS = {
    "CartPole-v1": {"count": 70},
    "LunarLander-v3": {"count": 20},
    "HalfCheetah-v5": {"count": 5},
    "FrozenLake-v1": {"count": 70},
    "MiniGrid-Fetch-5x5-N2-v0": {"count": 20},
    "ALE/Breakout-v5": {"count": 3, "envs_per_worker": 2},
}


@pytest.mark.parametrize("name", ENVS)
@pytest.mark.slow
def test_each_episode_equals_a_plain_loop_at_any_number_of_workers(name):
    episodes, rollout = collect(name, workers=2, **ENVS[name])
    env = gym.make(name)
    parts = Layout(env.observation_space).parts
    for episode, row in zip(episodes, rows(rollout.folder), strict=True):
        seen, rewards, total, ended = [env.reset(seed=row["seed"])[0]], [], 0.0, (False, False)
        for action in episode.actions:
            assert not any(ended)
            observation, reward, *ended, _ = env.step(action)
            seen.append(observation)
            rewards.append(float(reward))
            total += float(reward)
        for column, expected in zip(parts(episode.observations), zip(*map(parts, seen), strict=True), strict=True):
            assert np.array_equal(column, expected)
        assert episode.rewards.tolist() == rewards
        assert [row[key] for key in ("return", "length", "terminated", "truncated")] == [total, len(rewards), *ended]
    options = dict(ENVS[name])
    count = options.pop("count")
    assert len(episodes) == count
    for workers in (0, 1):
        assert ledger(run(name, episodes=count, workers=workers, **options)) == ledger(rollout.folder)


@pytest.mark.slow
def test_a_float32_network_gives_the_same_ledger_at_any_number_of_workers():
    first, *others = (ledger(run("HalfCheetah-v5", Network, episodes=37, max_steps=150, workers=n)) for n in (0, 1, 2))
    assert others == [first, first]


def test_a_plain_function_gives_the_same_ledger_at_any_batch_size():
    def lean(observation):
        return int(observation[2] > 0)

    ledgers = [
        ledger(run("CartPole-v1", lean, episodes=5, workers=w, envs_per_worker=n)) for w, n in [(0, 1), (2, 1), (2, 8)]
    ]
    assert ledgers[0] == ledgers[1] == ledgers[2]


@pytest.mark.parametrize("env", [Counter, "CartPole-v1"], ids=["no step limit", "step limit"])
@pytest.mark.slow
def test_steps_means_the_shortest_prefix(env):
    everything = ledger(run(env, episodes=900))
    count = next(n for n, total in enumerate(itertools.accumulate(row[3] for row in everything), 1) if total >= 8000)
    for workers in (0, 1, 2):
        assert ledger(run(env, steps=8000, workers=workers)) == everything[:count]
    assert ledger(run(env, steps=1)) == everything[:1]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_later_calls_go_on_numbering_and_a_break_leaves_a_valid_run(workers):
    async def main():
        async with rollcast.Rollout(Counter, by_step, workers=workers, best=1) as rollout:
            for start in (0, 10):
                assert sorted([episode.number async for episode in rollout.episodes(10)]) == list(
                    range(start, start + 10)
                )
            async for episode in rollout.episodes():
                if episode.number > 100:
                    break
            assert len([episode async for episode in rollout.episodes(5)]) == 5
        return rollout

    rollout = asyncio.run(main())
    found = ledger(rollout.folder)
    assert rollout.summary.episodes == len(found) and len(rollout.summary.videos) == 1
    assert set(found) <= set(ledger(run(Counter, by_step, episodes=found[-1][0] + 1)))
    assert not [thread for thread in threading.enumerate() if thread.name in ("rollcast", "rollcast-Actor")]


@pytest.mark.slow
def test_records_and_videos_are_on_disk_while_the_run_goes_on(monkeypatch):
    monkeypatch.setattr("rollcast.rollout.videos.QUIET_SECONDS", 0)

    async def main():
        async with rollcast.Rollout(Counter, workers=1, best=2) as rollout:
            stored = rollcast.open(rollout.folder)
            async for episode in rollout.episodes():
                if episode.number % 200 == 0:
                    assert stored.row(episode.number)["return"] == episode.return_
                    assert f",{episode.number}\n" in (rollout.folder / "monitor.csv").read_text()
                    if stored.videos:
                        assert stored.summary.status == "unfinished"
                        break

    asyncio.run(main())


def test_seeding_by_worker_records_no_seeds_and_captures_live():
    summary = run(Counter, episodes=80, seeding="worker", best=2)
    assert {row["seed"] for row in rows(summary)} == {None}
    assert len({row["return"] for row in rows(summary)}) > 60 and len(summary.videos) == 2


def test_a_generation_may_come_from_a_generator():
    with rollcast.Rollout(Counter, workers=0, best=0) as rollout:
        individuals = (rollcast.Individual(env_args={"length": length}) for length in (2, 3))
        assert sorted(episode.length for episode in rollout.generation(individuals, 1)) == [2, 3]


def test_steps_are_refused_where_each_policy_has_its_count():
    rollout = rollcast.Rollout(Counter, [lambda _: 0, lambda _: 1], workers=0, best=0)
    with rollout, pytest.raises(rollcast.InputError, match="count of episodes"):
        rollout.episodes(steps=10)


@pytest.mark.slow
def test_the_workers_have_the_callers_variables_as_they_are_now():
    program = """
import os, gymnasium as gym, rollcast
os.environ["LEVEL"] = "5"
env = lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: float(os.environ.get("LEVEL", 1)))
for _ in range(2):
    print(rollcast.run(env, episodes=1, max_steps=1, workers=1, best=0, progress=False)["return"]["mean"])
    os.environ.pop("LEVEL", None)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["5.0", "1.0"]


def test_a_table_of_weights_keeps_its_default():
    class Tabular:
        def set_weights(self, weights):
            self.table = weights

        def act(self, observations, context):
            return [self.table[int(step)] for step in observations[:, 2]]

    with rollcast.Rollout(Counter, Tabular, env_args={"length": 3}, workers=0, best=0) as rollout:
        rollout.set_weights(collections.defaultdict(lambda: 1, {1: 2}))
        assert [episode.actions.tolist() for episode in rollout.episodes(1)] == [[1, 2, 1]]
