"""One task and one controller that take on habits of real ones, and the loop that their user would have written."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ENV_HABITS = (
    "list of starts",
    "counts resets",
    "curriculum",
    "normalises",
    "leaks",
    "empties its arguments",
    "seeds np.random",
    "reuses its array",
    "gives doubles",
    "gives fractions as integers",
    "resets itself",
    "crashes",
    "skips frames",
)


class Slide(gym.Env):
    """A puck must pass its goal. `success` is true only while it is there."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    action_space = spaces.Discrete(3)

    def __init__(self, habits=(), config=None):
        self.habits, config = habits, config or {}
        self.wind = config.pop("wind", 0.0) if "empties its arguments" in habits else config.get("wind", 0.0)
        self.observation_space = spaces.Box(-99, 99, (2,), int if "gives fractions as integers" in habits else "f4")
        self.resets, self.wins, self.speed, self.array = 0, 0, 0.0, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if "seeds np.random" in self.habits and seed is not None:
            np.random.seed(seed)
        self.x, self.t, self.has_won = self.draw(), 0, False
        self.resets += 1
        if "list of starts" in self.habits:
            self.x = self.resets % 7 / 7
        self.goal = 7 if "curriculum" in self.habits and self.wins >= 6 else 5
        self.speed = self.speed if "leaks" in self.habits else 0.0
        self.will_crash = "crashes" in self.habits and (seed or 1) % 11 == 0
        return self.observe(), {}

    def draw(self):
        return int(64 * (np.random if "seeds np.random" in self.habits else self.np_random).random()) / 64

    def observe(self):
        if "reuses its array" in self.habits:
            self.array[:] = self.x, self.t
            return self.array
        return np.array([self.x, self.t], np.float64 if "gives doubles" in self.habits else np.float32)

    def step(self, action):
        self.t += 1
        if self.will_crash and self.t == 12:
            raise ValueError("the solver diverged")
        self.speed = self.speed / 2 + (int(action) - 1) / 4
        self.x += self.speed + self.wind + self.draw() / 8
        success = bool(abs(self.x - self.goal) < 0.25)
        self.wins += success and not self.has_won
        self.has_won |= success
        reward = success - abs(self.x - self.goal) / 8 + (self.resets % 3 if "counts resets" in self.habits else 0)
        return self.observe(), reward, False, self.t >= 16, {"success": success}

    def render(self):
        return np.full((32, 32, 3), int(10 * abs(self.x)) % 256, np.uint8)


class ResetsItself(gym.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        if result[2] or result[3]:
            final = {"final_observation": result[0].copy(), "final_info": info}
            result[0], info = self.env.reset()[0], final
        return *result, info


class SkipsFrames(gym.Wrapper):
    def step(self, action):
        first = self.env.step(action)
        if first[2] or first[3]:
            return first
        second = self.env.step(action)
        return second[0], first[1] + second[1], *second[2:]


def make_slide(habits=(), config=None):
    env = Slide(habits, config)
    env = SkipsFrames(env) if "skips frames" in habits else env
    env = gym.wrappers.NormalizeObservation(env) if "normalises" in habits else env
    return ResetsItself(env) if "resets itself" in habits else env


def push(x, steps):
    return 2 if x < 4 and steps % 5 else int(steps % 2)


def plain():
    return lambda observation: push(observation[0], int(observation[1]))


class CountsSteps:
    def reset(self):
        self.steps = 0

    def __call__(self, observation):
        self.steps += 1
        return push(observation[0], self.steps)


class KeepsObservations:
    def reset(self):
        self.seen = []

    def __call__(self, observation):
        self.seen.append(observation.copy())
        return push(self.seen[-2:][0][0], len(self.seen))


class KeepsALargeArray:
    def __init__(self):
        self.memory = np.zeros(2**17)

    def reset(self):
        self.memory[0] = 0

    def __call__(self, observation):
        self.memory[0] += 1
        return push(observation[0], int(self.memory[0]))


def writes_to_its_observation():
    def policy(observation):
        observation[0] -= 1
        return push(observation[0] + 1, int(observation[1]))

    return policy


def counts_in_a_closure():
    calls = [0]

    def policy(observation):
        calls[0] += 1
        return push(observation[0], calls[0] // 3)

    return policy


def crashes():
    def policy(observation):
        if 4.0 < observation[0] < 4.03:
            raise KeyError("a state that it never saw")
        return push(observation[0], int(observation[1]))

    return policy


def leaves_the_space():
    return lambda observation: 3 if 4.0 < observation[0] < 4.1 else push(observation[0], int(observation[1]))


POLICY_HABITS = (
    plain,
    CountsSteps,
    KeepsObservations,
    KeepsALargeArray,
    writes_to_its_observation,
    counts_in_a_closure,
    crashes,
    leaves_the_space,
)


def plain_episode(env, policy, seed, max_steps):
    """The return, the length and whether it ever succeeded. After an error, there is none of them."""
    total, successes, done = 0.0, [], False
    observation, _ = env.reset(seed=seed)
    getattr(policy, "reset", bool)()
    try:
        while not done and len(successes) != max_steps:
            observation, reward, terminated, truncated, info = env.step(policy(observation))
            total, done = total + reward, terminated or truncated
            successes.append(info.get("final_info", info)["success"])
    except (ValueError, KeyError):
        return None, None, None
    return total, len(successes), any(successes)


def plain_loop(env_args, policy, seeds, max_steps=None, in_new_envs=False):
    env, found = None, []
    for seed in seeds:
        env = make_slide(**copy.deepcopy(env_args)) if env is None or in_new_envs else env
        found.append(plain_episode(env, policy, seed, max_steps))
    return found
