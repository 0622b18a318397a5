"""One LIBERO task, played as openpi's `examples/libero/main.py` plays it, from a start that is given."""

from __future__ import annotations

import importlib
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

SETTLING_STEPS, REST = 10, [0.0] * 6 + [-1.0]


def _stored_starts(path: Path) -> Any:
    """PyTorch wrote the file, but it holds only a NumPy array."""
    with zipfile.ZipFile(path) as archive:
        (name,) = (each for each in archive.namelist() if each.endswith("/data.pkl"))
        return pickle.loads(archive.read(name))


def _axis_angle(quaternion: Any) -> Any:
    """As robosuite converts it, so the angle may be over half a turn."""
    real = min(1.0, max(-1.0, quaternion[3]))
    sine = np.sqrt(1.0 - real * real)
    return quaternion[:3] * 2.0 * math.acos(real) / sine if sine else np.zeros(3)


def seen_by_the_robot(observation: dict[str, Any]) -> dict[str, Any]:
    """The objects' poses stay hidden."""
    place, turn, fingers = (observation[f"robot0_{name}"] for name in ("eef_pos", "eef_quat", "gripper_qpos"))
    return {"state": np.concatenate([place, _axis_angle(turn), fingers])}


class Task:
    """A stored start leaves out the furniture. The reference loop's resets draw its places, after one `seed(7)`.

    Each of those resets builds the scene anew. Here the same draws are made in one scene, which is far quicker.
    """

    def __init__(self, benchmark: str, task: str, scene_seed: int) -> None:
        folder = importlib.import_module("libero.libero").get_libero_path
        kind = importlib.import_module("libero.libero.envs.env_wrapper").ControlEnv
        self._starts = _stored_starts(Path(folder("init_states"), benchmark, f"{task}.pruned_init"))
        problem = str(Path(folder("bddl_files"), benchmark, f"{task}.bddl"))
        self.env = kind(problem, use_camera_obs=False, has_offscreen_renderer=False, hard_reset=False, ignore_done=True)
        self._clear, self.env.sim.reset = self.env.sim.reset, self._as_if_built
        self._site_colours = self.env.sim.model.site_rgba.copy()  # a stove's flame is a site
        self._joint_samplers = list(self.env.env.object_property_initializers)
        # Before each start: the generator's state, and how often the scene has been built.
        self._before = [(np.random.RandomState(scene_seed).get_state(), 1)]

    def reset(self, *, options: dict[str, Any] | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        start, usual = (options or {}).get("start", 0), np.random.get_state()
        for number in range(min(start, len(self._before) - 1), start + 1):
            after = self._place(*self._before[number])
            self._before[number + 1 : number + 2] = [after]
        np.random.set_state(usual)
        self.env.set_init_state(self._starts[start])
        for _ in range(SETTLING_STEPS):
            observation = self.env.step(REST)[0]
        return seen_by_the_robot(observation), {"start_state": self.env.sim.data.body_xpos.ravel().copy()}

    def _place(self, generator: Any, builds: int) -> tuple[Any, int]:
        """One of the reference loop's resets."""
        scene = self.env.env
        failure = importlib.import_module("robosuite.utils.errors").RandomizationError
        np.random.set_state(generator)
        while True:
            builds += 1
            scene.object_property_initializers = self._joint_samplers * builds  # each build adds them again
            try:
                scene.reset()
            except failure:
                continue
            return np.random.get_state(), builds

    def _as_if_built(self) -> None:
        """The first thing that the scene's reset does."""
        self._clear()
        scene, model = self.env.env, self.env.sim.model
        for fixture in scene.fixtures:
            body = model.body_name2id(fixture.root_body)
            written = fixture.get_obj()
            model.body_pos[body] = np.array(written.get("pos", "0 0 0").split(), float)
            model.body_quat[body] = np.array(written.get("quat", "1 0 0 0").split(), float)
        model.site_rgba[:] = self._site_colours
        gripper = scene.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)
        for _ in range(2):  # building the model and its renderer each run the solver, whose next run starts from there
            scene.sim.forward()

    def step(self, action: object) -> tuple[dict[str, Any], float, bool, dict[str, Any]]:
        observation, reward, is_done, info = self.env.step(action)
        return seen_by_the_robot(observation), reward, is_done, info

    def close(self) -> None:
        self.env.close()
