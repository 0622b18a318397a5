import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv

import rollcast


def test_it_steps_as_dummy_vec_env_does():
    ours = rollcast.make_vec("CartPole-v1", 3, workers=0, best=0, max_steps=15).as_sb3()
    theirs = DummyVecEnv([lambda: gym.make("CartPole-v1", max_episode_steps=15)] * 3)
    assert ours.seed(3) == theirs.seed(3) and np.array_equal(ours.reset(), theirs.reset())
    lengths = []
    for actions in np.random.default_rng(0).integers(2, size=(100, 3)):
        found = ours.step(actions)
        lengths += [info.pop("episode")["l"] for info in found[3] if "episode" in info]
        assert data_equivalence(found, theirs.step(actions), exact=True)
    ours.set_attr("gravity", 1.0, indices=[1])
    assert ours.get_attr("gravity") == [9.8, 1.0, 9.8] and not ours.has_attr("action_masks")
    assert ours.env_is_wrapped(gym.wrappers.TimeLimit, 0) == [True] and ours.render().shape == (800, 1200, 3)
    ours.close()
    assert sorted(load_results(ours.hosted.folder)["l"]) == sorted(lengths) and 15 in lengths


@pytest.mark.slow
def test_ppo_learns_cartpole_through_it():
    torch.set_num_threads(1)
    envs = rollcast.make_vec("CartPole-v1", 8, workers=2, best=1, size=120).as_sb3()
    settings = {
        "n_steps": 32,
        "batch_size": 256,
        "n_epochs": 20,
        "gae_lambda": 0.8,
        "gamma": 0.98,
        "learning_rate": 1e-3,
    }
    model = PPO("MlpPolicy", envs, seed=0, **settings).learn(16_000)
    envs.close()
    assert np.mean([episode["r"] for episode in model.ep_info_buffer][-16:]) > 100  # random play gets 22
    summary = envs.hosted.summary
    assert summary.videos[0]["return"] == summary["return"]["max"] > 150
