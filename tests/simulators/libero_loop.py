"""LIBERO's protocol as a plain loop that asks an openpi server: `libero_loop.py JSON` prints each episode's outcome.

It runs in LIBERO's interpreter, with no Rollcast, and on LIBERO's own classes with their usual settings.
"""

import json
import sys
import time

import numpy as np
from libero.libero import benchmark
from libero.libero.envs import OffScreenRenderEnv
from openpi_client.image_tools import resize_with_pad
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from robosuite.utils.transform_utils import quat2axisangle


def request_for(seen, prompt):
    front, wrist = (
        resize_with_pad(np.rot90(seen[f"{name}_image"], 2), 224, 224) for name in ("agentview", "robot0_eye_in_hand")
    )
    state = np.hstack([seen["robot0_eef_pos"], quat2axisangle(seen["robot0_eef_quat"]), seen["robot0_gripper_qpos"]])
    return {"observation/image": front, "observation/wrist_image": wrist, "observation/state": state, "prompt": prompt}


def play(url, suite, task, episodes, max_steps):
    tasks, server = benchmark.get_benchmark(suite)(), WebsocketClientPolicy(url)
    number = tasks.get_task_names().index(task)
    env = OffScreenRenderEnv(
        bddl_file_name=tasks.get_task_bddl_file_path(number), camera_heights=256, camera_widths=256
    )
    env.seed(7)
    for start in tasks.get_task_init_states(number)[:episodes]:
        began = time.perf_counter()
        env.reset()
        env.set_init_state(start)
        for _ in range(10):
            seen = env.step([0, 0, 0, 0, 0, 0, -1])[0]
        steps, success = 0, False
        while steps < max_steps and not success:
            if steps % 5 == 0:
                chunk = server.infer(request_for(seen, tasks.get_task(number).language))["actions"]
            seen, _, success, _ = env.step(chunk[steps % 5].tolist())
            steps += 1
        yield {"success": bool(success), "length": steps, "seconds": time.perf_counter() - began}


if __name__ == "__main__":
    print("\n" + json.dumps(list(play(**json.loads(sys.argv[1])))))
