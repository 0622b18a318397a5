import atexit
import os
import shutil
import signal
import subprocess
import tempfile
import unittest.mock

import numpy as np
import pytest
from hypothesis import settings
from stores import SAFE_CLIENTS, Gate, s3_server

from rollcast.envs.installed import prepare_rendering

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
for name in ("DISPLAY", "WAYLAND_DISPLAY", "RAY_ADDRESS"):
    os.environ.pop(name, None)
os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp(
    prefix="rollcast-trust-"
)  # the tests' runs stay out of the user's record
atexit.register(shutil.rmtree, os.environ["XDG_DATA_HOME"])
# No client may ask a cloud's metadata address, use the developer's own accounts, or call its makers.
for name in [name for name in os.environ if name.startswith(("AWS_", "MLFLOW_", "WANDB_", "SLURM", "HF_"))]:
    del os.environ[name]
os.environ |= SAFE_CLIENTS | {"XDG_CACHE_HOME": os.path.join(os.environ["XDG_DATA_HOME"], "cache")}
prepare_rendering()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on its ignoring of Ctrl-C


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def as_another_user(tmp_path_factory):
    """Within it, no run folder has been made or trusted."""
    data = str(tmp_path_factory.mktemp("data"))
    return lambda: unittest.mock.patch.dict(os.environ, XDG_DATA_HOME=data)


@pytest.fixture(scope="session")
def s3_port():
    with s3_server() as port:
        yield port


@pytest.fixture
def store(s3_port, monkeypatch, tmp_path):
    """A new bucket, behind a gate that can be shut. Rollcast's copies of it lie in this test's own folder."""
    with Gate(s3_port) as gate:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gate.endpoint)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
        yield gate


def _has(need):
    if need == "gl":
        return "MUJOCO_GL" in os.environ
    if need == "namespaces":
        probe = ["unshare", "--net", "--mount", "--pid", "--fork", "ip", "link", "set", "lo", "up"]
        return _has("unshare") and _has("ip") and subprocess.run(probe, capture_output=True).returncode == 0
    return shutil.which(need) is not None


@pytest.fixture(scope="session")
def needs():
    """Skips where a system package is lacking. CI installs them all, so there it fails instead."""

    def check(*things):
        if lacking := [thing for thing in things if not _has(thing)]:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(lacking)}")

    return check


@pytest.fixture(scope="session")
def display(needs, tmp_path_factory):
    """A virtual screen: the variables that lead to it, and a function that gives its pixels."""
    needs("Xvfb", "xdotool")
    folder = tmp_path_factory.mktemp("screen")
    command = [
        "Xvfb",
        "-displayfd",
        "1",
        "-screen",
        "0",
        "800x600x24",
        "-nolisten",
        "tcp",
        "-noreset",
        "-fbdir",
        folder,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        variables = {name: value for name, value in os.environ.items() if name != "SDL_VIDEODRIVER"}

        def pixels():
            dump = (folder / "Xvfb_screen0").read_bytes()[-800 * 600 * 4 :]
            return np.frombuffer(dump, np.uint8).reshape(600, 800, 4)[..., 2::-1]

        yield variables | {"DISPLAY": f":{server.stdout.readline().strip()}"}, pixels
        server.terminate()
