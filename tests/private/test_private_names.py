"""Each use of another library's private name still does its job, and there is none elsewhere."""

import ast
import gc
import io
import pickle
import subprocess
import sys

import ale_py  # noqa: F401
import av
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ROOT
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from rollcast.media.video import encode
from rollcast.policies.formats.sb3_files import REAL
from rollcast.private import libraries
from rollcast.private import ray as private_ray
from rollcast.standalone import private as shared

TUPLE_METHODS = ("_replace", "_asdict")  # they are public, despite their names


def test_no_other_file_reaches_into_an_objects_private_names():
    found = []
    for folder in ("actors", "learner", "recording", "rollcast"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())) if "private" not in (path.parent.name, path.stem) else ():
                is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_") and node.attr[-1] != "_"
                if (
                    is_private
                    and ast.unparse(node.value) not in ("self", "cls", "super()")
                    and node.attr not in TUPLE_METHODS
                ):
                    found.append(f"{path.name}: {ast.unparse(node)}")
    assert found == []


def test_gymnasium():
    env = gym.make("CartPole-v1", max_episode_steps=7)
    assert libraries.time_limit_of(gym.wrappers.ClipReward(env, 0, 1)) == 7
    assert shared.existing_np_random(env.unwrapped) is None and shared.is_space_with_generator(env.action_space)
    assert env.np_random is shared.existing_np_random(env.unwrapped) and shared.own_step_limit(env) == 7
    batched = libraries.add_info(gym.make_vec("CartPole-v1", 2), {}, {"x": 3}, 1)
    assert (batched["x"].tolist(), batched["_x"].tolist()) == ([0, 3], [False, True])
    game = gym.make("ALE/Pong-v5").unwrapped
    libraries.stop_frame_skipping(game)
    assert game.reset()[1]["episode_frame_number"] + 1 == game.step(0)[4]["episode_frame_number"]


def test_mujoco(needs):
    needs("gl")
    with gym.make("Ant-v5", render_mode="rgb_array", width=32, height=32) as env:
        env.reset(seed=0)
        renderer = env.unwrapped.mujoco_renderer
        shared.make_viewer(renderer, "rgb_array")
        aimed, renderer.viewer.cam.distance = renderer.viewer.cam.distance, 99
        shared.aim_camera_anew(renderer)
        assert renderer.viewer.cam.distance == aimed


def test_torch():
    tensor = torch.zeros(2)
    assert (libraries.write_count(tensor), libraries.write_count(tensor.add_(1))) == (0, 1)
    assert libraries.lacks_forward(torch.nn.Module()) and not libraries.lacks_forward(torch.nn.ReLU())


def test_sb3():
    envs = VecNormalize(make_vec_env("CartPole-v1", 2, seed=5))
    assert libraries.take_reset_arguments(envs.venv) == ([5, 6], [{}, {}])
    assert libraries.take_reset_arguments(envs.venv)[0] == [None, None]
    model = PPO("MlpPolicy", envs, n_steps=4, batch_size=8, n_epochs=1).learn(8)
    assert getattr(model, libraries.ORIGINAL_OBSERVATION) is not None
    observations = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
    expected, _ = model.predict(observations.numpy(), deterministic=True)
    assert libraries.best_actions(model.policy, observations).tolist() == expected.tolist()


def test_numpy():
    named = set()

    class Listing(pickle.Unpickler):
        def find_class(self, *name):
            named.add(name)
            return REAL[name]

    for protocol in (4, 5):
        assert Listing(io.BytesIO(pickle.dumps([np.ones(2), np.float32(2)], protocol))).load()[1] == 2
    assert set(libraries.ARRAY_BUILDERS) <= named


def test_av():
    def has_scaler():
        return getattr(av.video.frame._thread_local, "reformatter", None) is not None

    av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8)).reformat(format="yuv420p")
    assert has_scaler()
    libraries.free_this_threads_scaler()
    assert not has_scaler()


def test_imageio(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda *args: pytest.fail("a whole collection for one video"))
    video = encode([np.zeros((64, 64, 3), np.uint8)] * 3, 30)
    assert b"crf=20.0" in video and b"threads=1 " in video


def test_python():
    code = """import threading, rollcast.private.libraries as p
p.call_before_threads_end(lambda: threading.Thread(target=print, args=["started"]).start())"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "started\n"


def test_ray():
    """tests/runtime/test_ray_start.py watches a real start."""
    from ray._private.node import Node

    usual = Node.start_api_server
    with private_ray.without_dashboard():
        assert Node.start_api_server is not usual
    assert Node.start_api_server is usual
