import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from helpers import TOYS, cli, cli_json, command, rows, run
from processes import wait_until


def xdotool(variables, *arguments):
    return subprocess.run(["xdotool", *arguments], env=variables, capture_output=True, text=True).stdout.strip()


def tiles_on(pixels):
    """The Counter's red is 200 everywhere, and its green tells its seed."""
    screen = pixels()
    return len(np.unique(screen[screen[..., 0] == 200][:, 1]))


def test_the_window_shows_each_environment_and_its_frame_rate_until_q(display):
    variables, pixels = display
    arguments = command("watch", f"{TOYS}:Counter", "--envs=4", "--env-arg=length=100000")
    with subprocess.Popen(arguments, env=variables) as process:
        try:
            wait_until(lambda: tiles_on(pixels), 60)
            window = xdotool(variables, "mousemove", "400", "300", "getmouselocation").rpartition("window:")[2]
            wait_until(lambda: re.search(r"[1-9]\d* frames/s", xdotool(variables, "getwindowname", window)), 60)
            seeds = [row["seed"] for row in rows(run(f"{TOYS}:Counter", episodes=4))]
            assert tiles_on(pixels) == len({seed % 23 for seed in seeds}) > 1
            xdotool(variables, "windowfocus", "--sync", window, "key", "q")
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_it_plays_the_episodes_of_a_run(display):
    told = cli("watch", f"{TOYS}:Counter", "--episodes=6", "--fps=1000", "--caption", env=display[0]).stderr
    expected = {(str(row["episode"]), f"{row['return']:.2f}") for row in rows(run(f"{TOYS}:Counter", episodes=6))}
    assert set(re.findall(r"Episode (\d+): return (\S+)", told)) == expected


def test_a_vector_environment_renders_to_a_window(display):
    variables, pixels = display
    code = f"""
import rollcast
envs = rollcast.make_vec("{TOYS}:Counter", 3, workers=0, best=0)
envs.reset(seed=1)
while envs.render(mode="window"):
    pass
"""
    wait_until(lambda: tiles_on(pixels) == 0)
    with subprocess.Popen([sys.executable, "-c", code], env=variables) as process:
        try:
            wait_until(lambda: tiles_on(pixels) == 3)
        finally:
            process.kill()


def test_with_no_display_it_says_what_to_do():
    assert "rollcast view" in cli("watch", "CartPole-v1", status=2).stderr


def test_it_plays_in_order_where_a_run_does(display):
    Path("scaled.py").write_text(
        "import gymnasium as gym\n"
        "def make(render_mode=None):\n"
        "    return gym.wrappers.NormalizeObservation(gym.make('Pendulum-v1', 10, render_mode=render_mode))\n"
        "def push(observation):\n"
        "    return observation[2:]"
    )
    arguments = "scaled.py:make", "--policy=scaled.py:push", "--episodes=4"
    told = cli("watch", *arguments, "--fps=1000", "--envs=4", env=display[0]).stderr
    folder = cli_json("run", *arguments, "--best=0", "--workers=0")["folder"]
    expected = [f"{row['return']:.2f}" for row in rows(folder)]
    assert re.findall(r"return (\S+)", told) == expected
