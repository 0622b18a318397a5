"""A scripted grasp for robosuite's Lift. It needs only NumPy, so it runs in Rollcast's own interpreter."""

import numpy as np


class Lifter:
    def reset(self):
        self.steps_closed = 0

    def __call__(self, observation):
        gap = observation["cube_pos"] - observation["robot0_eef_pos"]
        if self.steps_closed or np.linalg.norm(gap) < 0.01:
            self.steps_closed += 1
            return [0, 0, 0.5 if self.steps_closed > 8 else 0, 0, 0, 0, 1]
        if np.linalg.norm(gap[:2]) > 0.02:
            gap[2] += 0.05  # stay above the cube until the gripper is over it
        return [*np.clip(15 * gap, -1, 1), 0, 0, 0, -1]
