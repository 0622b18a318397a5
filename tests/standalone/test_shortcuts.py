import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from helpers import png_frames, rows, run

import rollcast
from rollcast.envs import installed
from rollcast.standalone.rendering import release_gl_context

SMALL = {"width": 176, "height": 160}
SIMULATORS = {
    "HalfCheetah-v5": SMALL,
    "shimmy:dm_control/cheetah-run-v0": {"render_kwargs": SMALL},
    "Ant-v5": SMALL,
}
VIDEO = {"episodes": 1, "best": 1, "max_steps": 6, "video_format": "png", "envs_per_worker": 1}


def plain_frames(name, summary, episode=0):
    env, stored = gym.make(name, render_mode="rgb_array", **SIMULATORS[name]), rollcast.open(summary.folder)
    env.reset(seed=rows(summary)[episode]["seed"])
    frames = [env.render().copy()]
    for action in stored.episode(episode).actions:
        env.step(action)
        frames.append(env.render().copy())
    release_gl_context(env)
    env.close()
    return np.array(frames, int)


@pytest.mark.parametrize("name", list(SIMULATORS)[:2])
@pytest.mark.slow
def test_videos_are_cheaper_but_alike_and_full_quality_and_exports_are_the_simulators_own(needs, name):
    needs("gl")
    summary = run(name, env_args=SIMULATORS[name], **VIDEO)
    expected, stored = plain_frames(name, summary), rollcast.open(summary.folder)
    gaps = np.abs(png_frames(summary, summary.videos[0]) - expected).mean(axis=(1, 2, 3))
    assert gaps.min() > 0.05 and gaps.max() < 4
    stored.replay(0, f"{summary.folder}/full.frames", video_quality="full")
    assert np.abs(png_frames(summary, {"path": "full.frames"}) - expected).max() <= 1
    exported = np.load(stored.export("npz", picture="render", workers=0) / "episode-0.npz")
    assert np.abs(exported["observations/render"] - expected).max() <= 1


@pytest.mark.parametrize("name", list(SIMULATORS)[1:])
@pytest.mark.slow
def test_a_policy_sees_the_simulators_own_pixels_between_cheap_frames_of_the_same_context(needs, name):
    needs("gl")
    options = VIDEO | {"observe": {"eye": "render"}, "keep_observations": True, "capture": "live"}
    summary = run(name, env_args=SIMULATORS[name], **options)
    seen = rollcast.open(summary.folder).episode(0).observations["eye"]
    assert np.abs(seen - plain_frames(name, summary)).max() <= 1
    assert 0.05 < np.abs(png_frames(summary, summary.videos[0]) - seen).mean() < 4


def test_the_camera_is_adjusted_once_for_each_frame(needs):
    def turn(env):
        env.unwrapped.mujoco_renderer.viewer.cam.azimuth += 5

    needs("gl")
    options = VIDEO | {"env_args": SMALL, "adjust_camera": turn, "max_steps": 3}
    fast, full = (run("HalfCheetah-v5", video_quality=quality, **options) for quality in ("fast", "full"))
    assert 0.05 < np.abs(png_frames(fast, fast.videos[0]) - png_frames(full, full.videos[0])).mean() < 4


def test_without_osmesa_mesas_egl_is_chosen(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(installed, "_has_library", lambda name: name in ("EGL", "EGL_mesa"))
    installed.prepare_rendering()
    assert os.environ["MUJOCO_GL"] == "egl"


@pytest.mark.slow
def test_egl_draws_in_software_what_osmesa_does(needs):
    needs("gl")
    options = VIDEO | {"env_args": SMALL}
    summary = run("HalfCheetah-v5", **options)
    program = f"import rollcast; rollcast.run('HalfCheetah-v5', workers=0, out='egl', **{options})"
    variables = os.environ | {"MUJOCO_GL": "egl", "PYOPENGL_PLATFORM": "egl"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True, check=True)
    assert "Traceback" not in done.stderr
    found = png_frames({"folder": "egl"}, summary.videos[0])
    assert np.abs(found - png_frames(summary, summary.videos[0])).mean() < 0.05
