import gym_pusht  # noqa: F401
import gymnasium as gym
import numpy as np

import rollcast


def towards_the_block(observation):
    return (observation[2:4] + 0.3 * (256 - observation[2:4])).astype(np.float32)


def test_rewards_that_vary_in_the_last_bit_still_replay(assert_matches_plain_loop):
    options = {"episodes": 20, "max_steps": 100, "best": 2, "worst": 1, "workers": 2, "progress": False}
    summary = rollcast.run("gym_pusht:gym_pusht/PushT-v0", towards_the_block, **options)
    env = gym.make("gym_pusht/PushT-v0", render_mode="rgb_array", max_episode_steps=100)
    rows = assert_matches_plain_loop(summary, env, towards_the_block, "is_success")
    assert len(summary.videos) == 3 and len({row["return"] for row in rows}) > 5
