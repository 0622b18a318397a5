"""Small environments and policies that check themselves, or provoke one fault each."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast import Decision


def length_for(seed):
    return 1 + seed % 23


def colour_for(seed, step):
    return 200, 10 * (seed % 23), 10 * (step % 24)


class Counter(gym.Env):
    """Observes (seed's high half, seed's low half, step), so any lost, doubled or shifted row shows."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}
    observation_space = spaces.Box(0, 2**24, (3,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, render_mode=None, length=None):
        self.render_mode, self.fixed_length = render_mode, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.key = int(self.np_random.integers(2**32)) if seed is None else seed
        self.t, self.length = 0, self.fixed_length or length_for(self.key)
        return self.observe(), {}

    def observe(self):
        return np.array([self.key >> 16, self.key & 0xFFFF, self.t], np.float32)

    def reward(self, action):
        return (self.key % 1009) / 1009 + int(action) / 8

    def info(self):
        return {}

    def step(self, action):
        self.t += 1
        return self.observe(), self.reward(action), self.t == self.length, False, self.info()

    def render(self):
        return np.full((32, 48, 3), colour_for(self.key, self.t), np.uint8)


class Unseeded(Counter):
    """Ignores its seed, and tells in `info` what it drew instead."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int(np.random.default_rng().integers(2**32)))

    def info(self):
        return {"key": self.key}


class Succeeding(Counter):
    """Even seeds succeed at the end. Seeds that are 1 mod 4 succeed at step 1 and lose it again."""

    def __init__(self, render_mode=None):
        super().__init__(render_mode, length=3)

    def info(self):
        return {"is_success": np.bool_(self.key % 2 == 0 if self.t > 1 else self.key % 4 == 1), "height": self.key % 97}


class Timed(Counter):
    def __init__(self, render_mode=None, fails_at=None):
        super().__init__(render_mode)
        self.fails_at = fails_at

    def reset(self, *, seed=None, options=None):
        self.bonus = (options or {}).get("bonus", 0)
        return super().reset(seed=seed)

    def reward(self, action):
        return super().reward(action) + self.bonus

    def info(self):
        if self.t == self.fails_at:
            raise ValueError("broken")
        return {"t": self.t}


def by_step(observation):
    return int(observation[2]) % 3


class Network:
    """A float32 MLP, whose last bits depend on the batch's size and on the row."""

    def __init__(self, observation_space, action_space):
        rng = np.random.default_rng(0)
        sizes = [observation_space.shape[0], 64, 64, action_space.shape[0]]
        self.layers = [rng.normal(0, a**-0.5, (a, b)).astype(np.float32) for a, b in itertools.pairwise(sizes)]

    def act(self, observations, context):
        values = observations.astype(np.float32)
        for layer in self.layers:
            values = np.tanh(values @ layer)
        return values


class Recurrent:
    """Counts its own steps, and reports the count and a random draw as extras."""

    def __init__(self, observation_space, action_space):
        self.count = 0

    def act(self, observations, context):
        self.count = np.where(context.first, 0, self.count + 1)
        draws = [rng.random() if active else 0.0 for rng, active in zip(context.rngs, context.active, strict=True)]
        return Decision(self.count % 3, {"count": self.count, "episode": context.episodes, "draw": draws})


class Dreamlike:
    """Follows Dreamer's convention, and observes the action that it was last given."""

    act_space = {"action": spaces.Box(-9, 9, (2,), np.float32)}

    def __init__(self, length=3, lazy=False):
        self.length, self.lazy, self.echo = length, lazy, np.zeros(2)

    def reset(self):
        self.t, self.echo[:] = 0, 0
        return self.observe()

    def step(self, action):
        self.t, self.echo[:] = self.t + 1, action["action"]  # one array for every observation
        return self.observe()

    def observe(self):
        seen = {"t": self.t, "echo": self.echo, "image": np.full((16, 16, 3), 40 * self.t, np.uint8)}
        seen |= {"reward": 0.5 if self.t else 0, "is_first": self.t == 0, "is_last": self.t == self.length}
        return (lambda: seen) if self.lazy else seen


class SeededOnce(Counter):
    """Is seeded in its constructor, and ignores the seed of `reset`."""

    def __init__(self, render_mode=None):
        super().__init__(render_mode)
        self.rng = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int(self.rng.integers(2**32)))


class Reaching(Counter):
    """Action 2 succeeds at once if the seed's remainder by 10 is below `reach`, and action 1 if it is at least 8.

    A failure runs on, and so collects more reward. With `quiet`, only a success sets the key.
    """

    def __init__(self, render_mode=None, reach=7, quiet=False):
        super().__init__(render_mode, length=4)
        self.reach, self.quiet = reach, quiet

    def step(self, action):
        observation, reward, _, _, _ = super().step(action)
        success = bool(self.key % 10 < self.reach if action == 2 else action == 1 and self.key % 10 >= 8)
        info = {"success": success} if success or not self.quiet else {}
        return observation, 1 + reward, success, self.t >= 4, info


def always_0(observation):
    return 0


def always_1(observation):
    return 1


def always_2(observation):
    return 2


def raising_on_most_seeds(observation):
    if (int(observation[0]) << 16 | int(observation[1])) % 10 >= 2:
        raise ValueError("out of <b>reach</b>")
    return 2


class Levels(Counter):
    """After `every` episodes, the last step pays less. A probe's ten steps never get there."""

    def __init__(self, render_mode=None, every=3):
        super().__init__(render_mode, length=320)
        self.finished, self.every = 0, every

    def reward(self, action):
        self.finished += self.t == self.length
        return float(self.t == self.length and self.finished <= self.every)


class Misread(Counter):
    """Rules 1 and 2 differ on it: in text for its switch, and in a half success that follows a whole one."""

    def __init__(self, render_mode=None, hard=False):
        super().__init__(render_mode, length=5 if hard else 3)

    def info(self):
        return {"success": (0, 1, 0, 0, self.key % 2 / 2)[self.t - 1]}
