import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TOYS, cli, cli_json, command, frames

POLICIES = """
print("a policy that prints")
def seven(observation): return 7
def vector(observation): return [0.5, 0.5]
def broken(observation): return 1 / 0
def constant(observation, action): return action
number = 3
"""


@pytest.fixture(autouse=True)
def policies():
    Path("p.py").write_text(POLICIES)
    Path("typo.py").write_text("def f(:")


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rollcast", "run", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--episodes" in done.stdout and "click" in imported
    assert not imported & {"ray", "numpy", "gymnasium"}


def test_run_then_list_then_replay(tmp_path):
    arguments = ["--policy", "p.py:constant", "--policy-arg", "action=1", "--env-arg", "length=4", "--out", "a"]
    summary = cli_json("run", f"{TOYS}:Counter", "--episodes", 12, "--workers", 0, *arguments)
    assert (summary["episodes"], summary["errors"], summary["steps"], len(summary["videos"])) == (12, 0, 48, 3)
    listed = [json.loads(line) for line in cli("episodes", "a", "--json").stdout.splitlines()]
    assert [row["episode"] for row in listed] == list(range(12))
    assert len(cli("episodes", "a").stdout.splitlines()) == 13
    unranked = min(set(range(12)) - {video["episode"] for video in summary["videos"]})
    assert len(frames(cli("replay", tmp_path / "a", unranked, cwd="/").stdout.strip())) == 5
    assert "no episode 12" in cli("replay", "a", 12, status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("CartPol-v1", "Did you mean CartPole-v1"),
        ("LunarLander-v2", "Did you mean LunarLander-v3"),
        ("absent.py:Env", "There is no file"),
        ("CartPole-v1 --env-arg gravty=1", "gravty"),
        ("CartPole-v1 --env-arg gravity", "KEY=VALUE"),
        ("CartPole-v1 --policy p.py:sevn", "Did you mean seven"),
        ("CartPole-v1 --policy p.py:number", "is not a policy"),
        ("CartPole-v1 --policy p.py:constant", "missing a required argument: 'action'"),
        ("CartPole-v1 --policy typo.py:f", "SyntaxError"),
        ("CartPole-v1 --policy p.py:seven", "action 7 does not fit Discrete(2)"),
        ("Pendulum-v1 --policy p.py:vector", "shape (2,)"),
        ("CartPole-v1 --episodes 0", "--episodes must be a whole number"),
        ("CartPole-v1 --episodes 99999999999", "--episodes must be a whole number"),
        ("CartPole-v1 --episodes 1 --steps 1", "not both"),
        ("CartPole-v1 --best -1", "--best must be"),
        ("CartPole-v1 --failed some", "--failed must be"),
        ("CartPole-v1 --out p.py", "a file is in the way"),
    ],
)
@pytest.mark.slow
def test_bad_input_gets_one_message_and_leaves_nothing(arguments, message):
    done = cli("run", *arguments.split(), "--workers", 0, status=2)
    assert message in done.stderr and "Traceback" not in done.stderr
    assert not Path("runs").exists()


def test_an_error_in_the_users_code_shows_their_traceback():
    done = cli("run", "CartPole-v1", "--policy", "p.py:broken", "--workers", 0, "--episodes", 10**6, status=1)
    assert "every episode fails" in done.stderr and "failed at step 0" in done.stderr and "1 / 0" in done.stderr


@pytest.mark.slow
def test_a_terminal_gets_a_live_display_and_a_log_plain_lines():
    arguments = ("run", "CartPole-v1", "--workers", 0, "--episodes", 8000, "--best", 1)
    logged = cli(*arguments)
    assert "/8,000 episodes" in logged.stderr and "\x1b" not in logged.stderr
    assert "videos/best/1-episode-" in logged.stdout
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        command(*arguments),
        stderr=theirs,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "140"},
    ):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    assert b"\x1b[2K" in shown and b"/8,000 episodes" in shown and b" left" in shown


def test_doctor_passes_and_fails():
    assert "renders and encodes" in cli("doctor").stdout
    Path("dark.py").write_text("import gymnasium\ndef make(): return gymnasium.make('Taxi-v4', render_mode='ansi')")
    assert "PROBLEM video" in cli("doctor", "dark.py:make", status=1).stdout
