import gymnasium as gym
import gymnasium_robotics  # noqa: F401
import numpy as np
import pytest

import rollcast

ARGS = {"width": 160, "height": 160}


def pick_and_place(observation):
    gripper, block, goal = observation["observation"][:3], observation["achieved_goal"], observation["desired_goal"]
    if np.linalg.norm(block - gripper) > 0.02:
        hover = np.array([0, 0, 0.05]) * (np.linalg.norm((block - gripper)[:2]) > 0.01)
        return np.array([*np.clip(10 * (block + hover - gripper), -1, 1), 1], np.float32)
    holding = observation["observation"][9:11].sum() < 0.055
    return np.array([*np.clip(10 * (goal - block), -1, 1) * holding, -1], np.float32)


@pytest.mark.parametrize("capture", ["auto", "live"])
def test_rendering_leaves_the_episodes_as_they_are(capture, gl, assert_matches_plain_loop):
    episodes = 10 if capture == "auto" else 3
    options = {"episodes": episodes, "best": 1, "worst": 1, "workers": 2, "capture": capture, "progress": False}
    summary = rollcast.run("gymnasium_robotics:FetchPickAndPlace-v4", pick_and_place, env_args=ARGS, **options)
    env = gym.make("FetchPickAndPlace-v4", render_mode="rgb_array", **ARGS)
    assert_matches_plain_loop(summary, env, pick_and_place, "is_success")
    assert len(summary.videos) == 2 and summary.success_rate > 0.5
