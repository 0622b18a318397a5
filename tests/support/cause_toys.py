"""Environments with a planted cause of failure: a region of values, a point of no return, or a changed simulator."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rollcast


class Planted(gym.Env):
    """One step. It fails where `mass` is above 6.3 and the option `tilt` below 0.25, and on every tenth seed."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, mass=1.0, surface="dry", size=2):
        assert mass > 0, "the mass must be positive"
        self.mass, self.surface = mass, surface
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)

    def observe(self):
        return np.resize([self.mass, self.tilt], self.observation_space.shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tilt, self.luck = (options or {}).get("tilt", 0.0), self.np_random.random()
        return self.observe(), {}

    def step(self, action):
        success = (
            not (self.mass > 6.3 and self.tilt < 0.25) and self.surface != "icy" and self.luck > 0.1 * (1 - action)
        )
        info = {"success": bool(success), "surface": self.surface}
        return self.observe(), self.mass + 10 * self.luck + int(action), True, False, info


class Corridor(gym.Env):
    """Forty steps. It succeeds if action 1 opened the door by step `deadline`, which takes luck with `slip`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = spaces.Box(0, 1000, (3,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, render_mode=None, deadline=23, slip=0.0, global_luck=False):
        self.render_mode, self.deadline, self.slip, self.global_luck = render_mode, deadline, slip, global_luck

    def observe(self):
        return np.array([self.t, self.is_open, self.code if self.t == 0 else 0], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.is_open, self.code = 0, False, 1 + int(self.np_random.integers(999))
        return self.observe(), {}

    def step(self, action):
        luck = np.random.random() if self.global_luck else self.np_random.random()
        self.is_open |= bool(action == 1 and self.t == self.deadline and luck >= self.slip)
        self.t += 1
        done = self.t == 40
        return self.observe(), float(done and self.is_open), done, False, {"success": self.is_open}

    def render(self):
        return np.full((96, 128, 3), (0, 200, 0) if self.is_open else (200, 0, 0), np.uint8)


def wait(observation):
    return 0


def push(observation):
    return 1


def push_in_chunks(observation):
    return rollcast.Chunk([1] * 7)


def global_coin(observation):
    return int(np.random.random() < 0.5)


class OwnCoin:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, observation):
        return int(self.rng.random() < 0.5)


class KeptGenerator:
    """Batched, and holds on to each episode's generator."""

    def __init__(self, observation_space, action_space):
        self.rngs = {}

    def act(self, observations, context):
        self.rngs |= {row: context.rngs[row] for row in np.flatnonzero(context.first)}
        return [int(active and self.rngs[row].random() < 0.5) for row, active in enumerate(context.active)]


class Remembering:
    """Pushes only if it has seen every step since the first, which alone shows the code."""

    def reset(self):
        self.code, self.calls = 0, 0

    def __call__(self, observation):
        self.code, self.calls = self.code or observation[2], self.calls + 1
        return int(bool(self.code) and self.calls == observation[0] + 1)


class Committed:
    """Decides at its first call whether it will ever push."""

    def __init__(self):
        self.rng, self.pushes = np.random.default_rng(0), None

    def __call__(self, observation):
        self.pushes = self.rng.random() < 0.5 if self.pushes is None else self.pushes
        return int(self.pushes)


class Chaotic(gym.Env):
    """The logistic map, for 150 steps. Its arguments plant a change."""

    observation_space = spaces.Box(-9, 9, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(
        self, sparse=False, noise=0.0, kick_at=None, length=150, bonus=0.0, goal=0.5, raises_at=None, kick=0.9
    ):
        self.sparse, self.noise, self.kick_at, self.length = sparse, noise, kick_at, length
        self.bonus, self.goal, self.raises_at, self.kick = bonus, goal, raises_at, kick

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, self.np_random.uniform(0.1, 0.9) * (1 + self.noise)
        return np.array([self.x, 0]), {}

    def step(self, action):
        if self.t == self.raises_at:
            raise ValueError("no such joint")
        self.x = (3.9 + 0.05 * action) * self.x * (1 - self.x) * (self.kick if self.t == self.kick_at else 1)
        self.t += 1
        done = self.t == self.length
        reward = (0.0 if self.sparse else self.x) + self.bonus * done
        return np.array([self.x, action]), reward, done, False, {"is_success": self.x > self.goal}


class Scene(gym.Env):
    """Four steps with no reward. `change` alters each observation."""

    action_space = spaces.Discrete(2)

    def __init__(self, kind, change=lambda observation: observation):
        self.kind, self.change = kind, change
        self.observation_space = {
            "vector": spaces.Box(0, 1, (348,), np.float64),
            "image": spaces.Box(0, 255, (224, 224, 3), np.uint8),
            "gauges": spaces.Box(0, 1e6, (3,), np.float64),
        }[kind]

    def observe(self):
        if self.kind == "image":
            image, (row, column) = np.full((224, 224, 3), 60, np.uint8), self.np_random.integers(90, size=2)
            image[row : row + 10, column : column + 10] = 215, 60, 20
            return self.change(image)
        state = self.np_random.random(348)
        return self.change(state if self.kind == "vector" else np.array([101325, state[0], 0.01]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 0.0, self.t == 4, False, {}
