"""A LIBERO suite beside the protocol's plain loop with a process on each core.

Both ask one stand-in server, for 5 actions a request, and no episode ends early. Start-up is not timed.
"""

import json
import os
import runpy
import subprocess
import sys

import numpy as np
from contestants import steady_rate
from measure import CORES, HERE, alternating, run_script, spread

import rollcast
from rollcast.envs.installed import prepare_rendering

sys.path.append(str(HERE.parent / "tests/support"))
openpi_server = runpy.run_path(f"{sys.path[-1]}/servers.py")["openpi_server"]  # this folder has a servers.py too

PYTHON, STEPS = HERE.parent / ".venv-libero/bin/python", 220
TASK = "pick_up_the_black_bowl_from_table_center_and_place_it_on_the_plate"


def infer(request):
    assert request["observation/image"].shape == request["observation/wrist_image"].shape == (224, 224, 3)
    return {"actions": np.random.default_rng().uniform(-0.5, 0.5, (10, 7))}


def plain(url):
    arguments = {"url": url, "suite": "libero_spatial", "task": TASK, "episodes": 1, "max_steps": STEPS}
    command = [PYTHON, HERE.parent / "tests/simulators/libero_loop.py", json.dumps(arguments)]
    loops = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(CORES)]
    return sum(1 / json.loads(loop.communicate()[0].splitlines()[-1])[0]["seconds"] for loop in loops)


def suite(url):
    options = {"case": TASK, "episodes": 3 * CORES, "best": 0, "failed": 0}
    summary = rollcast.run("suite:libero-spatial", url, python=PYTHON, **options)
    return steady_rate(rollcast.open(summary.folder).rows()) / STEPS


if __name__ == "__main__":
    if len(sys.argv) > 1:
        os.environ.pop("LIBERO_CONFIG_PATH", None)
        prepare_rendering()
        with openpi_server(infer) as address:
            print("RESULT", globals()[sys.argv[1]](address))
    else:
        ours, theirs = alternating(
            lambda: run_script("libero_suite.py", "suite"), lambda: run_script("libero_suite.py", "plain"), 3
        )
        print(f"{spread(60 * ours, 1)} episodes a minute: {spread(ours / theirs, 1)} times the plain loop")
