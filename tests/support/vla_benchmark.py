"""One task for both Rollcast and vla-eval's runner, and a vla-eval server that solves it from pixels, if it is near."""

import gymnasium as gym
import numpy as np
from vla_eval.benchmarks.base import StepBenchmark, StepResult
from vla_eval.model_servers.predict import PredictModelServer


class Reach(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = gym.spaces.Box(-99, 99, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.place, self.t = self.np_random.integers(2, 24), np.zeros(1, np.float32), 0
        return self.place, {}

    def step(self, action):
        self.place, self.t = self.place + action, self.t + 1
        success = bool(abs(self.place[0] - self.goal) < 0.5)
        return self.place, float(success), success, self.t == 12, {"success": success}

    def render(self):
        image = np.full((16, 32, 3), 40, np.uint8)
        image[:, self.goal] = 255
        return image


class ReachServer(PredictModelServer):
    def predict(self, obs, ctx):
        goal = obs["images"]["top"][0, :, 0].argmax()
        assert obs["task_description"] == "reach"
        return {"actions": np.full((4, 1), np.clip((goal - obs["state"][0]) / 4, -1, 1))}


class ReachBenchmark(StepBenchmark):
    def get_tasks(self):
        return [{"name": "reach"}]

    def reset(self, task):
        self.env = Reach()
        return self.env.reset(seed=task["episode_idx"])[0]

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action["actions"])
        return StepResult(observation, reward, terminated or truncated, info)

    def make_obs(self, raw_obs, task):
        return {"images": {"top": self.env.render()}, "state": raw_obs, "task_description": "reach"}

    def get_step_result(self, step_result):
        return {"success": step_result.info["success"]}
