"""Simulators that cannot be installed beside Rollcast, through --python; and LeRobot's own loader."""

import json
import os
import runpy
import subprocess
from pathlib import Path

import bare_toys
import numpy as np
import pytest
from helpers import ROOT, TOYS, png_frames, rows, run, video_frames
from toys import colour_for

import rollcast

PLAIN_LOOPS = Path(__file__).with_name("plain_loops.py")
POLICIES = runpy.run_path(str(PLAIN_LOOPS))


def python_of(name):
    return ROOT / f".venv-{name}/bin/python"


def result_in(interpreter, function, **arguments):
    command = [python_of(interpreter), PLAIN_LOOPS, function, json.dumps(arguments), "result.npz"]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return np.load("result.npz")


def assert_upright(found, expected):
    upright, flipped = (np.abs(each.astype(int) - expected).mean() for each in (found, found[:, ::-1]))
    assert upright < 4 and flipped > 3 * upright


def test_a_toy_on_python_3_8():
    options = {"python": python_of("numpy"), "episodes": 30, "best": 1, "record": ["python"]}
    summary = run(f"{bare_toys.__file__}:Walk", bare_toys.homeward, **options)
    for row in rows(summary):
        assert (row["return"], row["info"]["python"]) == (pytest.approx(bare_toys.plain_walk(row["seed"])), 8)
    assert len(video_frames(summary, summary.videos[0])) == 9


@pytest.mark.parametrize("env", ["Reacher-v5", "Hopper-v5"])
def test_verify_across_two_releases_of_mujoco_finds_what_plain_loops_do(env):
    summary = run(env, POLICIES["sway"](env), episodes=4)
    assert rollcast.verify(summary.folder, workers=0).differing == []
    result = rollcast.verify(summary.folder, python=python_of("fetch"), workers=0)
    assert (result.checked, result.versions["mujoco"]["now"]) == (4, "3.3.7")
    seeds = [row["seed"] for row in rows(summary)]
    old = result_in("fetch", "swaying_returns", name=env, seeds=seeds)["returns"]
    differing = [row["episode"] for row in rows(summary) if row["return"] != pytest.approx(old[row["episode"]])]
    assert [each["episode"] for each in result.differing] == differing
    assert len(differing) == (4 if env == "Hopper-v5" else 0)


def test_robosuite_with_a_camera_on_demand_plays_a_plain_loop_that_renders_every_step(gl):
    seen = []

    def policy(observation):
        seen.append(observation["view"])
        return rollcast.Chunk([POLICIES["towards_the_cube"](observation, observation["view"])] * 4)

    camera, arguments = "camera:agentview,size=64x64", {"robots": "Panda", "horizon": 12, "reward_shaping": True}
    options = {"env_args": arguments, "observe": {"view": camera}, "picture": camera, "envs_per_worker": 2}
    summary = run("robosuite:Lift", policy, python=python_of("robosuite"), episodes=3, best=1, **options)
    plain = result_in("robosuite", "robosuite_lift", seeds=[row["seed"] for row in rows(summary)], steps=12)
    assert [row["return"] for row in rows(summary)] == pytest.approx(plain["returns"], rel=1e-9)
    assert (len(set(plain["returns"])), summary.warnings, summary.success_rate) == (3, [], 0)
    for image in plain["videos"][:, :12:4].reshape(-1, 64, 64, 3):
        assert any(np.array_equal(image, each) for each in seen)
    video = video_frames(summary, summary.videos[0])
    assert_upright(video, plain["videos"][summary.videos[0]["episode"]])
    assert video[0, :8].mean() < video[0, -8:].mean()  # the white table is at the bottom


def test_the_robosuite_recipe(gl, recipe):
    (command,) = recipe("robosuite Lift")
    subprocess.run([*command, "--episodes=1", "--frame-every=30"], check=True)
    summary = rollcast.open("runs/lift").summary
    assert (summary.episodes, summary.success_rate, summary.missing_videos) == (2, 1, [])


def test_safety_gymnasium_on_python_3_10(gl):
    options = {"episodes": 3, "max_steps": 200, "best": 1, "frame_every": 50, "envs_per_worker": 1}
    options |= {"python": python_of("safety"), "env_args": {"camera_name": "fixednear"}}
    summary = run("safety_gymnasium:SafetyPointGoal1-v0", POLICIES["towards_hazards"], **options)
    seeds = [row["seed"] for row in rows(summary)]
    plain = result_in("safety", "safety_point", seeds=seeds, steps=200, video_seed=seeds[summary.videos[0]["episode"]])
    assert [row["return"] for row in rows(summary)] == pytest.approx(plain["returns"], rel=1e-9)
    assert [row["info"]["cost"] for row in rows(summary)] == plain["costs"].tolist() and plain["costs"].any()
    assert_upright(video_frames(summary, summary.videos[0])[:-1], plain["frames"])


def test_lerobots_loader_reads_an_export():
    stored = rollcast.open(run(f"{TOYS}:Counter", cases=[{"prompt": "count to {index}", "episodes": 4}]).folder)
    loaded = result_in("lerobot", "lerobot_frames", root=str(stored.export("lerobot", picture="render", workers=0)))
    for episode in map(stored.episode, range(4)):
        own = loaded["episode_index"] == episode.number
        assert np.array_equal(loaded["observation.state"][own], episode.observations[:-1])
        assert np.array_equal(loaded["action"][own], episode.actions)
        assert set(loaded["task"][own]) == {f"count to {episode.number}"}
        colours = [colour_for(episode.seed, step) for step in range(episode.length)]
        assert np.abs(255 * loaded["observation.images.render"][own].mean((2, 3)) - colours).max() < 5


def test_lerobots_editing_tools_rebuild_the_statistics():
    stored = rollcast.open(run(f"{TOYS}:Counter", episodes=4).folder)
    root = stored.export("lerobot", picture="render", workers=0)
    rebuilt = result_in("lerobot", "lerobot_means_without_episode_0", root=str(root))
    states = np.concatenate([stored.episode(number).observations[:-1] for number in (1, 2, 3)])
    assert np.allclose(rebuilt["observation.state"], states.mean(0)) and rebuilt["observation.images.render"].size == 3


def test_robosuite_is_drawn_cheaply_through_egl_and_from_its_states_and_the_policy_sees_the_same(gl, monkeypatch):
    def play(**options):
        def policy(observation):
            seen.append(observation["view"])
            return rollcast.Chunk([np.full(7, 0.5)] * 4)

        seen, camera = [], "camera:agentview,size=128x128"
        options |= {"env_args": {"robots": "Panda", "horizon": 8}, "observe": {"view": camera}, "picture": camera}
        options |= {"python": python_of("robosuite"), "seeding": "worker", "envs_per_worker": 1, "video_format": "png"}
        summary = run("robosuite:Lift", policy, episodes=2, best=0, every=1, **options)
        return seen[-4:], np.array([png_frames(summary, video) for video in summary.videos])

    for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM"):
        monkeypatch.setenv(name, "egl")
    (seen, full), (seen_beside_cheap_frames, cheap) = play(capture="live", video_quality="full"), play(capture="live")
    assert np.array_equal(seen, seen_beside_cheap_frames) and 0 < np.abs(cheap - full).mean() < 4
    assert cheap.shape == (2, 9, 128, 128, 3) and np.abs(play()[1] - cheap).mean() < 0.05
