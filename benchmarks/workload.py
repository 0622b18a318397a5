"""The work that every contestant does. It imports no Rollcast: peers run it in their own environments."""

import time

import numpy as np

ENVS = ("CartPole-v1", "HalfCheetah-v5", "ALE/Breakout-v5")
WIDTH = 16
WARM_SECONDS, TIMED_SECONDS = 1.0, 3.0


def make_env(name):
    import gymnasium as gym

    if name.startswith("ALE/"):
        import ale_py

        gym.register_envs(ale_py)
    return gym.make(name, disable_env_checker=True)


def features(observations):
    """Vectors as they are; a picture as every eighth pixel of one channel."""
    if observations.ndim == 4:
        return observations[:, ::8, ::8, 0].reshape(len(observations), -1) * np.float32(1 / 255)
    return observations.astype(np.float32, copy=False)


class Mlp:
    """An untrained 64x64 tanh network that samples its actions, as at the start of training."""

    def __init__(self, observation_space, action_space):
        rng = self.rng = np.random.default_rng(0)
        self.discrete = hasattr(action_space, "n")
        inputs = features(np.zeros((1, *observation_space.shape))).shape[1]
        shapes = (inputs, 64), (64, 64), (64, int(action_space.n) if self.discrete else action_space.shape[0])
        self.first, self.second, self.last = (rng.normal(0, a**-0.5, (a, b)).astype(np.float32) for a, b in shapes)

    def act(self, observations, context=None):
        outputs = np.tanh(np.tanh(features(observations) @ self.first) @ self.second) @ self.last
        if self.discrete:
            return (outputs + self.rng.gumbel(size=outputs.shape)).argmax(axis=1)
        return np.tanh(outputs + self.rng.standard_normal(outputs.shape, np.float32))


class Constant:
    """It costs nothing, and lets CartPole's pole fall in 9 steps."""

    discrete = True

    def __init__(self, observation_space, action_space):
        pass

    def act(self, observations, context=None):
        return np.zeros(len(observations), np.int64)


def jax_mlp(name):
    """The same network for a gymnax environment, as a function of weights, observations and a key; and its weights."""
    import gymnax
    import jax

    env, params = gymnax.make(name.partition(":")[2])
    mlp = Mlp(env.observation_space(params), env.action_space(params))

    def function(weights, observations, key):
        hidden = jax.numpy.tanh(jax.numpy.tanh(observations @ weights[0]) @ weights[1])
        return jax.random.categorical(key, hidden @ weights[2])

    return function, (mlp.first, mlp.second, mlp.last)


def rate(advance):
    """Steps per second of `advance`, which takes some steps and says how many, once it is warm."""
    for seconds in (WARM_SECONDS, TIMED_SECONDS):
        steps, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            steps += advance()
    return steps / elapsed


def vector_loop(envs, policy):
    """For a Gymnasium vector environment. The step that a next-step reset invents is not counted."""
    observations, ended = envs.reset()[0], 0

    def advance():
        nonlocal observations, ended
        real = len(observations) - ended
        observations, _, terminated, truncated, _ = envs.step(policy.act(observations))
        ended = np.count_nonzero(terminated | truncated)
        return real

    return advance


def vector_rate(envs, policy):
    try:
        return rate(vector_loop(envs, policy))
    finally:
        envs.close()
