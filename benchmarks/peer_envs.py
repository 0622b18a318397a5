"""Gives each peer that needs it a virtual environment of its own: they pin other versions of Gymnasium and NumPy."""

import os
import subprocess
import sys
from pathlib import Path

HOME = Path(__file__).resolve().parents[1] / ".venv-peers"
SIMULATORS = ["mujoco", "imageio", "ale-py", "torch==2.13.0"]
INSTALLS = {
    "record_video": [["gymnasium[box2d]", "moviepy"]],
    "rllib": [["ray[rllib]==2.61.0", *SIMULATORS]],
    "torchrl": [["torchrl==0.15.0", "gymnasium", *SIMULATORS]],
    # PufferLib pins a Gymnasium that lacks these environments, so it goes in without its pins.
    "pufferlib": [
        ["gymnasium", "gym", "pettingzoo", "psutil", "setuptools", "wheel", *SIMULATORS],
        ["--no-deps", "--no-build-isolation", "pufferlib==3.0.0"],
    ],
}


def python_for(peer):
    """The interpreter that can run this peer, or None if it will not install."""
    if peer not in INSTALLS:
        return sys.executable
    folder = HOME / peer
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        variables = os.environ | {"NO_OCEAN": "1", "NO_TRAIN": "1"}  # PufferLib without its own games and trainer
        # Its setup.py then reads a name that it never set.
        shim = next(folder.glob("lib/*/site-packages")) / "pufferlib-setup.pth"
        shim.write_text("import builtins; builtins.c_extension_paths = []\n" * (peer == "pufferlib"))
        for arguments in INSTALLS[peer]:
            if subprocess.run([folder / "bin/pip", "install", "--quiet", *arguments], env=variables).returncode:
                return None
        (folder / "installed").touch()
    return str(folder / "bin/python")
