"""The LIBERO suites, against the protocol's plain loop on LIBERO's own classes."""

import contextlib
import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, rows, run, video_frames
from servers import openpi_server

import rollcast

PYTHON = ROOT / ".venv-libero/bin/python"
STOVE = "turn_on_the_stove"
IN_A_DRAWER = "pick_up_the_black_bowl_in_the_top_drawer_of_the_wooden_cabinet_and_place_it_on_the_plate"


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch, gl):
    monkeypatch.setenv("LIBERO_CONFIG_PATH", str(tmp_path / "libero"))


def turn_the_knob(request):
    """Every pixel has a small say in the actions."""
    to_go = [-0.41, 0.21, 0.92] - request["observation/state"][:3]
    above = np.array([0, 0, min(0.2, np.hypot(*to_go[:2]))])
    move, is_down = np.clip(14 * (to_go + above), -0.7, 0.7), to_go[2] > -0.05
    pixels = int(request["observation/image"].sum()) + int(request["observation/wrist_image"].sum())
    action = [*move, pixels % 100 / 1e4, 0, 0.5 * is_down, 1 if is_down else -1]
    return np.array([action] * 5 + [np.ones(7)] * 5, np.float32)  # the last five must not be played


@contextlib.contextmanager
def stand_in():
    """Gives its address, and a checksum of each request that it has had."""

    def infer(request):
        parts = [
            (key, (array := np.asarray(part)).dtype, array.shape, array.tobytes()) for key, part in request.items()
        ]
        seen.add(hashlib.sha256(repr(sorted(parts)).encode()).hexdigest())
        return {"actions": turn_the_knob(request)}

    seen = set()
    with openpi_server(infer) as url:
        yield url, seen


def plain_loop(**arguments):
    with stand_in() as (url, requests):
        command = [PYTHON, Path(__file__).with_name("libero_loop.py"), json.dumps(arguments | {"url": url})]
        outcomes = json.loads(subprocess.check_output(command).splitlines()[-1])
    return [(each["success"], each["length"]) for each in outcomes], requests


def test_a_server_gets_the_plain_loops_requests_at_one_worker_and_at_two():
    outcomes, requests = plain_loop(suite="libero_goal", task=STOVE, episodes=2, max_steps=70)
    assert any(success for success, _ in outcomes)
    for workers in (1, 2):
        options = {"case": STOVE, "episodes": 2, "max_steps": 70, "best": workers - 1, "failed": 0, "frame_every": 20}
        with stand_in() as (url, seen):
            summary = run("suite:libero-goal", url, python=PYTHON, workers=workers, **options)
        assert [(row["success"], row["length"]) for row in rows(summary)] == outcomes and requests <= seen
        assert (len(summary.protocol["deviations"]), summary.warnings, summary.missing_videos) == (3, [], [])
    assert video_frames(summary, summary.videos[0]).std() > 20


def test_the_furniture_stands_as_in_the_plain_loop_where_a_drawer_is_drawn_too():
    _, requests = plain_loop(suite="libero_spatial", task=IN_A_DRAWER, episodes=3, max_steps=1)
    with stand_in() as (url, seen):
        run("suite:libero-spatial", url, python=PYTHON, case=IN_A_DRAWER, episodes=3, max_steps=1, failed=0)
    assert len(requests) == 3 and requests <= seen


def test_liberos_own_class_leaves_its_cameras_to_observe():
    def policy(observation):
        images.update(name for name, part in observation.items() if np.ndim(part) == 3)
        return rollcast.Chunk([np.zeros(7)] * 3)

    (problem,), images = PYTHON.parents[1].glob(f"lib/*/*/libero/libero/bddl_files/libero_goal/{STOVE}.bddl"), set()
    options = {"env_args": {"bddl_file_name": str(problem), "horizon": 3, "hard_reset": False}, "envs_per_worker": 1}
    options |= {"observe": {"eye": "camera:agentview,size=32x32"}, "episodes": 1, "no_audit": True}
    summary = run("libero.libero.envs:OffScreenRenderEnv", policy, python=PYTHON, **options)
    assert (images, summary.errors, summary["length"]["mean"]) == ({"eye"}, 0, 3)
