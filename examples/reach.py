"""A small environment of one's own, and a policy for it. docs/environments.md has the commands."""

import cv2
import gymnasium as gym
import numpy as np


class Reach(gym.Env):
    """Move a point to a goal within 40 steps, against a wind that blows to the right."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)  # the way to the goal
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, wind=0.0, render_mode=None):
        self.wind, self.render_mode = wind, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.goal, self.steps = np.zeros(2), self.np_random.uniform(-1, 1, 2), 0
        return self.goal - self.point, {"goal_x": self.goal[0], "goal_y": self.goal[1]}

    def step(self, action):
        self.point += 0.05 * (np.clip(action, -1, 1) + np.array([self.wind, 0]))
        self.steps += 1
        distance = np.linalg.norm(self.goal - self.point)
        arrived = distance < 0.1
        return self.goal - self.point, -distance, arrived, self.steps == 40, {"is_success": arrived}

    def render(self):
        frame = np.full((240, 240, 3), 255, np.uint8)
        for place, radius, colour in ((self.goal, 10, (60, 180, 90)), (self.point, 5, (40, 90, 210))):
            cv2.circle(frame, (120 + 100 * place).astype(int).tolist(), radius, colour, -1)
        return frame


def straight(observation):
    return np.clip(10 * observation, -1, 1)
