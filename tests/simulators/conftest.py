"""These tests run in the simulators' own virtual environments, with nothing of the other tests' set-up."""

import os
import re
import shlex
import sys
from pathlib import Path

import av
import numpy as np
import pytest

import rollcast
from rollcast.envs.installed import prepare_rendering

ROOT = Path(__file__).resolve().parents[2]
for name in ("DISPLAY", "WAYLAND_DISPLAY", "RAY_ADDRESS", "SDL_VIDEODRIVER"):
    os.environ.pop(name, None)
prepare_rendering()


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def gl():
    if "MUJOCO_GL" not in os.environ:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs libosmesa6")


def plain_episode(env, policy, seed, start, render, frame_every=1):
    """An episode from a plain Gymnasium loop: its observations, rewards, infos, and frames if wanted."""
    observations, rewards, infos, ended = [start(env, seed)], [], [], False
    frames = [np.array(env.render())] if render else []
    while not ended:
        observation, reward, terminated, truncated, info = env.step(policy(observations[-1]))
        observations.append(observation)
        rewards.append(float(reward))
        infos.append(dict(info))
        ended = terminated or truncated
        if render and (ended or len(rewards) % frame_every == 0):
            frames.append(np.array(env.render()))
    return observations, rewards, infos, frames


@pytest.fixture
def assert_matches_plain_loop():
    """Checks a run's ledger, its decoded videos and its export against an environment that Rollcast never touched."""

    def check(summary, env, policy, success_key=None, start=lambda env, seed: env.reset(seed=seed)[0], warnings=0):
        run = rollcast.open(summary.folder)
        rows, exported = list(run.rows()), run.export("npz", workers=0)
        assert (summary.errors, summary.missing_videos, len(summary.warnings)) == (0, [], warnings)
        assert bool(summary["return"]["intervals"]["mean"]) == (not warnings) and summary.videos
        assert summary.audit["episodes"] and not summary.audit["difference"]
        for row in rows:
            observations, rewards, infos, _ = plain_episode(env, policy, row["seed"], start, render=False)
            assert (row["return"], row["length"]) == (pytest.approx(sum(rewards), rel=1e-9), len(rewards))
            counted = infos if success_key == "success" else infos[-1:]
            assert success_key is None or row["success"] == any(info[success_key] for info in counted)
            arrays = np.load(exported / f"episode-{row['episode']}.npz")
            for key in observations[0] if isinstance(observations[0], dict) else [None]:
                expected = [each if key is None else each[key] for each in observations]
                found = arrays["observations" if key is None else f"observations/{key}"]
                np.testing.assert_allclose(found, expected, rtol=1e-6)
        for video in summary.videos:
            seed, frame_every = rows[video["episode"]]["seed"], run.description["settings"]["frame_every"]
            expected = np.array(plain_episode(env, policy, seed, start, True, frame_every)[3])
            with av.open(str(Path(summary.folder, video["path"]))) as container:
                found = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
            assert found.shape == expected.shape and expected.std() > 10
            errors = np.abs(found.astype(np.int16) - expected).mean(axis=(1, 2, 3))
            assert errors.max() < 4
            # Where the scene changes, it changes as in the plain loop: a frame of another episode would not.
            moved = np.abs(expected[-1].astype(np.int16) - expected[0]).max(axis=2) > 60
            assert moved.any() and np.abs(found[-1].astype(np.int16) - expected[-1])[moved].mean() < 25
        return rows

    return check


@pytest.fixture
def recipe():
    """Gives the `rollcast` commands under a heading of a page, each as a list of arguments for this interpreter."""
    for name in ("examples", ".venv-robosuite"):
        Path(name).symlink_to(ROOT / name)

    def commands(heading, page="examples/robots/README.md"):
        section = (ROOT / page).read_text().split(f"## {heading}\n")[1].split("\n## ")[0].replace("\\\n", "")
        lines = re.findall(r"(?m)^rollcast (.*?)(?: &)?$", section)
        return [[sys.executable, "-m", "rollcast", *shlex.split(line)] for line in lines]

    return commands
