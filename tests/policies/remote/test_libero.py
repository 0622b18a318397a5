"""LIBERO's requests for vla-eval's servers, against that project's own client code."""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from rollcast.data.layout import MisfitError
from rollcast.policies.remote.libero import vla_eval
from rollcast.suites.libero_task import seen_by_the_robot


@pytest.mark.parametrize(
    "wanted", [{}, {"send_state": True, "send_wrist_image": True}, {"send_state": True, "quat_no_antipodal": True}]
)
def test_a_vla_eval_server_gets_what_its_own_client_sends(wanted):
    with mock.patch.dict(os.environ):  # it chooses a renderer as it is imported
        from vla_eval.benchmarks.libero.benchmark import LIBEROBenchmark
    theirs, rng = LIBEROBenchmark(**wanted), np.random.default_rng(0)
    controller = SimpleNamespace(ee_pos=np.zeros(3), ee_ori_mat=np.eye(3))
    theirs._env = SimpleNamespace(robots=[SimpleNamespace(controller=controller)])
    for turn in rng.normal(size=(20, 4)):
        front, wrist = rng.integers(256, size=(2, 256, 256, 3), dtype=np.uint8)
        raw = {"robot0_eef_pos": rng.random(3), "robot0_gripper_qpos": rng.random(2)}
        raw["robot0_eef_quat"] = turn / np.linalg.norm(turn)
        observation = seen_by_the_robot(raw) | {"agentview": np.rot90(front, 2), "wrist": np.rot90(wrist, 2)}
        found = vla_eval(observation, {"prompt": "push"}, {"observation_params": wanted})
        expected = theirs.make_obs(
            raw | {"agentview_image": front, "robot0_eye_in_hand_image": wrist}, {"name": "push"}
        )
        assert found.keys() == expected.keys() - {"controller_states"} and list(found["images"]) == list(
            expected["images"]
        )
        np.testing.assert_equal(found["images"], expected["images"])
        np.testing.assert_allclose(found.get("states", 0), expected.get("states", 0), atol=1e-6)


def test_a_server_of_absolute_poses_is_refused():
    with pytest.raises(MisfitError, match="absolute poses"):
        vla_eval({}, {}, {"observation_params": {"absolute_action": True}})
