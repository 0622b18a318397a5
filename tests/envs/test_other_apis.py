"""Older and looser interfaces give the same episodes as today's, and what cannot run is named."""

from collections import namedtuple
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import collect, ledger, rows, run, video_frames
from stable_baselines3.common.env_util import make_vec_env
from toys import Counter, Succeeding, by_step, colour_for

import rollcast
from rollcast.envs.other_apis import converted_space

Box, Discrete = namedtuple("Box", "low high shape dtype"), namedtuple("Discrete", "n")


class NoOptions(Counter):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class NoSeed(Counter):
    def seed(self, seed):
        self.next_seed = seed

    def reset(self):
        return super().reset(seed=self.next_seed)


class FourValues(Counter):
    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, info


class BareObservation(FourValues):
    def reset(self, **keywords):
        return super().reset(**keywords)[0]


class OldGym:
    """With nothing of Gymnasium's, and stand-ins for its spaces."""

    observation_space, action_space, metadata = Box(0, 2**24, (3,), np.float32), Discrete(3), None

    def __init__(self):
        self.inner, self.next_seed = Counter(), None

    def seed(self, seed):
        self.next_seed = seed

    def reset(self):
        return self.inner.reset(seed=self.next_seed)[0]

    def step(self, action):
        observation, reward, terminated, _, info = self.inner.step(action)
        return observation, reward, terminated, info

    def render(self, mode="human"):
        return self.inner.render() if mode == "rgb_array" else None


@pytest.mark.parametrize("env", [NoOptions, NoSeed, FourValues, BareObservation, OldGym])
@pytest.mark.parametrize("given_as", ["class", "id", "instance", "wrapped"])
@pytest.mark.slow
def test_each_older_interface_plays_and_replays_as_it_is(env, given_as):
    gym.registry.pop("Older-v0", None)
    gym.register("Older-v0", env, max_episode_steps=15)
    options = {"max_steps": 15, "wrappers": ["RecordEpisodeStatistics"] * (given_as == "wrapped")}
    source = {"id": "Older-v0", "instance": env()}.get(given_as, env)
    summary = run(source, by_step, episodes=20, best=1, **options)
    assert ledger(summary) == ledger(run(Counter, by_step, episodes=20, max_steps=15))
    best = rows(summary)[summary.videos[0]["episode"]]
    assert video_frames(summary, summary.videos[0])[-1, 0, 0] == pytest.approx(
        colour_for(best["seed"], best["length"]), abs=5
    )
    assert rollcast.open(summary.folder, source).episode(3).length == rows(summary)[3]["length"]


def test_an_old_time_limit_truncates_and_a_vector_environment_takes_the_old_api():
    class Limited(OldGym):
        def step(self, action):
            observation, reward, done, _ = super().step(action)
            return observation, reward, done, {"TimeLimit.truncated": done}

    assert {(row["terminated"], row["truncated"]) for row in rows(run(Limited, episodes=4))} == {(False, True)}
    with rollcast.make_vec(FourValues, 2, workers=0, best=0) as envs:
        envs.reset(seed=22)
        assert envs.step(np.zeros(2, int))[2].tolist() == [False, True]


def test_gyms_spaces_become_gymnasiums():
    def old(name, **fields):
        return type(name, (), fields)()

    parts = {"z": old("MultiDiscrete", nvec=[2, 3]), "a": old("Tuple", spaces=(old("MultiBinary", n=4), Discrete(2)))}
    found = converted_space(old("Dict", spaces=parts | {"x": Box(-np.inf, np.inf, (2,), np.float64)}))
    assert list(found.spaces.items()) == [
        ("z", spaces.MultiDiscrete([2, 3])),
        ("a", spaces.Tuple([spaces.MultiBinary(4), spaces.Discrete(2)])),
        ("x", spaces.Box(-np.inf, np.inf, (2,), np.float64)),
    ]


