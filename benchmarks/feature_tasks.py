"""The policies and environments of features.py, and the programs that a user would write without Rollcast."""

import itertools
import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np


def swing(observation):
    return 2 if observation[5] > 0 else 0


def push(observation):
    return np.sign(observation[2:3]) * 2


def push_on_dict(observation):
    return np.sign(observation["speed"]) * 2


def pendulum_with_dicts(render_mode=None):
    boxes = {"angle": gym.spaces.Box(-1, 1, (2,)), "speed": gym.spaces.Box(-8, 8, (1,))}
    env = gym.make("Pendulum-v1", render_mode=render_mode)
    return gym.wrappers.TransformObservation(
        env, lambda seen: {"angle": seen[:2], "speed": seen[2:]}, gym.spaces.Dict(boxes)
    )


def network():
    import torch
    from torch import nn

    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(17, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 6), nn.Tanh())


def play(env, policy, seed):
    """One episode's observations, actions and rewards."""
    observations, actions, rewards, is_over = [env.reset(seed=seed)[0]], [], [], False
    while not is_over:
        actions.append(policy(observations[-1]))
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
        is_over = terminated or truncated
    return observations, actions, rewards


def mean_return(env, policy, episodes):
    print(np.mean([sum(play(env, policy, seed)[2]) for seed in range(episodes)]))


def function(episodes):
    mean_return(gym.make("Acrobot-v1"), swing, episodes)


def dicts(episodes):
    mean_return(pendulum_with_dicts(), push_on_dict, episodes)


def pytorch(episodes):
    import torch

    module = torch.jit.load("../network.pt")
    with torch.inference_mode():
        mean_return(gym.make("Walker2d-v5"), lambda seen: module(torch.as_tensor(seen).float()).numpy(), episodes)


def stable_baselines3(episodes):
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    print(evaluate_policy(PPO.load("../agent.zip"), gym.make("MountainCar-v0"), episodes))


def atari(episodes):
    """It seeds only its first episode, as most loops do."""
    import ale_py

    gym.register_envs(ale_py)
    env = gym.make("ALE/SpaceInvaders-v5")
    seeds = itertools.chain([0], itertools.repeat(None, episodes - 1))
    print(np.mean([sum(play(env, lambda seen: env.action_space.sample(), seed)[2]) for seed in seeds]))


def vary(episodes):
    gravities = np.random.default_rng(0).uniform(5, 15, episodes)
    print([sum(play(gym.make("Pendulum-v1", g=g), push, seed)[2]) for seed, g in enumerate(gravities)][-1])


def cases(episodes):
    for case in json.loads(Path("../cases.json").read_text()):
        mean_return(gym.make("Pendulum-v1", **case["env_args"]), push, episodes)


def keep_observations(episodes):
    env = gym.make("Acrobot-v1")
    for seed in range(episodes):
        np.savez_compressed(f"episode-{seed}.npz", *play(env, swing, seed))


def videos(episodes):
    """It plays the three best again, which is the quickest way by hand."""
    import imageio.v3 as iio

    env = gym.make("Pendulum-v1")
    returns = [sum(play(env, push, seed)[2]) for seed in range(episodes)]
    env = gym.make("Pendulum-v1", render_mode="rgb_array_list")
    for seed in np.argsort(returns)[-3:].tolist():
        play(env, push, seed)
        iio.imwrite(f"{seed}.mp4", np.array(env.render()), plugin="pyav", codec="libx264", fps=30)


def normalised_pendulum(render_mode=None):
    return gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1", render_mode=render_mode))


def in_order(episodes):
    mean_return(normalised_pendulum(), push, episodes)


def interpreter(episodes):
    env = gym.make("Ant-v5", terminate_when_unhealthy=False)
    mean_return(env, lambda seen: env.action_space.sample(), episodes)


def server(episodes):
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    client = WebsocketClientPolicy(Path("../address").read_text())
    mean_return(gym.make("Pendulum-v1"), lambda seen: client.infer({"observation": seen})["actions"], episodes)


def agents(episodes):
    from mpe2 import simple_adversary_v3

    env, total = simple_adversary_v3.parallel_env(), 0
    for seed in range(episodes):
        env.reset(seed=seed)
        while env.agents:
            total += sum(env.step({agent: env.action_space(agent).sample() for agent in env.agents})[1].values())
    print(total / episodes)


def jax(episodes):
    import gymnax
    import jax

    env, params = gymnax.make("Pendulum-v1")

    def step(state, key):
        keys = jax.random.split(key)
        _, state, reward, *_ = env.step(keys[0], state, env.action_space(params).sample(keys[1]), params)
        return state, reward

    def episode(key):
        return jax.lax.scan(step, env.reset(key, params)[1], jax.random.split(key, 200))[1].sum()

    print(jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(0), episodes)).mean())


def make_vec(steps, envs=None):
    envs = envs or gym.make_vec("Ant-v5", 16, vectorization_mode="sync")
    envs.reset(seed=0)
    print(sum(envs.step(envs.action_space.sample())[1].sum() for _ in range(steps)))
    envs.close()


def make_vec_in_rollcast(steps):
    import rollcast

    make_vec(steps, rollcast.make_vec("Ant-v5", 16, best=0))


def fragments(count):
    envs = gym.make_vec("Acrobot-v1", 32, vectorization_mode="sync")
    seen = envs.reset(seed=0)[0]
    for _ in range(count):
        steps = []
        for _ in range(128):
            actions = np.array(list(map(swing, seen)))
            following, *results, _ = envs.step(actions)
            steps.append((seen, actions, *results))
            seen = following
        rewards = [np.array(column) for column in zip(*steps, strict=True)][2]
    print(rewards.mean())


def fragments_in_rollcast(count):
    import rollcast

    with rollcast.Rollout("Acrobot-v1", swing, best=0) as rollout:
        print([fragment.rewards.mean() for fragment in rollout.fragments(128, 32, count=count)][-1])


def _replays(episodes):
    """Each episode that prepare() stored, and what its actions give now."""
    env, stored = gym.make("Pendulum-v1"), np.load(f"../played-{episodes}.npz")
    for seed, (actions, rewards) in enumerate(zip(stored["actions"], stored["rewards"], strict=True)):
        yield rewards, play(env, lambda seen, left=iter(actions): next(left), seed)  # noqa: B008


def verify(episodes):
    assert all(np.allclose(rewards, again[2]) for rewards, again in _replays(episodes))


def export(episodes):
    for number, (_, again) in enumerate(_replays(episodes)):
        np.savez_compressed(f"episode-{number}.npz", *again)


def branch(tries):
    env = gym.make("Pendulum-v1")
    actions = play(env, lambda seen: env.action_space.sample(), 0)[1]
    for point in range(0, 200, 23):
        returns = []
        for _ in range(tries):
            chosen = itertools.chain(actions[:point], (env.action_space.sample() for _ in range(200)))
            returns.append(sum(play(env, lambda seen, chosen=chosen: next(chosen), 0)[2]))
        print(point, np.mean(returns))


def compare(episodes):
    import pandas as pd
    from scipy import stats

    a, b = (pd.read_csv(f"../{name}-{episodes}/monitor.csv", skiprows=1).sort_values("episode").r for name in "ab")
    print(stats.ttest_rel(b, a).confidence_interval())


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
