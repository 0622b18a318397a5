import json
import subprocess
from pathlib import Path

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


def test_the_guide(recipe):
    serve, run, *_, export = recipe("From a server to a data set", "docs/robots.md")
    with subprocess.Popen([*serve, "--port=0"], stderr=subprocess.PIPE, text=True) as server:
        url = server.stderr.readline().split()[-1]
        try:
            subprocess.run([*(url if each.startswith("ws:") else each for each in run), "--episodes=3"], check=True)
        finally:
            server.kill()
    subprocess.run([*export, "--workers=0"], check=True)
    rows = list(rollcast.open("runs/pusht").rows())
    assert len(rows) == 6 and all(row["requests"] == -(-row["length"] // 8) for row in rows)
    info = json.loads(Path("runs/pusht/exports/lerobot/meta/info.json").read_text())
    assert info["total_episodes"] == sum(row["success"] for row in rows) > 0


def test_the_observed_image_does_not_depend_on_the_slots_last_episode():
    def by_pixels(observation):
        return np.full(2, int(observation["top"].sum()) % 512, np.float32)

    options = {"episodes": 4, "max_steps": 3, "best": 0, "workers": 0, "observe": "top=render", "record": "obs:/0"}
    runs = (rollcast.run("gym_pusht:gym_pusht/PushT-v0", by_pixels, envs_per_worker=n, **options) for n in (1, 4))
    narrow, wide = ([row["info"] for row in rollcast.open(each.folder).rows()] for each in runs)
    assert narrow == wide and len({str(each) for each in wide}) == 4
