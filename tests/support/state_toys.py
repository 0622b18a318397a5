"""Environments that do not repeat, and can give and take their state."""

import gymnasium as gym
import numpy as np
from gymnasium.envs.mujoco.reacher_v5 import ReacherEnv
from toys import Unseeded, colour_for


class Saved(Unseeded):
    frames_drawn = 0

    def get_state(self):
        return {"key": self.key, "time": np.array([self.t])}

    def set_state(self, state):
        self.key, self.t = state["key"], int(state["time"][0])

    def render(self):
        Saved.frames_drawn += 1
        return super().render()


class HalfSaved(Saved):
    """Its state lacks something that its frames show."""

    def set_state(self, state):
        self.t = int(state["time"][0])

    def render(self):
        image = super().render()
        image[1] = list(self.key.to_bytes(4))[:3]  # so that no two episodes look alike by chance
        return image


class LateNoise(Saved):
    """It repeats for longer than the probe looks."""

    def reset(self, *, seed=None, options=None):
        result = super(Unseeded, self).reset(seed=seed)
        self.length = 320
        return result

    def reward(self, action):
        return np.random.default_rng().random() if self.t > 310 else self.key % 7


class SavedEngine(gym.vector.VectorEnv):
    """Like ManiSkill: tensors, a row of state for each slot, and resets within the step."""

    single_observation_space, single_action_space = Saved.observation_space, Saved.action_space
    metadata = {"render_fps": 20, "autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, num_envs, render_mode=None):
        import torch

        self.num_envs, self.render_mode, self.torch = num_envs, render_mode, torch

    def reset(self, *, seed=None, options=None):
        self.state = self.torch.tensor([[np.random.default_rng().integers(2**20), 0, 0] for _ in range(self.num_envs)])
        return self.state.float(), {}

    def step(self, actions):
        self.state[:, 2] += 1
        keys, final, ended = self.state[:, 0].clone(), self.state.float(), self.state[:, 2] > 2 + self.state[:, 0] % 9
        self.state[ended] = self.torch.tensor([np.random.default_rng().integers(2**20), 0, 0])
        info = {"final_observation": final, "key": keys}
        return self.state.float(), keys / 2**20, ended, self.torch.zeros_like(ended), info

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state.clone()

    def render(self):
        return [np.full((32, 48, 3), colour_for(key, step), np.uint8) for key, _, step in self.state.tolist()]


class NoisyReacher(ReacherEnv):
    """Its pushes come from no seed, and it paints its target anew on the way."""

    def __init__(self, render_mode=None):
        super().__init__(render_mode=render_mode, width=96, height=96)

    def step(self, action):
        self.model.geom("target").rgba[:3] = [self.data.time * 3 % 1, 1, 0]
        self.model.geom("target").size[0] = 0.04 + self.data.time  # so that frames differ, whatever the pushes
        return super().step(np.random.default_rng().uniform(-1, 1, 2))

    def reset_model(self):
        self.model.geom("target").size[0] = 0.01
        return super().reset_model()


def reachers(num_envs, render_mode=None):
    return gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(NoisyReacher(render_mode), 6)] * num_envs)


class Tinted(Saved):
    """Its frames show a tint that is not in its state: its own, or with the option `lucky` one by chance."""

    def __init__(self, render_mode=None, tint=0):
        super().__init__(render_mode)
        self.own_tint = tint

    def reset(self, *, seed=None, options=None):
        is_lucky = options and options.get("lucky")
        self.tint, *self.stripe = np.random.default_rng().integers(250, size=4) if is_lucky else [self.own_tint] * 4
        return super().reset(seed=seed)

    def info(self):
        return super().info() | {"tint": self.tint}

    def get_state(self):
        return super().get_state() | {"held": None if self.t > 11 else {"key": 1}}

    def render(self):
        image = super().render()
        image[1], image[2] = self.tint, self.stripe
        return image


def tinted_by_slot(num_envs, render_mode=None):
    return gym.vector.SyncVectorEnv([lambda n=n: Tinted(render_mode, n % 3 * 90) for n in range(num_envs)])


class Scarred(Saved):
    """An episode with an even key gets a mark that is not in its state, later than the trial looks."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length, self.is_marked = 15, False
        return result

    def step(self, action):
        self.is_marked = self.t > 12 and self.key % 2 == 0
        return super().step(action)

    def render(self):
        return super().render() // (1 + self.is_marked)


class MarkedReacher(NoisyReacher):
    """The same for MuJoCo, whose arrays do not hold what a `render` of its own adds."""

    has_run_long = False

    def step(self, action):
        self.has_run_long = self.data.time > 0.25
        return super().step(action)

    def render(self):
        return super().render() // (1 + self.has_run_long)
