"""One measurement of one peer: `python peers.py PEER ENV CORES SETTING` prints steps per second."""

import functools
import sys

import numpy as np
from workload import WIDTH, Mlp, features, make_env, rate, vector_rate


def policy_for(name):
    env = make_env(name)
    return Mlp(env.observation_space, env.action_space)


def gymnasium_sync(name, cores, count):
    from gymnasium.vector import SyncVectorEnv

    return vector_rate(SyncVectorEnv([functools.partial(make_env, name)] * count, copy=False), policy_for(name))


def gymnasium_async(name, cores, per_core):
    from gymnasium.vector import AsyncVectorEnv

    envs = AsyncVectorEnv([functools.partial(make_env, name)] * per_core * cores, copy=False)
    return vector_rate(envs, policy_for(name))


def _sb3(envs, policy):
    observations = envs.reset()

    def advance():
        nonlocal observations
        observations = envs.step(policy.act(observations))[0]
        return envs.num_envs

    try:
        return rate(advance)
    finally:
        envs.close()


def sb3_dummy(name, cores, count):
    from stable_baselines3.common.vec_env import DummyVecEnv

    return _sb3(DummyVecEnv([functools.partial(make_env, name)] * count), policy_for(name))


def sb3_subproc(name, cores, per_core):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    return _sb3(SubprocVecEnv([functools.partial(make_env, name)] * per_core * cores, "fork"), policy_for(name))


def _vector_observations(name):
    """RLlib builds its own network, so it gets the pictures already reduced, which spares it their transport."""
    import gymnasium as gym

    env = make_env(name)
    if len(env.observation_space.shape) == 1:
        return env
    space = gym.spaces.Box(0, 1, features(env.observation_space.sample()[None])[0].shape)
    return gym.wrappers.TransformObservation(env, lambda picture: features(picture[None])[0], space)


def rllib(name, cores, width):
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.rllib.env.env_runner_group import EnvRunnerGroup
    from ray.tune import register_env

    ray.init("local", num_cpus=cores, include_dashboard=False, resources={"TPU": 0}, log_to_driver=False)
    register_env("workload", lambda config: _vector_observations(name))
    config = (
        PPOConfig()
        .environment("workload", disable_env_checking=True)
        .env_runners(num_env_runners=cores, num_envs_per_env_runner=width, rollout_fragment_length=2048 // width)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64]))
    )
    runners = EnvRunnerGroup(config=config, local_env_runner=False)

    def sample(runner):
        return sum(map(len, runner.sample()))  # the episodes stay on the runner, as in evaluation

    runners.foreach_env_runner(sample, local_env_runner=False)
    return rate(lambda: sum(runners.foreach_env_runner(sample, local_env_runner=False)))


def _torchrl_env(name, width):
    from gymnasium.vector import AutoresetMode, SyncVectorEnv
    from torchrl.envs import GymWrapper

    envs = SyncVectorEnv([functools.partial(make_env, name)] * width, autoreset_mode=AutoresetMode.SAME_STEP)
    return GymWrapper(envs, categorical_action_encoding=True)


class _TorchrlPolicy:
    def __init__(self, name):
        self.policy = policy_for(name)

    def __call__(self, batch):
        import torch

        observations = batch["pixels" if "pixels" in batch else "observation"].numpy()
        return batch.set("action", torch.from_numpy(self.policy.act(observations)))


def torchrl(name, cores, width):
    from torchrl.collectors import MultiAsyncCollector

    makers = [functools.partial(_torchrl_env, name, width)] * cores
    frames = width * (8 if name.startswith("ALE") else 64)
    collector = MultiAsyncCollector(makers, policy=_TorchrlPolicy(name), frames_per_batch=frames, trust_policy=True)
    batches = iter(collector)
    for _ in range(2 * cores):
        next(batches)
    try:
        return rate(lambda: next(batches).numel())
    finally:
        collector.shutdown()


def _puffer_env(name, buf=None, seed=0):
    import pufferlib.emulation

    return pufferlib.emulation.GymnasiumPufferEnv(env=make_env(name), buf=buf)


def pufferlib(name, cores, setting):
    """Its main process spins while it waits, so leaving that a core can beat using all."""
    import pufferlib.vector

    workers, width, batches = [(cores, WIDTH, 2), (cores, 64, 2), (cores, 64, 1), (max(1, cores - 1), 64, 1)][setting]
    envs = pufferlib.vector.make(
        functools.partial(_puffer_env, name),
        backend=pufferlib.vector.Multiprocessing,
        num_envs=width * workers,
        num_workers=workers,
        batch_size=width * max(1, workers // batches),
        overwork=True,
    )
    policy = policy_for(name)
    envs.async_reset(0)

    def advance():
        observations, _, terminated, truncated, *_ = envs.recv()
        real = len(observations) - np.count_nonzero(terminated | truncated)  # those rows only reset next
        envs.send(policy.act(observations))
        return real

    try:
        return rate(advance)
    finally:
        envs.close()


def envpool(name, cores, count):
    import envpool

    pictures = {"img_height": 210, "img_width": 160, "gray_scale": False, "stack_num": 1} if "ALE" in name else {}
    envs = envpool.make_gymnasium(name.removeprefix("ALE/"), num_envs=count, num_threads=cores, **pictures)
    policy = policy_for(name)
    if pictures:
        act = policy.act
        policy.act = lambda observations: act(observations.transpose(0, 2, 3, 1))
    return vector_rate(envs, policy)


# For each: its label, and the settings to try.
PEERS = {
    "gymnasium_sync": ("Gymnasium Sync", (WIDTH, 64)),
    "gymnasium_async": ("Gymnasium Async", (2, 8)),
    "sb3_dummy": ("Stable-Baselines3 Dummy", (WIDTH, 64)),
    "sb3_subproc": ("Stable-Baselines3 Subproc", (2, 8)),
    "rllib": ("RLlib env runners", (WIDTH, 64)),
    "torchrl": ("TorchRL collector", (WIDTH, 64)),
    "pufferlib": ("PufferLib multiprocessing", (0, 1, 2, 3)),
    "envpool": ("EnvPool (C++ environments)", (32, 128)),
}

if __name__ == "__main__":
    peer, name, cores, setting = sys.argv[1:]
    print(f"\nRESULT {globals()[peer](name, int(cores), int(setting))}", flush=True)
