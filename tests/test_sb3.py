import threading
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import rows
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import ConvertCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from toys import Succeeding

import rollcast
from rollcast.sb3 import EvalCallback

SMALL = {"n_steps": 256, "n_epochs": 2, "seed": 0, "device": "cpu"}


def plain_return(model, normaliser, seed):
    env, total, is_over = gym.make("CartPole-v1"), 0, False
    observation, _ = env.reset(seed=seed)
    while not is_over:
        observation, reward, *ends, _ = env.step(
            model.predict(normaliser.normalize_obs(observation), deterministic=True)[0]
        )
        total, is_over = total + reward, any(ends)
    return total


@pytest.mark.slow
def test_the_best_model_is_the_one_that_was_evaluated_with_its_statistics():
    evaluated = VecNormalize(make_vec_env("CartPole-v1"), training=False)
    callback = EvalCallback(evaluated, eval_freq=300, log_path="logs", best_model_save_path="best", out="run", size=60)
    model = PPO("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), **SMALL).learn(1200, callback)
    logged, best = np.load("logs/evaluations.npz"), max(callback.evaluations, key=lambda each: each.mean)
    assert logged["timesteps"].tolist() == [300, 600, 900, 1200]
    assert callback.best_mean_reward == logged["results"].mean(axis=1).max()
    saved, normaliser = PPO.load("best/best_model.zip"), VecNormalize.load("best/vecnormalize.pkl", evaluated.venv)
    assert saved.num_timesteps == best.steps
    seeds = [row["seed"] for row in rows("run/evaluation")[:5]]
    assert [plain_return(saved, normaliser, seed) for seed in seeds] == best.returns
    assert all(Path("run", each.videos[0]).is_file() for each in callback.evaluations)
    model.learn(256, callback, reset_num_timesteps=False)
    assert len(rollcast.open("run").summary.evaluations) == 5


@pytest.mark.slow
def test_a_callback_on_a_new_best_stops_the_training():
    callback = EvalCallback("CartPole-v1", StopTrainingOnRewardThreshold(1), eval_freq=10, workers=0, best=0)
    assert PPO("MlpPolicy", "CartPole-v1", **SMALL).learn(10**9, callback).num_timesteps < 10**9
    with pytest.raises(rollcast.InputError, match="VecFrameStack"):
        EvalCallback(VecFrameStack(make_vec_env("CartPole-v1"), 2))


def test_learning_goes_on_after_an_interruption_and_the_models_folder_keeps_its_mode():
    def interrupt(names, _):
        if names["self"].num_timesteps == 15:
            raise KeyboardInterrupt
        return True

    Path("best").mkdir()
    Path("best").chmod(0o775)
    callback = EvalCallback(
        "CartPole-v1", eval_freq=10, n_eval_episodes=1, best_model_save_path="best", workers=0, best=0
    )
    model = PPO("MlpPolicy", "CartPole-v1", **SMALL | {"n_steps": 32, "batch_size": 32})
    with pytest.raises(KeyboardInterrupt):
        model.learn(32, [callback, ConvertCallback(interrupt)])
    model.learn(32, callback)
    assert len(callback.evaluations) >= 3
    assert PPO.load("best/best_model.zip").num_timesteps > 0
    assert Path("best").stat().st_mode & 0o777 == 0o775


class Level(gym.Wrapper):
    def __init__(self, layout):
        super().__init__(gym.make("CartPole-v1"))
        self.random_layout, self.on_end = layout, self.close


@pytest.mark.parametrize(
    "layout",
    [
        lambda level: level,
        lambda level: SimpleNamespace(walls=level),
        lambda level: np.arange(10_000) == 5000 + level,
        lambda level: np.array([1 + level * 1e-12]),
        lambda level: lambda: level,
        lambda level: torch.full((3,), level),
        lambda level: {"walls": level, "lock": threading.Lock()},
        lambda level: SimpleNamespace(walls=level, lock=threading.Lock()),
    ],
)
def test_levels_that_differ_in_any_attribute_are_refused(layout):
    EvalCallback(DummyVecEnv([lambda: Level(layout(0))] * 2))
    with pytest.raises(rollcast.InputError, match=r"differ in Level\.random_layout"):
        EvalCallback(DummyVecEnv([lambda level=level: Level(layout(level)) for level in (0, 0, 1)]))


def test_wrappers_that_a_factory_defines_are_compared_by_what_they_do():
    def make(scale):
        class Scaled(gym.RewardWrapper):
            def reward(self, reward):
                return scale * reward

            def close(self):
                super().close()

        return Scaled(gym.make("CartPole-v1"))

    EvalCallback(DummyVecEnv([lambda: make(2)] * 2))
    with pytest.raises(rollcast.InputError, match="differ in Scaled"):
        EvalCallback(DummyVecEnv([lambda: make(2), lambda: make(3)]))


@pytest.mark.parametrize("name", ["Hopper-v5", "LunarLander-v3", "FrozenLake-v1", "ale_py:ALE/Pong-v5"])
def test_equal_simulators_with_seeds_of_their_own_are_taken(name):
    atari = {"wrapper_class": gym.wrappers.AtariPreprocessing, "env_kwargs": {"frameskip": 1}} if "ALE" in name else {}
    envs = make_vec_env(name, 3, **atari)
    envs.seed(0)
    envs.action_space.seed(0)
    assert envs.envs[0].spec
    assert EvalCallback(envs).evaluations == []


def test_environments_that_differ_are_refused_and_a_restarted_script_resumes():
    limited = [lambda limit=limit: gym.make("CartPole-v1", max_episode_steps=limit) for limit in (2, 6)]
    with pytest.raises(rollcast.InputError, match="cases="):
        EvalCallback(DummyVecEnv(limited))
    for _ in range(2):
        alike = make_vec_env("CartPole-v1", 3, seed=0, env_kwargs={"max_episode_steps": 4})
        options = {"out": "a", "resume": True, "workers": 0, "best": 0}
        callback = EvalCallback(alike, None, None, 2, 256, None, None, False, **options)
        PPO("MlpPolicy", "CartPole-v1", **SMALL).learn(256, callback)
        assert callback.evaluations_results == [[4, 4]]
    assert len(rollcast.open("a").summary.evaluations) == 2


def test_the_log_has_the_successes():
    callback = EvalCallback(Succeeding, eval_freq=256, log_path="logs", out="run", workers=0, best=0)
    PPO("MlpPolicy", Succeeding(), **SMALL).learn(256, callback)
    assert np.load("logs/evaluations.npz")["successes"].tolist() == [[row["success"] for row in rows("run/evaluation")]]
