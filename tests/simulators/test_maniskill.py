"""ManiSkill's PickCube on CPU physics, by its id and in its vector wrapper. Mesa's lavapipe draws it."""

import os
import sys
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pytest

import rollcast

(os.environ["VK_ICD_FILENAMES"],) = map(str, Path(sys.prefix).glob("lavapipe/share/vulkan/icd.d/*.json"))
ARGS = {"obs_mode": "state", "render_backend": "cpu", "human_render_camera_configs": {"width": 96, "height": 96}}
OPTIONS = {"episodes": 3, "best": 1, "frame_every": 25, "envs_per_worker": 1, "workers": 1, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pick_cube(render_mode=None):
    return gym.make("mani_skill.envs:PickCube-v1", render_mode=render_mode, **ARGS)


def vector(render_mode=None):
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    return ManiSkillVectorEnv(pick_cube(render_mode))


def sway(observation):
    return np.sin(np.ravel(observation)[:8] * 5 + 1)


def frames_of(summary):
    with av.open(str(Path(summary.folder, summary.videos[0]["path"]))) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)], int)


def test_by_its_id_it_plays_and_draws_as_a_plain_loop():
    summary, env = rollcast.run("mani_skill.envs:PickCube-v1", sway, env_args=ARGS, **OPTIONS), pick_cube("rgb_array")
    assert (summary.errors, summary.warnings) == (0, [])
    for row in rollcast.open(summary.folder).rows():
        observation, rewards, ends = env.reset(seed=row["seed"])[0], [], [False]
        while not any(ends):
            observation, reward, *ends, info = env.step(sway(observation.numpy()))
            rewards.append(float(reward))
        assert (row["return"], row["length"]) == (pytest.approx(sum(rewards)), len(rewards))
        assert row["success"] == bool(info["success"])
        if row["episode"] == summary.videos[0]["episode"]:
            first, *_, last = np.abs(frames_of(summary) - env.render().numpy()).mean(axis=(1, 2, 3))
            assert last < 5 and last < first


def test_its_vector_wrapper_plays_with_videos_from_saved_states():
    summary = rollcast.run(f"{__file__}:vector", **OPTIONS)
    assert (summary.errors, summary.missing_videos, summary["length"]["mean"]) == (0, [], 50)
    frames = frames_of(summary)
    assert frames.shape == (3, 96, 96, 3) and frames.std() > 20 and np.abs(frames[2] - frames[0]).max() > 60
