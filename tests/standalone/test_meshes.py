import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.mujoco import MujocoEnv

from rollcast.envs.installed import prepare_rendering
from rollcast.standalone.rendering import release_gl_context
from rollcast.standalone.shortcuts import Shortcuts, taking_shortcuts

SCENE = """<mujoco><asset><mesh name="it" vertex="{vertices}" face="{faces}" inertia="shell"/></asset>
<worldbody><light pos="0 0 4"/><camera name="top" pos="0 0 3"/><geom type="mesh" mesh="it"/></worldbody></mujoco>"""


class Scene(MujocoEnv):
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, triangles, folder):
        vertices = " ".join(map(str, triangles.ravel()))
        (path := folder / "scene.xml").write_text(
            SCENE.format(vertices=vertices, faces=" ".join(map(str, range(3 * len(triangles)))))
        )
        super().__init__(str(path), 1, gym.spaces.Box(0, 1), "rgb_array", 128, 128, camera_name="top")
        self.set_state(self.init_qpos, self.init_qvel)


def sheet(count, width=1.0):
    """A wavy square of `count` by `count` tiles. Each covers the share `width` of its column."""
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 0], [1, 1], [0, 1]]) * [width, 1]
    points = (np.array(list(itertools.product(range(count), repeat=2)))[:, None] + corners) / count * 2 - 1
    return np.dstack([points, 0.2 * np.sin(3 * points.sum(axis=2))]).reshape(-1, 3, 3)


def frames_of(triangles, folder):
    """With its own meshes, with coarse ones, and with its own again."""
    prepare_rendering()
    env = Scene(triangles, folder)
    env.render()
    model = {name: getattr(env.model, name).copy() for name in ("mesh_vert", "mesh_face", "mesh_facenum")}
    frames = []
    for cells in (0, 32, 0):
        with taking_shortcuts(env, Shortcuts(False, False, cells)):
            frames.append(env.render().astype(int))
    assert all(np.array_equal(getattr(env.model, name), values) for name, values in model.items())
    release_gl_context(env)
    env.close()
    return frames


@pytest.mark.parametrize(("width", "is_coarsened"), [(1.0, True), (0.1, False)])
def test_a_dense_mesh_is_drawn_coarsely_unless_its_thin_parts_would_vanish(needs, tmp_path, width, is_coarsened):
    needs("gl")
    fine, coarse, afterwards = frames_of(sheet(80 if is_coarsened else 24, width), tmp_path)
    assert fine.any() and np.array_equal(fine, afterwards)
    assert 0 < np.abs(fine - coarse).mean() < fine.mean() / 10 if is_coarsened else np.array_equal(fine, coarse)
