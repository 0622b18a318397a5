import os
import subprocess
import sys

import gymnasium as gym
import highway_env  # noqa: F401
import pytest

import rollcast

PIXELS = {"type": "GrayscaleObservation", "observation_shape": (128, 64), "stack_size": 4, "weights": [0.3, 0.59, 0.11]}
ARGS = {"config": {"observation": PIXELS | {"scaling": 1.75}, "duration": 8}}


def by_the_pixels(observation):
    """Any change in the image changes its actions."""
    return int(observation[-1].sum()) % 5


@pytest.mark.parametrize("workers", [0, 2])
def test_pixel_observations_and_videos_show_the_road(workers, assert_matches_plain_loop):
    options = {"episodes": 6, "best": 1, "worst": 1, "workers": workers, "progress": False}
    summary = rollcast.run("highway_env:highway-fast-v0", by_the_pixels, env_args=ARGS, **options)
    env = gym.make("highway-fast-v0", render_mode="rgb_array", **ARGS)
    rows = assert_matches_plain_loop(summary, env, by_the_pixels)
    assert len({row["return"] for row in rows}) > 3
    assert rollcast.open(summary.folder).episode(0).observations[-1].std() > 10


def test_the_users_own_dummy_driver_is_named_as_the_cause_of_blank_frames():
    command = [sys.executable, "-m", "rollcast", "run", "highway_env:highway-fast-v0", "--episodes=1", "--workers=0"]
    done = subprocess.run(command, env=os.environ | {"SDL_VIDEODRIVER": "dummy"}, capture_output=True, text=True)
    assert done.returncode == 0 and "is blank. Some simulators draw nothing under SDL_VIDEODRIVER=dummy" in done.stderr