def test_tensors_in_info_and_as_rewards_are_read():
    class Tensors(Succeeding):
        def info(self):
            values = super().info()
            height = torch.tensor([values["height"], 0.5], requires_grad=True)
            return {"is_success": torch.tensor([bool(values["is_success"])]), "pose": height * 1}

        def reward(self, action):
            return torch.ones(1, requires_grad=True)

    for row in rows(run(Tensors, episodes=12, record=["pose/0", "pose/1"])):
        assert (row["return"], row["success"]) == (3, row["seed"] % 2 == 0)
        assert row["info"] == {"pose/0": row["seed"] % 97, "pose/1": 0.5}


def test_ales_vector_engine_records_raw_scores():
    episodes, _ = collect("gymnasium.vector:ALE/SpaceInvaders-v5", count=2, envs_per_worker=2, max_steps=300)
    for episode in episodes:  # each invader is worth 5 to 30 points
        assert episode.rewards.max() == 1 and episode.return_ % 5 == 0 and episode.return_ >= 5 * episode.rewards.sum()


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
@pytest.mark.parametrize("clipped", ["each", "together"])
def test_a_vector_environment_that_clips_rewards_records_raw_scores(mode, clipped):
    def make(num_envs):
        single = (lambda: gym.wrappers.ClipReward(Counter(), 0, 0.1)) if clipped == "each" else Counter
        envs = gym.vector.SyncVectorEnv([single] * num_envs, autoreset_mode=mode)
        return envs if clipped == "each" else gym.wrappers.vector.ClipReward(envs, 0, 0.1)

    for episode in collect(make, lambda observation: 2, count=30, envs_per_worker=4)[0]:
        key = int(episode.observations[0, 0]) << 16 | int(episode.observations[0, 1])
        assert episode.return_ == pytest.approx(episode.length * (key % 1009 / 1009 + 0.25))
        assert episode.rewards.max() == pytest.approx(0.1)


class VectorRewards(Counter):
    def reward(self, action):
        return np.array([1.0, 2.0])


class SixValues(Counter):
    def step(self, action):
        return *super().step(action), 0.0


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (make_vec_env("CartPole-v1", 2), "is a DummyVecEnv, .* a function that returns one environment"),
        (lambda: make_vec_env("CartPole-v1", 1), "is a DummyVecEnv"),
        (SixValues, r"step\(\) gave 6 values"),
        (lambda: 3, r"gave a int, which has no reset\(\)"),
        ("minigrid:MiniGrid-Emty-5x5-v0", "minigrid registers no environment .* Did you mean MiniGrid-Empty-5x5-v0"),
        ("toys:Nothing-v0", "registers no environment with Gymnasium.* as in toys:Counter"),
        ("needs_gym.py:Env", "Write `import gymnasium as gym`"),
    ],
)
def test_what_cannot_run_gets_its_own_diagnosis(env, message):
    Path("needs_gym.py").write_text("import gym")
    with pytest.raises(rollcast.InputError, match=message):
        run(env)
    assert not Path("runs").exists()


def test_the_advice_for_vector_rewards_works_and_an_old_reset_refuses_options():
    with pytest.raises(rollcast.InputError, match=r"a reward of 2 numbers.*TransformReward\(env, sum\)"):
        rollcast.make_vec(VectorRewards, 2, workers=0, best=0)
    summed = run(lambda: gym.wrappers.TransformReward(VectorRewards(), sum), episodes=3)
    assert summed["return"]["mean"] == 3 * summed["length"]["mean"]
    with pytest.raises(rollcast.InputError, match="takes no options"):
        run(NoOptions, cases=[{"options": {"start": 1}}])


def test_a_wrapper_around_robosuite_gets_the_seed_and_the_options():
    class Starts:
        action_spec = (np.full(2, -1.0), np.ones(2))

        def reset(self, seed=None, options=None):
            self.reward = (seed or 0) % 1000 + (options or {}).get("start", 0) / 10
            return {"state": np.array([self.reward])}

        def step(self, action):
            return {"state": np.zeros(1)}, self.reward, True, {}

    summary = run(Starts, cases=[{"options": {"start": "{index}"}}], episodes=4)
    assert [row["return"] for row in rows(summary)] == [row["seed"] % 1000 + row["index"] / 10 for row in rows(summary)]
